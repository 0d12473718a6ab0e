"""Folders that version 0.1.0 left unfinished go on from their checkpoints, to the results that it would have had."""

import json
import shutil
import warnings
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

import jaxrl_value as jv
from jaxrl_value.agents.recipes import from_presets, read_presets, recipe_of
from jaxrl_value.experiments.format_1 import agent_of_format_1
from jaxrl_value.parts.archive import encode
from tests.support import assert_same_runs
from tests.sweeps import released

STORED = Path(__file__).parent / "stored" / "unfinished-1"
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED)
def test_an_unfinished_folder_resumes(name, tmp_path):
    agent, env, grid, obs = getattr(released, name)()
    folder, steps = shutil.copytree(STORED / name, tmp_path / f"{name}[1]"), []
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        runs = jv.train(agent, env, grid=grid, out=folder, callback=lambda run, now: steps.append(now["steps"]))
    assert min(steps) == 200
    assert any("0.1.0" in str(warning.message) for warning in said) == (
        name in ("integers", "images", "physics", "horizon")
    )
    assert_allclose(runs.q_values(obs), EXPECTED[name]["q_values"], atol=1e-3)
    loaded = jv.load(folder, env=env if env.name == "custom" else None)
    assert_allclose(loaded.q_values(obs), EXPECTED[name]["q_values"], atol=1e-3)
    assert_allclose(loaded.evaluate().mean(1), EXPECTED[name]["score"], atol=1e-5)


def test_other_settings_are_still_refused(tmp_path):
    agent, env, *_ = released.images()
    with pytest.raises(jv.InputError, match="other settings"):
        jv.train(agent.replace(gamma=0.5), env, out=shutil.copytree(STORED / "images", tmp_path / "runs"))


def test_an_old_folder_grows_and_pools_with_new_runs(tmp_path):
    agent, env, *_ = released.unread()
    folder = shutil.copytree(STORED / "unread", tmp_path / "old")
    old = jv.train(agent, env, out=folder)
    new = jv.train(agent, env, [0, 5], out=tmp_path / "new")
    assert jv.Report(tmp_path).summary()["seeds"].tolist() == [2]
    assert_same_runs([jv.train(agent, env, 2, {"gamma": [0.99, 0.5]}, out=folder)[0]], old)
    assert jv.Report(folder, new).summary()["seeds"].tolist() == [3, 2]


def test_an_override_that_equals_todays_preset_is_still_an_override():
    env, old = jv.make_env("Acrobot-v1"), read_presets("jaxrl_value.experiments", "presets_format_1.toml")
    given = {"total_steps": jv.make_agent("dqn", env).total_steps, "num_envs": jv.make_agent("dqn", env).num_envs}
    then = from_presets(old, recipe_of("dqn"), env.name, env.spec, given | {"name": "dqn"})
    with pytest.warns(UserWarning, match="version 0.1.0 chose"):
        assert encode(agent_of_format_1(jv.make_agent("dqn", env, **given), env, encode(then))) == encode(then)
