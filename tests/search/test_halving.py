"""The search's decisions, on runs whose scores follow a formula."""

import types

import numpy as np
import pytest

import jaxrl_value as jv
from jaxrl_value.search import proposals
from jaxrl_value.search.halving import Halving, Rules
from jaxrl_value.search.result import SearchResult
from jaxrl_value.search.space import Space
from tests.search.world import AGENT, ENV

UNIT = {"gamma": (0, 1), "epsilon": (0, 1), "learning_rate": (0, 1)}


def search(score, batches=2, diverges=lambda agent: False, agent=AGENT, space=UNIT, early=None):
    """With every agent that was trained."""
    trained = []

    def run(sweep, title):
        agents = [x for point in sweep.points for x in [space.made(point)[0]] * len(sweep.seeds)]
        trained.extend(agents)
        steps = np.array([[x.total_steps] for x in agents])
        return types.SimpleNamespace(
            settings=sweep.points,
            scores={"score": np.array(list(map(score, agents)))},
            diverged=np.array(list(map(diverges, agents))),
            metrics={"steps": steps, "episode_return": steps * np.nan},
        )

    space = Space(agent, ENV, space)
    halving = Halving(space, Rules(4, early, 0, None), 16, run)
    for batch in range(batches):
        first = [space.given()] * (batch == 0)
        halving.add_batch(first + proposals.propose(space, halving.trials, 16 - len(first), (0, batch)), "")
    sweep = types.SimpleNamespace(agent=None, env=None)
    return SearchResult(space, halving, halving.winner(), sweep, None, None), trained


def test_proposals_close_in_on_the_best_and_the_field_that_matters_is_named():
    found, _ = search(lambda agent: -abs(agent.epsilon - 0.7), batches=3)
    misses = -found.trials.sort_values("trial")["early_score"]
    assert misses[32:].median() < misses[:16].median() / 2 and abs(found.setting["epsilon"] - 0.7) < 0.02
    assert next(iter(found.importance)) == "epsilon"
    assert found.early == 0.25 and found.steps == 4_000 * (16 + 48 * 2 * 0.25 + 12 * 4 + 3 * 8)


@pytest.mark.parametrize("needed, early", [(2_000, 0.5), (4_000, 1)])
def test_runs_that_are_too_short_to_tell_stop_no_trial(needed, early):
    found, _ = search(lambda agent: agent.epsilon if agent.total_steps >= needed else -agent.epsilon)
    assert found.early == early and found.setting["epsilon"] == found.trials["epsilon"].max()


@pytest.mark.parametrize("how", ["flag", "nan"])
def test_diverged_trials_lose_however_they_score(how):
    def score(agent):
        return np.nan if how == "nan" and agent.epsilon > 0.5 else agent.epsilon

    found, _ = search(score, diverges=lambda agent: how == "flag" and agent.epsilon > 0.5)
    table = found.trials
    assert found.setting["epsilon"] == table["epsilon"][table["epsilon"] <= 0.5].max()
    assert (table["diverged"] > 0).is_monotonic_increasing and table["diverged"].any()


def test_the_given_agent_can_win_from_outside_the_space_and_after_a_bad_start():
    found, _ = search(
        lambda x: (x.total_steps == 4_000) == (x.epsilon == 0), 1, space={"epsilon": (0.5, 1)}, early=0.25
    )
    assert found.setting == {}


def test_refused_combinations_are_not_trained_and_short_runs_stay_possible():
    agent = jv.PQN(total_steps=48, num_envs=2, rollout_steps=12, minibatches=2)
    space = {"rollout_steps": [6, 12], "minibatches": [2, 8]}
    found, trained = search(lambda agent: 0.0, 1, agent=agent, space=space, early=0.25)
    assert found.trials.query("status == 'refused'")[list(space)].values.tolist() == [[6, 8]]
    assert {(x.rollout_steps, x.total_steps) for x in trained} == {(6, 12), (6, 48), (12, 24), (12, 48)}
