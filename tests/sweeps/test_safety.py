"""Nothing that was trained is lost."""

import errno
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxrl_value as jv
from jaxrl_value.sweeps import capacity
from tests.support import KEY, ROOT, Counter, assert_same_runs, loop_world
from tests.sweeps.test_folders import QUICK, Stop, contents, stop_at

TINY = jv.DQN(network=jv.MLP((2,)), total_steps=40, warmup_steps=0, batch_size=2, replay=jv.UniformReplay(9))


def begun(folder):
    with pytest.raises(Stop):
        jv.train(QUICK, loop_world(), out=folder, callback=stop_at(200), checkpoint_seconds=0)
    return folder


@pytest.mark.parametrize("error", [OSError(errno.EIO, "Input/output error"), PermissionError(), MemoryError()])
def test_a_passing_error_changes_nothing(error, tmp_path, monkeypatch):
    before, read = contents(begun(tmp_path)), Path.read_bytes

    def flaky(path):
        if path.name == "state.npz":
            raise error
        return read(path)

    with monkeypatch.context() as patch, pytest.raises(type(error)):
        patch.setattr(Path, "read_bytes", flaky)
        jv.train(QUICK, loop_world(), out=tmp_path)
    assert contents(tmp_path) == before


def test_damaged_checkpoints_outlast_the_run(tmp_path):
    for file in begun(tmp_path).glob("checkpoints/*/*/state.npz"):
        file.write_bytes(file.read_bytes()[:-9])
    with pytest.warns(UserWarning, match="is kept as damaged-"):
        assert_same_runs(jv.train(QUICK, loop_world(), out=tmp_path), jv.train(QUICK, loop_world()))
    assert len(list(tmp_path.glob("checkpoints/*/damaged-*/state.npz"))) == 2


@pytest.mark.parametrize("name", ["γ=[0.9] *?", "a\\b %s {0} #1"])
def test_any_characters_in_the_path(name, tmp_path):
    steps = []
    jv.train(
        QUICK, loop_world(), out=begun(tmp_path / name / "run"), callback=lambda run, now: steps.append(now["steps"])
    )
    assert steps[0] == 200 and len(jv.Report(tmp_path / name).summary()) == 1


def test_a_result_is_on_the_disk_before_its_checkpoints_go(tmp_path, monkeypatch):
    begun(tmp_path)
    synced, sync = [], os.fsync

    def note(handle):
        status = os.fstat(handle)
        synced.append((status.st_ino, status.st_size, any(tmp_path.glob("checkpoints/*/[0-9]*"))))
        sync(handle)

    monkeypatch.setattr(os, "fsync", note)
    jv.train(QUICK, loop_world(), out=tmp_path)
    for path in tmp_path / "results" / "00000.npz", tmp_path / "results":
        assert (path.stat().st_ino, path.stat().st_size, True) in synced


class Licensed(Counter):
    """Allows two instances at once, and none once the licence has run out."""

    held, expired = set(), False

    def __init__(self):
        if len(self.held) >= 2 or self.expired:
            raise RuntimeError("no licence")
        self.held.add(self)

    def close(self):
        self.held.discard(self)


def test_a_failed_evaluation_loses_no_run(tmp_path, monkeypatch):
    env, agent = jv.make_env(Licensed, max_steps=5), TINY.replace(num_envs=2)
    with pytest.warns(UserWarning) as said:
        jv.train(
            agent, env, out=tmp_path, eval_points=4, callback=lambda *_: monkeypatch.setattr(Licensed, "expired", True)
        )
    assert [str(warning.message).split(" (")[0] for warning in said] == [
        "Greedy evaluation failed",
        "Trained runs are kept, but could not be scored",
    ]
    with pytest.warns(UserWarning, match="could not be scored"):
        assert np.isnan(jv.Report(tmp_path).summary()["iqm"]).all()
    monkeypatch.undo()
    assert jv.train(agent, env, out=tmp_path, callback=stop_at(0)).scores["score"] == 5
    assert jv.load(tmp_path).scores["score"] == 5


class Doubled(jv.Scalar):
    factor: float = 2.0

    def mean(self, prediction):
        return self.factor * super().mean(prediction)


class Weights(NamedTuple):
    table: jax.Array
    key: jax.Array


class Contrary(jv.Policy):
    weights: Weights

    def q_values(self, obs):
        return -self.weights.table[jnp.asarray(obs)]


class Contrarian(jv.QLearning):
    def policy(self, state):
        return Contrary(Weights(state.q, jax.random.key(3)))


