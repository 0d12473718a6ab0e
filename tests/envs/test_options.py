"""Every option of an environment takes effect, or is refused."""

import dataclasses
import inspect

import gymnasium
import gymnax
import jax
import jax.numpy as jnp
import jumanji
import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv
from flax import struct
from gymnax.registration import _registry
from jax.interpreters.partial_eval import dce_jaxpr
from numpy.testing import assert_allclose, assert_array_equal

import jaxrl_value as jv
from jaxrl_value.envs import gymnax_envs
from tests.envs.test_adapters import COUNTERS, FiveValues, GymnaxCounter, count_from_zero, count_on
from tests.support import KEY, Counter, small, transitions

GYMNAX = sorted(set(gymnax_envs.discrete_names()) - {"MNISTBandit-bsuite"})
# For the options whose default does not show what else they may be.
OTHERS = {
    "action_mapping_key": jax.random.key(1),
    "goal_fixed": [1, 1],
    "pos_fixed": [2, 2],
    "desc": ("SF", "HG"),
    "map_name": "8x8",
    "game": "pong",
}


def another(name, default):
    if name in OTHERS or isinstance(default, bool):
        return OTHERS.get(name, not default)
    if isinstance(default, tuple):
        return tuple(x + 1 for x in default)
    return default + 2 if jnp.issubdtype(jnp.asarray(default).dtype, jnp.integer) else default / 2 + 0.003


def program(env):
    """An episode's code, its constants, and the parameters that are left when XLA's dead code is taken out."""

    def episode(env):
        def step(timestep, _):
            outcome = env.step(KEY, timestep, jnp.zeros(1, jnp.int32))
            return outcome.timestep, (timestep.obs, outcome[1:4])

        return jax.lax.scan(step, env.reset(KEY, 1), length=2)[1]

    traced = jax.make_jaxpr(episode)(env)
    code, used = dce_jaxpr(traced.jaxpr, True)
    numbers = [x for x, is_used in zip(jax.tree.leaves(env), used, strict=True) if is_used] + traced.consts
    numbers = [jax.random.key_data(x) if str(getattr(x, "dtype", "")).startswith("key") else x for x in numbers]
    return str(code), [np.asarray(x).tolist() for x in numbers], env.spec.max_steps


@pytest.mark.parametrize("name", GYMNAX)
def test_every_option_of_a_gymnax_env(name):
    params = gymnax.make(name)[1]
    options = {key: p.default for key, p in inspect.signature(_registry[name]).parameters.items()}
    options |= {field.name: getattr(params, field.name) for field in dataclasses.fields(params)}
    if name == "Seaquest-MinAtar":
        del options["use_minimal_action_set"]  # its minimal set is the full one, so either request is met
    usual, refused = program(jv.make_env(name)), set()
    assert name != "Catch-bsuite" or program(jv.make_env(name, rows=10)) == usual  # the comparison can come out equal
    for option, default in options.items():
        try:
            assert program(jv.make_env(name, **{option: another(option, default)})) != usual, option
        except jv.InputError:
            refused.add(option)
    assert refused == UNREAD.get(name, set())


# Those that gymnax's own documentation calls unused, or used only for a regret that no agent sees.
UNREAD = {
    "Acrobot-v1": {"link_length_2"},
    "Asterix-MinAtar": {"shot_cool_down"},
    "Seaquest-MinAtar": {"ramp_interval", "enemy_move_interval"},
    "SimpleBandit-bsuite": {"optimal_return"},
}


def test_every_option_of_atari():
    def play(**options):
        env = jv.make_env("ALE/Breakout-v5", **options)
        with env.open(1, 0) as link:
            steps = [link.episodes.step(np.array([1 + t % 3])) for t in range(60)]
        return [np.asarray(x).tobytes() for x in jax.tree.leaves(steps)], env.spec

    options = {key: p.default for key, p in inspect.signature(AtariVectorEnv).parameters.items()}
    usual, refused = play(), set()
    for option in options.keys() - {"num_threads", "thread_affinity_offset"}:  # these change only the speed
        value = 1 if option in ("num_envs", "autoreset_mode") else another(option, options[option])
        try:
            assert play(**{option: {"noop_max": 1, "repeat_action_probability": 0.9}.get(option, value)}) != usual, (
                option
            )
        except jv.InputError:
            refused.add(option)
    assert refused == {"num_envs", "autoreset_mode", "batch_size", "reward_clipping"} | {
        option for option in options if option.startswith("continuous")
    }


