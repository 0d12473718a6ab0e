"""Folders grow by seeds and settings, and runs go on from trained policies."""

import json
import tempfile
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxrl_value as jv
from jaxrl_value.parts import archive
from tests.support import KEY, assert_same_runs, loop_world, small
from tests.sweeps.test_folders import QUICK, Stop, contents, stop_at

ENV = loop_world()


def trained(**options):
    """The result, and the runs that logged."""
    seen = set()
    return jv.train(QUICK, ENV, callback=lambda run, metrics: seen.add(run), **options), seen


def test_more_seeds_and_settings_train_only_the_new_runs(tmp_path):
    first, _ = trained(seeds=2, out=tmp_path)
    before = {path: content for path, content in contents(tmp_path).items() if path.suffix == ".npz"}
    runs, seen = trained(seeds=3, grid={"gamma": [0.5, 0.99]}, out=tmp_path)
    assert seen == {0, 1, 2, 5} and before.items() <= contents(tmp_path).items()
    assert_same_runs([runs[3], runs[4]], first)
    runs, seen = trained(seeds=[2, 9], grid=[{"gamma": 0.5}, {"gamma": 0.5, "num_envs": 4}], out=tmp_path)
    assert seen == {1, 2, 3} and [run.seed for run in runs] == [2, 9, 2, 9]
    whole = jv.load(tmp_path)
    assert whole.summary()["seeds"].tolist() == [3, 4, 2]
    assert [run.setting for run in whole][-1] == {"gamma": 0.5, "num_envs": 4}
    before = contents(tmp_path)
    runs, seen = trained(seeds=[1], out=tmp_path)
    assert not seen and contents(tmp_path) == before
    assert_same_runs(runs, [first[1]])


def test_unfinished_work_is_shown_as_unfinished(tmp_path):
    jv.train(QUICK, ENV, 2, out=tmp_path / "grown")
    for name, agent in ("grown", QUICK), ("begun", QUICK.replace(name="late")):
        with pytest.raises(Stop):
            jv.train(agent, ENV, 3, out=tmp_path / name, callback=stop_at(40), checkpoint_seconds=0)
    with pytest.warns(UserWarning, match="finished 2 of 3 runs"):
        assert jv.load(tmp_path / "grown").unfinished == [(0, 2)]
    with pytest.raises(jv.InputError, match=r"finished 0 of 3 runs\. Run the same command again"):
        jv.load(tmp_path / "begun")
    report = jv.Report(tmp_path)
    assert report.summary()[["agent", "seeds", "unfinished"]].values.tolist() == [["late", 0, 3], ["QLearning", 2, 1]]
    assert report.plot().legends[0].texts[0].get_text() == "QLearning (1 unfinished)"
    assert [path.name for path in jv.Report(tmp_path / "begun").write(tmp_path / "out")] == [
        "summary.csv",
        "metrics.csv",
    ]


class Killed(BaseException):
    pass


CALLS = st.tuples(
    st.sets(st.integers(0, 3), min_size=1).map(sorted),
    st.lists(st.sampled_from([0.5, 0.7, 0.99]), min_size=1, unique=True),
    st.none() | st.integers(0, 60),
)


@pytest.mark.filterwarnings("error:The checkpoint")
@settings(max_examples=12)
@given(st.lists(CALLS, min_size=2, max_size=4))
def test_growing_killing_and_resuming_in_any_order(calls):
    """A kill strikes at the nth sync of a file or folder, so before and after every rename."""
    agent, known, asked = QUICK.replace(total_steps=12), {}, set()
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        for seeds, gammas, syncs in [*calls, *((seeds, gammas, None) for seeds, gammas, _ in calls)]:
            left = [np.inf if syncs is None else syncs]

            def sync(handle, left=left):
                left[0] -= 1
                if left[0] < 0:
                    raise Killed

            patch.setattr(archive.os, "fsync", sync)
            try:
                jv.train(agent, ENV, seeds, {"gamma": gammas}, out=folder, checkpoint_seconds=0, progress=False)
                asked |= {(gamma, seed) for gamma in gammas for seed in seeds}
            except Killed:
                pass
            files = {path: path.read_bytes() for path in Path(folder).glob("results/*.npz")}
            assert known.items() <= files.items()
            known = files
        with warnings.catch_warnings(action="error"):
            runs = jv.load(folder)
        assert sorted((run.setting["gamma"], run.seed) for run in runs) == sorted(asked)
    undisturbed = jv.train(agent, ENV, 4, {"gamma": [0.5, 0.7, 0.99]}, progress=False)
    for run in runs:
        wanted = undisturbed[4 * [0.5, 0.7, 0.99].index(run.setting["gamma"]) + run.seed]
        assert_allclose(run.policy.table, wanted.policy.table, atol=1e-6)


def test_an_unfinished_group_goes_on_whole_for_a_request_that_names_part_of_it(tmp_path):
    grid = {"gamma": [0.5, 0.6, 0.7, 0.8]}
    with pytest.raises(Stop):
        jv.train(QUICK, ENV, 1, grid, out=tmp_path, callback=stop_at(200), checkpoint_seconds=0)
    jv.train(QUICK, ENV, 2, [{"gamma": 0.6}, {"gamma": 0.7}], out=tmp_path)
    assert_same_runs(jv.train(QUICK, ENV, 1, grid, out=tmp_path), jv.train(QUICK, ENV, 1, grid))


