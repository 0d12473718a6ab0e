"""Each way in for an environment keeps endings, time limits and true successors apart."""

import contextlib

import gymnasium
import gymnax
import jax
import jax.numpy as jnp
import jumanji
import numpy as np
import pytest
from flax import struct
from gymnax.environments import environment, spaces
from gymnax.wrappers import FlattenObservationWrapper
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxrl_value as jv
from jaxrl_value.envs import gymnax_envs
from jaxrl_value.loop import core
from tests.support import KEY, Counter, small


@struct.dataclass
class Params(environment.EnvParams):
    max_steps_in_episode: int = 3
    goal: int = 99


class GymnaxCounter(environment.Environment):
    default_params = Params()

    def reset_env(self, key, params):
        return jnp.zeros(1), environment.EnvState(time=0)

    def step_env(self, key, state, action, params):
        state = state.replace(time=state.time + 1)
        return jnp.full(1, state.time, jnp.float32), state, 1, self.done(state, params), {}

    def done(self, state, params):
        return state.time >= params.goal

    def action_space(self, params=None):
        return spaces.Discrete(2)


class Folded(GymnaxCounter):
    """Written for the older gymnax: its done includes the time limit."""

    def done(self, state, params):
        return (state.time >= params.goal) | (state.time >= params.max_steps_in_episode)


class FiveValues(Folded):
    def step(self, key, state, action, params=None):
        obs, state, reward, terminated, truncated, info = super().step(key, state, action, params)
        return obs, state, reward, terminated | truncated, info


class HardCoded(FiveValues):
    def done(self, state, params):
        return state.time >= 3


def count_from_zero(key):
    return {"count": jnp.zeros(1)}, 0


def count_on(key, state, action):
    return {"count": jnp.full(1, state + 1.0)}, state + 1, 1, False


def chain():
    return jv.MDP.from_arrays(np.eye(5)[[1, 2, 3, 4, 4]][:, None].repeat(2, 1), np.ones((5, 2)))


COUNTERS = {
    "gymnax": lambda: jv.make_env(GymnaxCounter()),
    "wrapped": lambda: jv.make_env(FlattenObservationWrapper(GymnaxCounter())),
    "folded": lambda: jv.make_env(Folded(), done="time_limit"),
    "five values": lambda: jv.make_env(FiveValues(), done="time_limit"),
    "hard-coded limit": lambda: jv.make_env(HardCoded(), done="time_limit"),
    "functions": lambda: jv.make_env((count_from_zero, count_on), num_actions=2, max_steps=3),
    "binned": lambda: jv.make_env(GymnaxCounter(), bins=5, bounds=(-0.5, 4.5)),
    "model": lambda: jv.make_env(chain(), max_steps=3),
}


@jax.jit
def sample(ring):
    return jv.DQN().replay.sample(ring, KEY, 200, 0.5)


def stored(env):
    agent = jv.DQN(network=jv.MLP(()), num_envs=2, gamma=0.5, batch_size=1)
    with env.open(2, 0) if env.on_host else contextlib.nullcontext() as link:
        state = core.begin(agent, env.spec, KEY, link.timestep) if link else jv.init(agent, env, KEY)
        ring = jax.block_until_ready(jv.train_step(agent, env, state, 10))[0].agent.ring
    batch = sample(ring)
    columns = (np.ravel(x).tolist() for x in jax.tree.leaves((batch.obs, batch.next_obs, batch.discount)))
    return set(zip(*columns, strict=True))


@pytest.mark.parametrize("name", COUNTERS)
def test_the_successor_at_a_reset(name):
    assert stored(COUNTERS[name]()) == {(0, 1, 0.5), (1, 2, 0.5), (2, 3, 0.5)}


@pytest.mark.parametrize("options", [{"done": "terminal"}, {"done": "time_limit", "goal": 3}])
def test_a_termination_on_the_last_step_stays_one(options):
    assert stored(jv.make_env(FiveValues(), **options)) == {(0, 1, 0.5), (1, 2, 0.5), (2, 3, 0)}


