"""Every field of every built-in agent and component takes effect, or is refused. The cases come from the classes."""

import dataclasses
import functools

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

import jaxrl_value as jv
from jaxrl_value.agents.components import components
from jaxrl_value.agents.fields import all_fields, as_traced, with_fields
from jaxrl_value.agents.recipes import RECIPES
from jaxrl_value.experiments.plan import Sweep
from jaxrl_value.parts.node import fields_of
from tests.support import KEY, loop_world

STEPS = 60
COMPONENTS = {name: kind for name, kind in components().items() if name in jv.__all__}
TABLE = {"num_envs": 4, "total_steps": 4 * STEPS, "gamma": 0.9, "initial_value": 0.5}
# Limits are so tight, and schedules so quick, that a short run meets them.
DEEP = {"num_envs": 4, "total_steps": 4 * STEPS, "max_grad_norm": 0.01, "reward_clip": 0.5, "network": jv.MLP((8,))}
DEEP |= {"normalize_returns": True}
DQN = DEEP | {"warmup_steps": 16, "batch_size": 4, "target_period": 4, "target_rate": 0.5, "epsilon": 0.5}
AGENTS = {
    "q_learning": jv.QLearning(**TABLE, learning_rate=jv.PerVisit(0.8, 0.6, 0.3), epsilon=jv.PerEpisode(0.9, 0.9, 0.4)),
    "sarsa": jv.Sarsa(**TABLE, epsilon=jv.Linear(0.9, 0.4, 0.5)),
    "expected_sarsa": jv.ExpectedSarsa(**TABLE, exploration=jv.EzGreedy(3.0), epsilon=0.5),
    "double_q_learning": jv.DoubleQLearning(**TABLE, epsilon=0.5),
    "pqn": jv.PQN(**DEEP, rollout_steps=4, minibatches=2, epsilon=0.5, weight_average=0.5),
    "scalar": jv.DQN(**DQN, value=jv.Scalar(0.6), backup=jv.Munchausen(0.1, 0.8, -0.1), replay=jv.UniformReplay(64)),
    "categorical": jv.DQN(**DQN, value=jv.Categorical(5, -2.0, 2.0), replay=jv.PrioritizedReplay(64)),
    "quantile": jv.DQN(**DQN, value=jv.Quantile(3, 0.1), backup=jv.Double(), head=jv.Head(noisy=True)),
    "implicit": jv.DQN(**DQN, value=jv.Implicit(3, 0.1)),
    "r2d2": jv.DQN(
        **DQN,
        value=jv.Rescaled(0.1, 0.1),
        memory=jv.LSTM(4),
        replay=jv.PrioritizedReplay(128),
        burn_in=2,
        sequence_length=6,
    ),
    "bootstrapped": jv.BootstrappedDQN(**DQN, members=2),
}
LEARNERS = list(AGENTS)
AGENTS |= {  # a network has no traced numbers, so these need not train
    kind.__name__: AGENTS["pqn"].replace(network=kind((4,), convolutions=((2, 2, 1),)))
    for kind in (jv.ConvNet, jv.NatureCNN)
}
AGENTS |= {type(x).__name__: AGENTS["pqn"].replace(memory=x) for x in (jv.GRU(4), jv.Recurrent(nn.SimpleCell(4)))}


@functools.cache
def world(tabular):
    return loop_world() if tabular else jv.make_env("Catch-bsuite")


def world_of(agent):
    return world(not hasattr(agent, "network"))


def trained(agent):
    """What a short run learns. Whatever changes only a metric does not count."""
    env = world_of(agent)
    state, _ = jv.train_step(agent, env, jv.init(agent, env, KEY), STEPS)
    policy, obs = agent.policy(state.agent), state.timestep.obs if hasattr(agent, "network") else np.arange(3)
    return policy.recur(policy.initial_carry(len(obs)), obs)[0]


def program(agent):
    """One step's code, as far as it leads to the agent's next state."""
    env = world_of(agent)
    state = jax.eval_shape(lambda: jv.init(agent, env, KEY))
    return jax.jit(lambda agent, state: jv.train_step(agent, env, state)[0].agent).lower(agent, state).as_text()


class Doubled(jv.Addition):
    def observe(self, context, transition):
        return context.state, transition._replace(reward=2 * transition.reward)