@pytest.mark.parametrize("changes", [{"masscart": 4.0, "length": 0.2}, {"masspole": 0.7}])
@pytest.mark.parametrize("way", ["options", "params", "grid"])
def test_cartpole_has_gymnasiums_physics(changes, way):
    task, params = gymnax.make("CartPole-v1")
    env = jv.make_env((task, params.replace(**changes))) if way == "params" else jv.make_env("CartPole-v1", **changes)
    if way == "grid":
        binned, grid = jv.make_env("CartPole-v1", bins=2), {f"env.{name}": [x] for name, x in changes.items()}
        env = jv.train(jv.QLearning(total_steps=1), binned, grid=grid).env().inner
    steps, theirs = transitions(env, 4), gymnasium.make("CartPole-v1").unwrapped
    vars(theirs).update(changes, state=np.float64(steps.obs[0, 0]))
    theirs.total_mass, theirs.polemass_length = theirs.masscart + theirs.masspole, theirs.masspole * theirs.length
    assert_allclose(steps.next_obs[:, 0], [theirs.step(action)[0] for action in steps.action[:, 0]], atol=1e-5)


@pytest.mark.parametrize(
    "name, option, steps",
    [("UmbrellaChain-bsuite", "chain_length", 120), ("MemoryChain-bsuite", "memory_length", 1201)],
)
def test_a_longer_chain_reaches_its_end(name, option, steps):
    env = jv.make_env(name, **{option: steps // 10 * 10})
    assert np.flatnonzero(transitions(env, steps).terminated).tolist() == [steps - 1]


@pytest.mark.parametrize(
    "source, options",
    [
        ("CartPole-v1", {"masscart": 2.0, "total_mass": 3.0}),
        ("CartPole-v1", {"max_steps": 5, "max_steps_in_episode": 9}),
        ("gymnasium:CartPole-v1", {"max_steps": 5, "max_episode_steps": 9}),
        ("ALE/Pong-v5", {"max_steps": 5, "max_num_frames_per_episode": 9}),
        (jumanji.make("Snake-v1", time_limit=20), {"max_steps": 30}),
    ],
)
def test_an_option_that_another_overrides_is_refused(source, options):
    with pytest.raises(jv.InputError, match="would have no effect"):
        jv.make_env(source, **options)


def test_a_grid_over_a_parameter_that_nothing_reads_is_refused():
    pair = lambda key, p: (0, 0.0), lambda key, state, action, p: (0, state + p["kept"], p["paid"], True)
    env = jv.make_env(pair, num_actions=1, num_states=1, params={"paid": 1.0, "kept": 1.0})
    with pytest.raises(jv.InputError, match=r"params\.kept would have no effect"):
        jv.train(jv.QLearning(), env, grid={"env.params.kept": [1.0, 2.0]})


@pytest.mark.parametrize("max_steps", [2, 9])
@pytest.mark.parametrize(
    "factory",
    [lambda: gymnasium.make("MountainCar-v0", max_episode_steps=4), lambda: gymnasium.wrappers.TimeLimit(Counter(), 4)],
)
def test_max_steps_takes_the_place_of_a_factorys_limit(factory, max_steps):
    steps = transitions(jv.make_env(factory, max_steps=max_steps), max_steps + 1)
    assert np.flatnonzero(steps.truncated).tolist() == [max_steps - 1]


@pytest.mark.parametrize("name", [*COUNTERS, "host"])
def test_any_env_can_end_at_its_limit(name):
    env = jv.make_env(Counter, max_steps=3) if name == "host" else COUNTERS[name]()
    assert transitions(jv.make_env(env, terminal_limit=True), 4).terminated.ravel().tolist() == [0, 0, 1, 0]


def test_values_count_only_the_steps_before_a_terminal_limit():
    pair = lambda key: (0, 0), lambda key, time, action: (time + 1, time + 1, 1.0, False)
    env = jv.make_env(pair, num_actions=1, num_states=4, max_steps=3, terminal_limit=True)
    runs = jv.train(jv.QLearning(gamma=1.0, initial_value=9.0, learning_rate=1.0, total_steps=30), env)
    assert runs.q_values([0, 1, 2]).ravel().tolist() == [3, 2, 1]


@pytest.mark.parametrize(
    "source, options, terminal",
    [
        ("BernoulliBandit-misc", {}, True),
        ("GaussianBandit-misc", {}, True),
        ("MetaMaze-misc", {}, True),
        ("DiscountingChain-bsuite", {}, True),
        ("DiscountingChain-bsuite", {"terminal_limit": False}, False),
        ("DiscountingChain-bsuite", {"done": "time_limit"}, False),
        ("MountainCar-v0", {}, False),
        ("MountainCar-v0", {"done": "terminal"}, True),
        (GymnaxCounter(), {"done": "terminal"}, True),
    ],
)
def test_whose_limit_is_terminal(source, options, terminal):
    assert transitions(jv.make_env(source, max_steps=2, **options), 2).terminated[1, 0] == terminal


@struct.dataclass
class OtherParams:
    max_timesteps: int = 4


class OtherLimit(FiveValues):
    default_params = OtherParams()

    def step(self, key, state, action, params=None):
        return self.step_env(key, state, action, params)

    def done(self, state, params):
        return state.time >= params.max_timesteps


@pytest.mark.parametrize("options, limit", [({}, 4), ({"max_steps": 6}, 6), ({"max_timesteps": 2}, 2)])
def test_a_limit_under_another_name(options, limit):
    steps = transitions(jv.make_env(OtherLimit(), done="time_limit", **options), limit)
    assert np.flatnonzero(steps.truncated).tolist() == [limit - 1] and not steps.terminated.any()


@pytest.mark.parametrize("option", ["episodic_life", "life_loss_info"])
def test_a_lost_life_cuts_the_target_and_nothing_else(option):
    """Serving and never moving loses Breakout's five lives in about 120 steps."""
    plain, env = (jv.make_env("ALE/Breakout-v5", **options) for options in ({}, {option: True}))
    whole, steps = transitions(plain, 200, action=1), transitions(env, 200, action=1)
    end = np.flatnonzero(whole.terminated)[0]
    assert steps.terminated[: end + 1].sum() == 5 and np.flatnonzero(steps.done)[0] == end
    assert_array_equal(steps.obs, whole.obs)
    replay = jv.UniformReplay(200)
    numbered = steps._replace(action=np.arange(200)[:, None])
    ring, _ = jax.lax.scan(lambda ring, step: (replay.add(ring, step), None), replay.init(env.spec, 1, 2), numbered)
    batch = replay.sample(ring, KEY, 1000)
    assert_array_equal(batch.obs, steps.obs[batch.action, 0])
    assert_array_equal(batch.discount == 0, (steps.terminated[:-1] | steps.terminated[1:])[batch.action, 0])


def test_lost_lives_leave_the_logged_episodes_whole():
    env = jv.make_env("ALE/Breakout-v5", episodic_life=True, max_steps=400)
    network = jv.ConvNet((4,), convolutions=[(2, 12, 12)])
    runs = jv.train(small("pqn", env, network=network, num_envs=1, epsilon=1.0, total_steps=600), env, eval_episodes=1)
    assert np.nanmin(runs.metrics["episode_length"]) > 110


def test_a_no_frameskip_id_gets_the_standard_preprocessing():
    env = jv.make_env("BreakoutNoFrameskip-v4")
    same = jv.make_env("ALE/Breakout-v5", repeat_action_probability=0)
    assert_array_equal(transitions(env, 20).obs, transitions(same, 20).obs)
    assert jv.make_agent("dqn", env) == jv.make_agent("dqn", same)


@pytest.mark.parametrize(
    "source, options, message",
    [
        (Counter, {"processes": "no"}, "true or false"),
        ("gymnasium:FrozenLake-v1", {"is_slippery": "no"}, "true or false"),
        ("Breakout-MinAtar", {"use_minimal_action_set": "no"}, "true or false"),
        ("TwoCell", {"terminal_limit": "no"}, "true or false"),
        ("ALE/Pong-v5", {"episodic_life": "no"}, "true or false"),
        ("ALE/Pong-v5", {"frame_stack": 2}, "stack_num"),
        ("ALE/Pong-v5", {"repeat_action_probability": 25}, "at most 1"),
        ("DeepSea-bsuite", {"deterministic": 0.5}, "like its default"),
        ("CartPole-v1", {"gravity": np.nan}, "like its default"),
        ("CartPole-v1", {"max_steps_in_episode": 0}, "at least 1"),
        ("CartPole-v1", {"channel_axis": 0}, "three axes"),
        ((count_from_zero, count_on), {"num_actions": (2, 0)}, "num_actions"),
    ],
)
def test_a_value_that_means_nothing_is_refused(source, options, message):
    with pytest.raises(jv.InputError, match=message):
        jv.make_env(source, **options)


def test_a_grid_may_leave_an_option_idle_in_some_of_its_settings():
    env, agent = jv.make_env("FrozenLake-v1", success_rate=0.9), jv.QLearning(total_steps=1)
    assert jv.train(agent, env, grid={"env.is_slippery": [False, True]}).scores["optimal_return"][0] == 1
    with pytest.raises(jv.InputError, match="success_rate would have no effect"):
        jv.train(agent, env, grid={"env.is_slippery": [False]})


@pytest.mark.parametrize(
    "name, text, option, values, best",
    [
        ("row.txt", "S.G", "step_reward", [-2, -5], [-3, -6]),
        (
            "table.csv",
            "state,action,next_state,probability,reward,terminal\n4,a,9,1,1,0\n9,a,9,1,2,1",
            "start",
            [9, 4],
            [2, 3],
        ),
    ],
)
def test_a_sweep_over_a_files_option_plays_without_the_file(name, text, option, values, best, tmp_path):
    (file := tmp_path / name).write_text(text)
    jv.train(jv.QLearning(total_steps=900), jv.make_env(file), grid={f"env.{option}": values}, out=tmp_path / "runs")
    file.unlink()
    assert jv.load(tmp_path / "runs").evaluate(1).ravel().tolist() == best


def test_no_error_is_claimed_against_values_that_depend_on_the_time():
    exact = jv.train(
        jv.QLearning(total_steps=900), jv.make_env("TwoCell", max_steps=3, terminal_limit=True)
    ).against_exact()
    assert np.isnan(exact["q_error"]) and exact["optimal_return"] == 2