@pytest.mark.parametrize("kind", [Folded, FiveValues, HardCoded])
def test_the_meaning_of_done_is_never_guessed(kind):
    with pytest.raises(jv.InputError, match="done='time_limit'"):
        jv.make_env(kind())


@pytest.mark.parametrize("options", [{}, {"processes": True}])
def test_the_successor_at_a_reset_on_the_host(options):
    assert stored(jv.make_env(Counter, max_steps=3, **options)) == {(0, 1, 0.5), (1, 2, 0.5), (2, 3, 0.5)}


def test_the_callback_that_other_platforms_use(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert stored(jv.make_env(Counter, max_steps=2)) == {(0, 1, 0.5), (1, 2, 0.5)}


@pytest.mark.parametrize("name", ["gymnax", "five values", "functions"])
def test_each_adapter_learns_through_its_time_limit(name):
    env = COUNTERS[name]()
    agent = small("dqn", env, gamma=0.5, **{"network.layer_norm": True})
    first = jax.tree.map(lambda x: jnp.zeros((1, *x.shape)), env.spec.obs)
    assert (jv.train(agent, env).q_values(first) > 1.8).all()  # 1.75 if the limit were an ending; 2 at most


@pytest.mark.parametrize("name", sorted(set(gymnax_envs.discrete_names()) - {"MNISTBandit-bsuite"}))
def test_every_gymnax_env_with_discrete_actions_steps(name):
    env = jv.make_env(name)
    for agent in jv.make_agent("dqn", env), jv.make_agent("pqn", env):
        state = jax.eval_shape(lambda agent=agent: jv.init(agent, env, KEY))
        assert jax.eval_shape(jv.train_step, agent, env, state)[0].timestep.obs.shape[1:] == env.spec.obs.shape


@pytest.mark.parametrize("game", ["Asterix", "Breakout", "Freeway", "Seaquest", "SpaceInvaders"])
def test_minatar_screens_lose_nothing_as_booleans(game):
    env, params = gymnax.make(f"{game}-MinAtar")

    def play(state, key):
        obs, state, *_ = env.step(key, state, env.action_space(params).sample(key), params)
        return state, obs

    _, screens = jax.lax.scan(play, env.reset(KEY, params)[1], jax.random.split(KEY, 1500))
    assert set(np.unique(screens)) == {0, 1} and jv.make_env(f"{game}-MinAtar").spec.obs.dtype == bool


def test_a_table_env_draws_as_gymnasium_does():
    env, theirs = jv.make_env("Taxi-v4", is_rainy=True), gymnasium.make("Taxi-v4", is_rainy=True).unwrapped
    timestep = env.reset(KEY, 60_000)
    counts = np.bincount(timestep.obs, minlength=500)
    assert_array_equal(counts > 0, theirs.initial_state_distrib > 0)
    assert stats.chisquare(counts[counts > 0]).pvalue > 1e-3
    outcome = env.step(KEY, timestep._replace(obs=jnp.full(60_000, 241)), jnp.ones(60_000, int))
    wanted = np.zeros(500)
    for chance, successor, _, _ in theirs.P[241][1]:
        wanted[successor] += chance
    assert_allclose(np.bincount(outcome.timestep.obs, minlength=500) / 60_000, wanted, atol=0.006)


def test_a_declared_space_that_is_wrong_does_no_harm():
    class Misdeclared(GymnaxCounter):
        def observation_space(self, params):
            return spaces.Discrete(4)

    assert jv.make_env(Misdeclared()).spec.num_states is None
    assert jv.make_env("FrozenLake-misc").spec.num_states == 16


def bandit_reset(key, params):
    good = jax.random.bernoulli(key)
    return (jnp.float32(good)[None], {"flag": ~good}), good


def bandit_step(key, good, action, params):
    return bandit_reset(key, params)[0], good, params["prize"] * jnp.where(action == 2, 9, action == good), True


def test_own_functions_with_tuples_masks_and_parameters_that_vary_by_run(compilations):
    options = {"num_actions": 3, "params": {"prize": 1.0}, "mask": lambda obs, state: jnp.arange(3) < 2}
    env = jv.make_env((bandit_reset, bandit_step), **options)
    with compilations() as compiled:
        runs = jv.train(small("pqn", env), env, 2, {"env.params": [{"prize": 1.0}, {"prize": 5.0}]})
    assert compiled.count("jit(advance)") == 1
    assert_array_equal(runs.evaluate(8), np.repeat([1, 5], 16).reshape(4, 8))
    assert_allclose(runs.q_values((np.ones((1, 1)), {"flag": np.zeros(1, bool)}))[:, 0, 1], [1, 1, 5, 5], rtol=0.05)


def test_jumanji_with_its_masks():
    """An illegal item would end the episode. With three items all fit, so a full knapsack takes three steps."""
    from jumanji.environments.packing.knapsack.generator import RandomGenerator

    env = jv.make_env(jumanji.make("Knapsack-v1", generator=RandomGenerator(3, 3.0)))
    runs = jv.train(small("dqn", env, gamma=0.0), env)
    assert (runs.metrics["episode_length"] == 3).all()
    timestep = env.reset(KEY, 200)
    assert np.abs(runs.q_values(timestep.obs)[0] - timestep.obs.values).mean() < 0.05  # an item pays its value


def test_evaluation_gives_short_episodes_no_extra_weight():
    """Episodes last 1 or 9 steps, at even odds."""
    successor = np.minimum(np.arange(9) + 1, 8)[:, None, None]
    ends = (np.arange(9) == 8)[:, None, None]
    env = jv.make_env(jv.MDP.from_outcomes(successor, 1.0, 1.0, ends, start=[0.5, *[0] * 7, 0.5]))
    returns = jv.train(jv.QLearning(total_steps=10), env).evaluate(20_000)
    assert set(returns.ravel()) == {1, 9} and returns.mean() == pytest.approx(5, abs=0.1)


@pytest.mark.parametrize(
    "source, options, message",
    [
        ("Cartpole-v1", {}, "Did you mean 'CartPole-v1'"),
        ("Taxi-v3", {}, "Did you mean 'Taxi-v4'"),
        ("ALE/Pongg-v5", {}, "Did you mean 'ALE/Pong-v5'"),
        ("Pendulum-v1", {}, "continuous"),
        ("gymnasium:Pendulum-v1", {}, "continuous"),
        ("CartPole-v1", {"gravty": 1}, "Did you mean 'gravity'"),
        ("CartPole-v1", {"gravity": "moon"}, "gravity must be like"),
        ("CartPole-v1", {"max_steps": 0}, "max_steps"),
        ("CartPole-v1", {"bins": 1000}, "product under"),
        ("Breakout-MinAtar", {"bins": 3}, "one vector"),
        ("gymnasium:CartPole-v1", {"gravty": 1}, "could not be made"),
        (Counter(), {}, "pass a function that makes one"),
        ((count_from_zero, count_on), {}, "num_actions"),
        ((count_from_zero, lambda state, action: 0), {"num_actions": 2}, r"step\(key, state, action\)"),
        ((count_from_zero, lambda key, state, action: (0, 0, 0, 0, {})), {"num_actions": 2}, "step must return"),
    ],
)
def test_bad_environments(source, options, message):
    with pytest.raises(jv.InputError, match=message):
        jv.make_env(source, **options)


def test_a_grid_sets_one_entry_of_a_functions_params():
    pair = (lambda key, p: (0, 0), lambda key, state, action, p: (0, 0, p["pay"] + p["tip"], True))
    env = jv.make_env(pair, num_actions=1, num_states=1, params={"pay": 1.0, "tip": 10.0})
    runs = jv.train(jv.QLearning(total_steps=1), env, grid={"env.params.pay": [2.0, 3.0]})
    assert runs.evaluate(1).tolist() == [[12], [13]]
    with pytest.raises(jv.InputError, match="Did you mean 'pay'"):
        jv.train(jv.QLearning(), env, grid={"env.params.pai": [2.0]})


def test_a_workbook_is_refused_with_the_way_out():
    with pytest.raises(jv.InputError, match="as CSV"):
        jv.make_env("model.XLSX")