def others(value):
    """Values to try in place of this one."""
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int | float):
        return [type(value)(value / 2), 2 * value]
    if value == "float32":
        return ["bfloat16"]
    if value is None:
        return [0.5, jv.GRU(4)]
    if isinstance(value, nn.RNNCellBase):
        return [nn.MGUCell(4)]
    if isinstance(value, tuple) and not value:
        return [(3,), (Doubled(),)]
    if isinstance(value, tuple):
        return [(*value, value[-1] if value else 3)]
    if isinstance(value, jv.Head):  # alone in its slot
        return [dataclasses.replace(value, dueling=True)]
    return [optax.sgd] if value is optax.adam else [kind() for kind in COMPONENTS.values() if kind is not type(value)]


def changed(agent, name):
    """The agent with the first other value of this field that it accepts."""
    for value in others(all_fields(agent)[name]):
        try:
            other = with_fields(agent, {name: value})
            other.check(world_of(agent).spec)
            return other
        except jv.InputError:
            continue
    pytest.fail(f"No other value of {name} was accepted.")


def owner(agent, name):
    """The class that has this field, and the field's own name."""
    path, _, last = name.rpartition(".")
    kind = type(all_fields(agent)[path] if path else agent)
    return jv.DQN if kind is jv.BootstrappedDQN and hasattr(jv.DQN, last) else kind, last


def is_traced(agent, name):
    marked = with_fields(agent, {name: (mark := object())})
    return isinstance(all_fields(agent)[name], int | float) and any(x is mark for x in jax.tree.leaves(marked))


def is_read(agent, name):
    """Those of sequences are refused without a memory. A cell's own are flax's."""
    if name in ("sequence_length", "burn_in", "priority_mix"):
        return agent.memory is not None
    if name == "return_units":  # an ensemble never scales small returns up, and probabilities have no unit
        return not isinstance(agent, jv.BootstrappedDQN) and not isinstance(agent.value, jv.Categorical)
    return not name.startswith("memory.cell.")


def static_fields():
    """Each class's other fields, in the first agent that has them. The label is left to a test of its own."""
    found = {}
    for case, agent in AGENTS.items():
        for name in all_fields(agent):
            if name != "name" and not is_traced(agent, name) and is_read(agent, name):
                found.setdefault(owner(agent, name), (case, name))
    return list((found | {(jv.Head, "hold"): ("quantile", "head.hold")}).values())  # it needs a noisy head


def test_the_cases_hold_every_field_of_every_class():
    held = {owner(agent, name) for agent in AGENTS.values() for name in all_fields(agent) if ".cell." not in name}
    kinds = {*COMPONENTS.values(), *(kind for kind, *_ in RECIPES.values())}
    assert held == {owner(kind(), name) for kind in kinds for name in fields_of(kind())}


@pytest.mark.parametrize("case", LEARNERS)
def test_every_number_changes_what_is_learned(case):
    agent = AGENTS[case]
    names = [name for name in all_fields(agent) if is_traced(agent, name) and is_read(agent, name)]
    if not any(isinstance(part, jv.Linear) for part in all_fields(agent).values()):
        names.remove("total_steps")  # without a schedule it is only the length, which `train` sets
    agents = [agent, agent, *(changed(agent, name) for name in names)]
    stacked = jax.tree.map(lambda *numbers: np.stack(numbers), *map(as_traced, agents))
    quickly_compiled = jax.jit(jax.vmap(trained), compiler_options={"xla_backend_optimization_level": 0})
    usual, again, *results = np.asarray(quickly_compiled(stacked))
    assert np.isfinite(results).all() and np.array_equal(usual, again)
    assert [name for name, result in zip(names, results, strict=True) if np.array_equal(result, usual)] == []


@functools.cache
def usual_program(case):
    return program(AGENTS[case])


@pytest.mark.parametrize("case, name", static_fields())
def test_every_other_field_changes_the_program(case, name):
    other = changed(AGENTS[case], name)
    assert program(other) != usual_program(case)


def test_a_label_changes_no_program():
    assert program(AGENTS["scalar"].replace(name="other")) == usual_program("scalar")