class Boxed(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(2, kernel_init=nn.with_partitioning(nn.initializers.normal(), (None, None)))(x)


@pytest.mark.parametrize(
    "agent",
    [TINY.replace(value=Doubled()), Contrarian(total_steps=40), TINY.replace(network=Boxed())],
    ids=["value", "policy", "boxed weights"],
)
def test_a_users_own_parts_save_and_load(agent, tmp_path):
    env, folder, file = loop_world(), tmp_path / "runs", tmp_path / "policy.npz"
    runs = jv.train(agent, env, 4, out=folder, keep="best", eval_points=2)
    wanted = runs.q_values([0, 1, 2])
    assert len(np.unique(wanted, axis=0)) == 4 and len(jv.Report(folder).summary()) == 1
    assert_array_equal(jv.load(folder, agent=agent).q_values([0, 1, 2]), wanted)
    assert_array_equal(jv.train(agent, env, 4, out=folder, keep="best", eval_points=2).q_values([0, 1, 2]), wanted)
    jv.load(folder)[1].save(file)  # without the code, the arrays pass through whole
    assert_array_equal(
        jv.load_policy(file, agent=agent, env=env).q_values([0, 1, 2]), runs[1].policy.q_values([0, 1, 2])
    )
    with pytest.raises(jv.InputError, match="files hold no code"):
        jv.load_policy(file)(0)


def test_a_grid_of_own_networks_loads(tmp_path):
    grid = {"network": [nn.Dense(2), nn.Dense(3)]}
    runs = jv.train(TINY, loop_world(), grid=grid, out=tmp_path)
    assert_array_equal(jv.load(tmp_path, grid=grid).q_values([0]), runs.q_values([0]))


def test_an_edited_network_in_a_grid_is_a_new_setting_and_never_plays_the_old_weights(tmp_path):
    def net(activation):
        class Net(nn.Module):
            @nn.compact
            def __call__(self, x):
                return activation(nn.Dense(2)(x))

        return {"network": [Net()]}

    jv.train(TINY, loop_world(), grid=net(jnp.sin), out=tmp_path)
    edited = jv.train(TINY, loop_world(), grid=net(jnp.cos), out=tmp_path)
    old, new = jv.load(tmp_path, grid=net(jnp.cos))
    assert_array_equal(new.policy.q_values(0), edited[0].policy.q_values(0))
    with pytest.raises(jv.InputError, match="files hold no code"):
        old.policy(0)


def test_the_policies_of_several_runs_are_not_saved_as_one(tmp_path):
    policies = jax.vmap(lambda key: QUICK.policy(QUICK.init(key, loop_world().spec)))(jax.random.split(KEY))
    with pytest.raises(jv.InputError, match="several runs"):
        policies.save(tmp_path / "policy.npz")


SCRIPT = """
import pathlib, signal, sys
if __name__ == "__main__":
    import jaxrl_value as jv
    signal.signal(signal.SIGINT, signal.default_int_handler)
    env = jv.make_env("gymnasium:FrozenLake-v1", processes=True)
    jv.train(jv.QLearning(total_steps=200_000), env, out="run", callback=lambda *_: pathlib.Path("going").touch())
"""


def test_ctrl_c_in_a_terminal_saves_a_run_whose_envs_have_processes(tmp_path):
    (tmp_path / "main.py").write_text(SCRIPT)
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(ROOT)}, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "main.py"], start_new_session=True, **options) as child:
        while not (tmp_path / "going").exists() and child.poll() is None:
            time.sleep(0.05)
        os.killpg(child.pid, signal.SIGINT)
    assert child.returncode == -signal.SIGINT and list(tmp_path.glob("run/checkpoints/*/[0-9]*"))


@pytest.mark.parametrize(
    "membership, files",
    [
        ("0::/job/step", {"job/memory.max": str(2**33), "job/step/memory.max": "max", "job/cpu.max": "150000 100000"}),
        (
            "4:memory:/slurm/job\n3:cpu,cpuacct:/slurm/job\n0::/",
            {
                "memory/slurm/job/memory.limit_in_bytes": str(2**33),
                "memory/memory.limit_in_bytes": str(2**63),
                "cpu/slurm/cpu.cfs_quota_us": "200000",
                "cpu/slurm/cpu.cfs_period_us": "100000",
                "cpu/cpu.cfs_quota_us": "-1",
                "cpu/cpu.cfs_period_us": "100000",
            },
        ),
    ],
)
def test_a_containers_limits_are_read(membership, files, tmp_path, monkeypatch):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(capacity, "_limits", capacity._limits.__wrapped__)
    monkeypatch.setattr(capacity, "_CGROUPS", tmp_path)
    monkeypatch.setattr(capacity, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    monkeypatch.setattr(capacity.psutil, "virtual_memory", lambda: type("Memory", (), {"available": 2**40}))
    assert capacity.cores() == 2 and 0 < capacity.host_memory() < 2**33