@pytest.mark.parametrize("grid, message", [([], "empty"), ([0.9], "list of dicts"), ([{"gamma": 0.5}] * 2, "repeats")])
def test_a_bad_list_of_settings(grid, message):
    with pytest.raises(jv.InputError, match=message):
        jv.train(QUICK, ENV, grid=grid)


def test_a_folder_may_hold_logs(tmp_path):
    for name in "slurm-81.out", "train.log", ".DS_Store":
        (tmp_path / name).write_text("x")
    assert len(jv.train(QUICK, ENV, out=tmp_path)) == 1 and (tmp_path / "train.log").read_text() == "x"


@pytest.mark.parametrize("name", ["double_q_learning", "rainbow", "pqn"])
def test_a_run_that_learns_nothing_more_keeps_the_values_that_it_started_from(name, tmp_path):
    env = loop_world(scale=300.0)
    first = jv.train(small(name, env, total_steps=4000), env, 2, out=tmp_path)
    still = small(name, env, total_steps=64, learning_rate=0.0, **{"warmup_steps": 0} if name == "rainbow" else {})
    assert_allclose(
        jv.train(still, env, [1, 0], start_from=tmp_path).q_values([0, 1, 2])[::-1],
        first.q_values([0, 1, 2]),
        rtol=1e-4,
    )


def test_going_on_learns_further_and_keeps_the_scale_of_observations(tmp_path):
    env = jv.make_env("CartPole-v1")
    agent = jv.make_agent("dqn", env, total_steps=800, network=jv.MLP((8,)))
    state, _ = jv.train_step(agent, env, jv.init(agent, env, KEY), 100)
    agent.policy(state.agent).save(tmp_path / "own" / "policy.npz")
    before, runs = agent.policy(state.agent), jv.train(agent, env, 2, start_from=tmp_path / "own" / "policy.npz")
    assert runs.metrics["steps"][0, -1] == 800 and runs.metrics["epsilon"][0, 0] == 1
    for run in runs:
        moved = max(jax.tree.leaves(jax.tree.map(lambda a, b: abs(a - b).max(), run.policy.params, before.params)))
        assert 0 < moved < 0.15
        assert (run.policy.inputs.variance[0] >= 0.49 * before.inputs.variance[0]).all()


def test_each_run_goes_on_from_its_own_setting_and_seed(tmp_path):
    grid, still = {"gamma": [0.5, 0.9]}, QUICK.replace(learning_rate=0.0)
    first = jv.train(QUICK, ENV, 2, grid, out=tmp_path / "first")
    tables = first.q_values([0, 1, 2])
    second = jv.train(
        still, ENV, 2, {"epsilon": [0.0, 1.0], "gamma": [0.9, 0.5]}, start_from=first, out=tmp_path / "second"
    )
    assert_array_equal(second.q_values([0, 1, 2]), tables[[2, 3, 0, 1] * 2])
    assert_array_equal(jv.train(still.replace(gamma=0.9), ENV, [1], start_from=first).q_values([0, 1, 2])[0], tables[3])
    assert_array_equal(jv.train(still, ENV, [8], start_from=first[1]).q_values([0, 1, 2])[0], tables[1])
    again = {"grid": {"epsilon": [0.0], "gamma": [0.9]}, "out": tmp_path / "second"}
    jv.train(still, ENV, 2, start_from=tmp_path / "first", callback=stop_at(0), **again)
    for other in None, first[0], jv.train(QUICK.replace(epsilon=0.7), ENV, 2, grid):
        with pytest.raises(jv.InputError, match=r"other settings: start_from"):
            jv.train(still, ENV, 2, start_from=other, **again)
    with pytest.raises(jv.InputError, match="no finished run with the seed 2"):
        jv.train(still, ENV, 3, grid, start_from=first)
    with pytest.raises(jv.InputError, match="2 settings"):
        jv.train(still, ENV, 2, start_from=first)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"network": jv.MLP((5,))}, "its network is"),
        ({"head.dueling": True}, "its head is"),
        ({"value": jv.Quantile(3)}, "its value is Categorical"),
        ({"value.atoms": 7}, "other shapes"),
        ({"value.low": -3.0, "value.high": 3.0}, "another range"),
        ({"normalize_returns": False}, "normalize_returns"),
    ],
)
def test_a_policy_that_would_mean_something_else_is_refused(change, message):
    agent = small("c51", ENV)
    policy = agent.policy(agent.init(KEY, ENV.spec))
    with pytest.raises(jv.InputError, match=message):
        jv.train(small("c51", ENV, **change), ENV, start_from=policy)


def test_unscaled_outputs_are_not_taken_for_scaled_ones():
    agent = small("dqn", ENV, normalize_returns=False)
    with pytest.raises(jv.InputError, match="its normalize_returns is False"):
        jv.train(small("dqn", ENV), ENV, start_from=agent.policy(agent.init(KEY, ENV.spec)))


def test_a_longer_run_is_told_the_way(tmp_path):
    jv.train(QUICK, ENV, out=tmp_path)
    with pytest.raises(jv.InputError, match="pass this one as start_from"):
        jv.train(QUICK.replace(total_steps=800), ENV, out=tmp_path)
    assert json.loads((tmp_path / "settings.json").read_text())["runs"] == [[0, 0]]
