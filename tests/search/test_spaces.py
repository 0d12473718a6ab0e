import numpy as np
import pytest

import jaxrl_value as jv
from jaxrl_value.search import tuning
from jaxrl_value.search.space import Space
from tests.search.world import AGENT, ENV, tune

DQN = jv.DQN(total_steps=5_000, network=jv.MLP((4,)))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"space": {}}, "at least one field"),
        ({"space": {"gama": (0, 1)}}, "Did you mean 'gamma'"),
        ({"space": {"gamma": (0.5, 0.5)}}, "is empty"),
        ({"space": {"gamma": []}}, r"space\['gamma'\] is empty"),
        ({"space": {"gamma": (0.9, 0.5)}}, "is reversed"),
        ({"space": {"gamma": (0, 1, "log")}}, "above 0"),
        ({"space": {"gamma": (0.5, 1, "logit")}}, "below 1"),
        ({"space": {"gamma": (0.5, 1, "lgo")}}, "Did you mean 'log'"),
        ({"space": {"gamma": (0.5, np.nan)}}, "finite"),
        ({"space": {"gamma": (0.1, 0.5, 0.9)}}, "choices as a list"),
        ({"space": {"gamma": 0.9}}, "a range"),
        ({"space": {"gamma": [0.9, 0.9]}}, "repeats"),
        ({"space": {"epsilon": (0, 1), "gamma": (0.5, 1.001)}}, "cannot take 1.001. gamma must be"),
        ({"space": {"gamma": [0.5, "high"]}}, "cannot take 'high'"),
        ({"space": {"total_steps": (10, 100)}}, "one length"),
        ({"space": {"env.slipery": [True, False]}}, "slipery"),
        ({"agent": DQN, "space": {"burn_in": (0, 4)}}, "compares nothing: it is for an agent with memory"),
        ({"agent": DQN, "space": {"priority_mix": [0.5]}}, "no effect"),
        ({"agent": DQN, "space": {"target_period": (10_000, 20_000)}}, "before the target network first moves"),
        ({"trials": 0}, "trials"),
        ({"early": 0}, "early"),
        ({"batch": 1}, "batch"),
        ({"held_out": 0}, "held_out"),
        ({"held_out": [1_000_000]}, "on which the search trains"),
    ],
)
def test_a_mistake_is_refused_before_any_training(options, message, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "carry_out", None)
    with pytest.raises(jv.InputError, match=message):
        tune(tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_draws_follow_the_scale_and_the_fields_type():
    given = {"epsilon": (0, 1), "n_step": (1, 3), "target_period": (1e1, 1e3, "log"), "gamma": (0.9, 0.999, "logit")}
    space, rng = Space(DQN.replace(epsilon=0), ENV, given), np.random.default_rng(0)
    draws = [space.draw(rng) for _ in range(600)]
    epsilon, n_step, period, gamma = (np.array([draw[name] for draw in draws]) for name in given)
    assert len(set(epsilon)) > 50 and np.bincount(n_step)[1:].min() > 160 and period.dtype.kind == "i"
    assert 80 < np.median(period) < 125 and 0.987 < np.median(gamma) < 0.992


def test_a_field_may_belong_to_one_choice():
    space = Space(DQN, ENV, {"backup": [jv.Greedy(), jv.Munchausen()], "backup.temperature": (0.1, 1)})
    space.check()
    backups = [space.made(space.values({"backup": i, "backup.temperature": 0.5}))[0].backup for i in (0, 1)]
    assert backups == [jv.Greedy(), jv.Munchausen(0.5)]


class Bonus(jv.Addition):
    weight: float = 1.0
    search_space = {"weight": (0, 2)}  # noqa: RUF012


class Own(jv.PQN):
    search_space = {"gamma": None, "epochs": [1, 2]}  # noqa: RUF012


@pytest.mark.parametrize(
    "agent, has, lacks",
    [
        (AGENT.replace(epsilon=jv.Linear(0.1, 0.1)), {"learning_rate", "epsilon.end"}, {"epsilon.fraction"}),
        (DQN, {"target_period"}, {"replay.alpha", "trace_decay"}),
        (DQN.replace(memory=jv.GRU(4), replay=jv.PrioritizedReplay()), {"replay.alpha"}, set()),
        (jv.BootstrappedDQN(), {"prior_scale"}, {"epsilon"}),
        (Own(additions=Bonus()), {"trace_decay", "epochs", "additions.Bonus.weight"}, {"gamma"}),
    ],
)
def test_default_spaces_suit_the_agent(agent, has, lacks):
    space = jv.default_space(agent, ENV)
    assert has <= space.keys() and not lacks & space.keys()
    Space(agent, ENV, space).check()


def test_a_default_range_holds_the_agents_value_and_nothing_that_it_refuses():
    space = jv.default_space(AGENT.replace(gamma=0.5, learning_rate=jv.PerVisit(0.5, floor=0.1)), ENV)
    assert space["gamma"] == (0.5, 0.999, "logit") and space["learning_rate.start"] == (0.5, 1, "log")
