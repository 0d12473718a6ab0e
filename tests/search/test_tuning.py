import json
import signal

import gymnasium
import pandas as pd
import pytest

import jaxrl_value as jv
from jaxrl_value.search import tuning
from jaxrl_value.storage.folder import Folder
from tests.search.world import AGENT, SPACE, tune, write_then
from tests.support import assert_same_runs, python


@pytest.fixture(scope="module", autouse=True)
def no_figures():
    """Each takes a second. The command's test draws one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jv.SearchResult, "plot", lambda *_: None)
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("search")


@pytest.fixture(scope="module")
def found(folder, no_figures):
    return tune(folder)


def assert_same_search(first, second):
    pd.testing.assert_frame_equal(first.trials, second.trials, check_exact=True)
    assert_same_runs(first.runs, second.runs)


def test_the_winner_beats_the_given_agent_on_seeds_that_no_trial_had(found, folder):
    assert found.runs.scores["score"].tolist() == [1, 1] and found.baseline.scores["score"].tolist() == [0, 0]
    assert found.agent == AGENT.replace(**found.setting) and found.setting.keys() == SPACE.keys()
    trained = jv.load(folder / "trials")
    assert not set(trained.seeds) & set(found.runs.seeds)
    assert found.steps == trained.metrics["steps"][:, -1].sum()
    assert found.trials["status"].value_counts().to_dict() == {
        "stopped": 11,
        "completed": 3,
        "finalist": 1,
        "winner": 1,
    }
    assert found.trials.set_index("trial").loc[0, ["seeds", "learning_rate"]].tolist() == [2, 0]


def test_the_folder_opens_as_the_held_out_runs(found, folder):
    assert_same_runs(jv.load(folder), found.runs)
    assert jv.Report(folder).summary()["iqm"].tolist() == [1, 0]


def test_a_search_resumes_after_a_kill_and_ctrl_c_and_extends_as_if_undisturbed(found, tmp_path, monkeypatch):
    assert python("-m", "tests.search.world", tmp_path).returncode == -signal.SIGKILL
    with pytest.raises(jv.InputError, match="no winner yet"):
        jv.load(tmp_path)
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Folder, "write", write_then(lambda: signal.raise_signal(signal.SIGINT), 9))
        try:
            tune(tmp_path)
        finally:
            signal.signal(signal.SIGINT, usual)
    assert len(tune(tmp_path, 10).trials) == 10
    monkeypatch.setattr(tuning, "propose", None)  # the folder has them, so another Optuna changes nothing
    assert_same_search(tune(tmp_path), found)
    monkeypatch.setattr(Folder, "write", None)
    assert_same_search(tune(tmp_path), found)


def test_later_batches_compile_nothing_whatever_their_size_and_values(found, compilations):
    with compilations() as names:
        other = tune(trials=9, seed=1, early=0.5)  # the last trial is alone in its batch, so none of its numbers vary
    assert not {"jit(advance)", "jit(start)", "jit(finish)"} & set(names)
    assert other.steps == 4_000 * (9 * 2 * 0.5 + 4 * 2 + 2 * 4)
    assert set(other.trials["epsilon"]) & set(found.trials["epsilon"]) == {0}


@pytest.mark.parametrize(
    "change, message",
    [
        ({"agent": AGENT.replace(gamma=0.9)}, "agent.gamma"),
        ({"env": jv.make_env("FrozenLake-v1")}, "env.source"),
        ({"space": SPACE | {"epsilon": (0, 0.5)}}, "space.epsilon"),
        ({"space": {"epsilon": (0, 1)}}, "space.gamma"),
        *(({name: x}, name) for name, x in {"seed": 1, "seeds": 3, "early": 1, "batch": 4, "eval_episodes": 2}.items()),
    ],
)
def test_another_search_is_refused(change, message, found, folder):
    before = (folder / "search.json").read_bytes()
    with pytest.raises(jv.InputError, match=f"another search: {message} is"):
        tune(folder, **change)
    assert (folder / "search.json").read_bytes() == before


def test_a_folder_that_is_busy_damaged_or_holds_other_files_is_refused(found, folder, tmp_path):
    with Folder(folder).claim(), pytest.raises(jv.InputError, match="Another process"):
        tune(folder)
    with pytest.raises(jv.InputError, match="other files"):
        tune(folder / "trials")
    record = json.loads((folder / "search.json").read_text())
    record["proposals"][0][1]["gamma"] = 2
    for text in "{", json.dumps(record):
        (tmp_path / "search.json").write_text(text)
        with pytest.raises(jv.InputError, match="damaged"):
            tune(tmp_path)


def test_a_small_space_is_exhausted_on_a_host_environment():
    env = jv.make_env(Cell, max_steps=3)
    options = {"space": {"gamma": [0.5, 0.99]}, "seeds": 1, "held_out": 1, "eval_episodes": 1}
    with pytest.warns(UserWarning, match="Every run scored 3"):
        found = tune(agent=jv.QLearning(total_steps=8), env=env, **options)
    assert sorted(found.trials["gamma"]) == [0.5, 0.99] and found.runs[0].score == 3 and found.command is None


class Cell(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, 1.0, False, False, {}