@pytest.mark.parametrize(
    "name, fields, reason",
    [
        ("dqn", {"normalize_observations": True}, "not of a kind that is standardized"),
        ("dqn", {"optimizer": lambda _: optax.sgd(0.1), "learning_rate.start": 0.5}, "does not use the rate"),
        ("dqn", {"burn_in": 2}, "with memory"),
        ("rainbow", {"priority_mix": 0.5}, "needs a memory"),
        ("pqn", {"rollout_steps": 1, "trace_decay": 0.5}, "one step"),
        ("pqn", {"network.hidden": (), "network.layer_norm": True}, "no layers"),
        ("pqn", {"network.hidden": (), "network.dtype": "bfloat16"}, "no layers"),
        ("sarsa", {"epsilon.fraction": 0, "epsilon.start": 0.5}, "epsilon.fraction is 0"),
        ("sarsa", {"epsilon": jv.Linear(0.2, 0.2), "epsilon.fraction": 0.5}, "starts where it ends"),
        ("sarsa", {"learning_rate": jv.PerVisit(0.1, floor=0.1), "learning_rate.power": 1}, "starts at its floor"),
        ("dqn", {"learning_rate": jv.PerEpisode(1e-3)}, "would stay at the floor"),
        ("munchausen_dqn", {"backup.scale": 0, "backup.floor": -2}, "backup.scale is 0"),
        ("rainbow", {"replay.alpha": 0, "replay.beta.start": 0.1}, "all weights are equal"),
    ],
)
def test_an_override_that_another_setting_defeats_is_refused(name, fields, reason):
    with pytest.raises(jv.InputError, match=reason):
        jv.make_agent(name, loop_world(), **fields)


@pytest.mark.parametrize(
    "fields, grid, reason",
    [
        ({}, {"name": ["a", "b"]}, "only the label"),
        ({}, {"normalize_observations": [False, True]}, "standardized"),
        ({}, {"gamma": [1 - 1e-9, 1.0]}, "repeats a value"),
        ({}, {"optimizer": ["sgd", optax.sgd]}, "repeats a value"),
        ({}, {"value": [jv.Scalar(1), jv.Scalar(2)], "value.huber": [3, 4]}, "repeats a value"),
        ({"total_steps": 2000}, {"target_period": [500, 1000]}, "before the target network first moves"),
        ({"total_steps": 2000}, {"replay.capacity": [5000, 9000]}, "holds all the steps"),
        ({"total_steps": 2000, "epsilon.fraction": 0.1}, {"epsilon.start": [0.5, 1]}, "during warmup_steps"),
        ({"total_steps": 2000}, {"updates_per_step": [1e-3, 2e-3]}, "before its first update"),
        ({"value": jv.Categorical()}, {"return_units": [1, 2]}, "probabilities"),
        ({"normalize_returns": False}, {"return_units": [1, 2]}, "normalize_returns is off"),
        ({"gamma": 0}, {"n_step": [1, 3]}, "its first reward"),
    ],
)
def test_a_grid_that_compares_nothing_is_refused(fields, grid, reason):
    env = loop_world()
    with pytest.raises(jv.InputError, match=reason):
        jv.train(jv.make_agent("dqn", env, **fields), env, grid=grid)


def test_a_presets_repeats_do_not_stand_in_the_way_of_a_greedy_run():
    env = loop_world()
    agent = jv.make_agent("pqn", env, total_steps=64, num_envs=2).replace(epsilon=0)
    assert type(agent.exploration) is jv.EzGreedy and len(jv.train(agent, env)) == 1


def test_a_field_may_be_idle_in_part_of_a_grid_or_turned_off():
    env = loop_world()
    agent = jv.make_agent("rainbow", env, normalize_observations=False, total_steps=2000)
    grid = {"replay.alpha": [0, 0.5], "replay.beta.end": [0.5, 1], "target_period": [10, 10_000]}
    assert len(Sweep.of(agent, env, 1, grid)) == 8


def test_train_keeps_a_components_integers():
    class Odd(jv.Linear):
        code: int = 2**24 + 1
        order: np.ndarray = None

        def __call__(self, progress):
            return jax.numpy.array([0.25, 0.5])[self.order[self.code % 2]]

    runs = jv.train(jv.QLearning(epsilon=Odd(order=np.array([0, 1])), total_steps=10), loop_world())
    assert runs.metrics["epsilon"][0, -1] == 0.5


class Warming(jv.DQN):
    """Reads `burn_in` without a memory, and no other field for sequences."""

    def present_epsilon(self, state):
        return super().present_epsilon(state) / (1 + self.burn_in)


def test_a_subclass_is_refused_only_the_fields_that_it_does_not_read():
    env, small = loop_world(), {"network": jv.MLP(())}
    assert jv.make_agent(Warming, env, burn_in=1, **small).burn_in == 1
    with pytest.raises(jv.InputError, match="priority_mix would have no effect"):
        jv.make_agent(Warming, env, priority_mix=0.45, **small)
    with pytest.raises(jv.InputError, match="A grid over sequence_length compares nothing"):
        Sweep.of(jv.make_agent("bootstrapped_dqn", env), env, 1, {"sequence_length": [4, 8]})
