import errno
import json
import shutil
from pathlib import Path

import filelock
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxrl_value as jv
from jaxrl_value.parts.archive import pack
from jaxrl_value.storage import checkpoints
from tests.support import Counter, assert_same_runs, loop_world, python
from tests.sweeps import job

STORED = Path(__file__).parent / "stored"
QUICK = jv.QLearning(total_steps=400, num_envs=2)


class Stop(Exception):
    pass


def stop_at(steps):
    def callback(run, metrics):
        if metrics["steps"] >= steps:
            raise Stop

    return callback


@pytest.fixture(scope="module")
def undisturbed():
    return job.train()


@pytest.fixture
def interrupted(tmp_path):
    """A folder with checkpoints, and the newest of its first group's."""
    with pytest.raises(Stop):
        job.train(tmp_path, callback=stop_at(128), checkpoint_seconds=0)
    return tmp_path, max(tmp_path.glob("checkpoints/00000/[0-9]*"), key=lambda path: int(path.name))


def resume(folder, undisturbed):
    """Returns the fewest steps at which any run logged."""
    seen = []
    assert_same_runs(job.train(folder, callback=lambda run, metrics: seen.append(metrics["steps"])), undisturbed)
    assert_same_runs(jv.load(folder), undisturbed)
    assert not list(folder.glob("checkpoints/*/[0-9]*"))
    return min(seen)


@pytest.mark.parametrize("how", ["SIGKILL", "SIGINT", "SIGTERM", "saving"])
def test_a_resumed_run_equals_an_undisturbed_one(how, tmp_path, undisturbed):
    assert python("-m", "tests.sweeps.job", tmp_path, how).returncode < 0
    assert list(tmp_path.glob("checkpoints/*/[0-9]*"))
    assert jv.Report(tmp_path).summary()["unfinished"][0] > 0
    resume(tmp_path, undisturbed)


@pytest.mark.parametrize("seeds", [1, 8])
def test_an_env_that_keeps_a_key_resumes(seeds, tmp_path):
    def step(key, own, action):
        own, draw = jax.random.split(own)
        return jnp.int32(0), own, jax.random.uniform(draw), False

    env = jv.make_env((lambda key: (jnp.int32(0), key), step), num_actions=2, num_states=1, max_steps=5)
    with pytest.raises(Stop):
        jv.train(QUICK, env, seeds, out=tmp_path, callback=stop_at(200), checkpoint_seconds=0)
    assert list(tmp_path.glob("checkpoints/*/[0-9]*"))
    assert_same_runs(jv.train(QUICK, env, seeds, out=tmp_path), jv.train(QUICK, env, seeds))


@pytest.mark.parametrize("damage", ["flip", "delete"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(damage, interrupted, undisturbed):
    folder, newest = interrupted
    file = newest / "state.npz"
    content = np.frombuffer(file.read_bytes(), np.uint8).copy()
    content[len(content) // 3 :: 50] ^= 1
    file.write_bytes(content.tobytes()) if damage == "flip" else file.unlink()
    with pytest.warns(UserWarning, match="is damaged"):
        resume(folder, undisturbed)


def test_a_full_disk_keeps_the_last_good_checkpoint(interrupted, undisturbed, monkeypatch):
    folder, newest = interrupted

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="Is the disk full"):
        patch.setattr(checkpoints, "write_file", full)
        job.train(folder, checkpoint_seconds=0)
    assert newest.exists()
    resume(folder, undisturbed)


def test_resuming_goes_on_from_the_checkpoint_and_a_finished_folder_trains_nothing(tmp_path):
    with pytest.raises(Stop):
        jv.train(QUICK, loop_world(), out=tmp_path, callback=stop_at(40), checkpoint_seconds=0)
    seen = []
    runs = jv.train(QUICK, loop_world(), out=tmp_path, callback=lambda run, metrics: seen.append(metrics["steps"]))
    assert seen[0] == 40
    assert_same_runs(jv.train(QUICK, loop_world(), out=tmp_path, callback=stop_at(0)), runs)


def test_on_the_host_the_agent_resumes_and_episodes_start_anew(tmp_path):
    env, agent = jv.make_env(Counter, max_steps=7), jv.DQN(total_steps=200, warmup_steps=10, network=jv.MLP((4,)))
    with pytest.raises(Stop):
        jv.train(agent, env, out=tmp_path, callback=stop_at(20), checkpoint_seconds=0)
    metrics = jv.train(agent, env, out=tmp_path)[0].metrics
    assert metrics["updates"][-1] == 190
    assert set(metrics["episode_return"][metrics["episodes"] > 0]) == {7}
    assert set(metrics["episode_length"][metrics["episodes"] > 0]) == {7}
    with pytest.raises(jv.InputError, match="your own environment"):
        jv.load(tmp_path).evaluate()
    assert (jv.load(tmp_path, env=env).evaluate(2) == 7).all()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.mark.parametrize(
    "agent, env, seeds, message",
    [
        (QUICK.replace(gamma=0.5), loop_world(), 2, "agent.gamma is 0.99 there and 0.5 here"),
        (QUICK, loop_world(scale=2), 2, "env.source"),
        (QUICK, loop_world(max_steps=4), 2, "max_steps"),
        (QUICK, jv.make_env(loop_world().mdp.replace(max_steps=5)), 3, "max_steps"),
    ],
)
def test_other_settings_never_overwrite(agent, env, seeds, message, tmp_path):
    jv.train(QUICK, loop_world(), 2, out=tmp_path)
    before = contents(tmp_path)
    with pytest.raises(jv.InputError, match=message):
        jv.train(agent, env, seeds, out=tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["thesis.tex", "model.npz", "settings.json"])
def test_other_files_are_left_alone(name, tmp_path):
    (tmp_path / name).write_text("{}")
    with pytest.raises(jv.InputError, match=r"other files|not written by jaxrl_value"):
        jv.train(QUICK, loop_world(), out=tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "{}")]


def test_a_folder_in_use_is_refused(tmp_path):
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(jv.InputError, match="Another process"):
        jv.train(QUICK, loop_world(), out=tmp_path)


def test_a_new_process_opens_a_folder_and_a_lone_policy(tmp_path):
    runs = job.train(tmp_path / "runs")
    runs[1].save(tmp_path / "policy.npz")
    code = """
import jaxrl_value as jv, json
runs, obs = jv.load("runs"), [[0.1, 0.2, 0, -1]]
found = runs.evaluate(3), runs.q_values(obs), jv.load_policy("policy.npz").q_values(obs)
print(json.dumps([x.tolist() for x in found]))
"""
    returns, q, lone = json.loads(python("-c", code, cwd=tmp_path).stdout)
    assert_array_equal(returns, runs.evaluate(3))
    assert_array_equal(q, runs.q_values([[0.1, 0.2, 0, -1]]))
    assert_allclose(lone, q[1], atol=1e-5)


@pytest.mark.parametrize("name", ["format-1-rainbow", "format-1-table", "format-1-pqn"])
def test_stored_folders_open_whole(name):
    """These folders must never be rewritten: they stand for what users have stored."""
    runs, wanted = jv.load(STORED / name), json.loads((STORED / "expected.json").read_text())[name]
    obs = np.array(wanted["obs"])
    assert_allclose(runs.q_values(obs), wanted["q_values"], atol=1e-4)
    assert_allclose(runs.summary()["iqm"], wanted["iqm"])
    assert_allclose(jv.load_policy(STORED / name / "policy.npz").q_values(obs), wanted["q_values"][0], atol=1e-4)
    assert len(runs.to_frame()) == wanted["rows"] and runs.evaluate(2).shape == (len(runs), 2)


def test_loading_runs_no_code(tmp_path):
    folder = Path(shutil.copytree(STORED / "format-1-rainbow", tmp_path / "runs"))
    settings = json.loads((folder / "settings.json").read_text())
    settings["env"]["source"] = "this:Env-v0"
    (folder / "settings.json").write_text(json.dumps(settings))
    with pytest.raises(jv.InputError, match="files hold no code"):
        jv.load(folder).evaluate()
    np.savez(tmp_path / "pickled.npz", json=np.array([print], object))
    with pytest.raises(jv.InputError, match="not written by jaxrl_value"):
        jv.load_policy(tmp_path / "pickled.npz")


def test_damaged_and_newer_files_get_a_message(tmp_path):
    folder = Path(shutil.copytree(STORED / "format-1-rainbow", tmp_path / "runs"))
    result = next(folder.glob("results/*.npz"))
    result.write_bytes(result.read_bytes()[:-99])
    with pytest.raises(jv.InputError, match=r"damaged.*Move it away"):
        jv.load(folder)
    (folder / "settings.json").write_text('{"format": 99}')
    with pytest.raises(jv.InputError, match="Upgrade"):
        jv.load(folder)
    (tmp_path / "list.npz").write_bytes(pack([1]))
    with pytest.raises(jv.InputError, match="no single policy"):
        jv.load_policy(tmp_path / "list.npz")
