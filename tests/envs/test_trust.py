"""Adapters own what they are handed, and check what they assume."""

import collections
import random
import types

import gymnasium
import gymnax
import jax
import jax.numpy as jnp
import jumanji
import numpy as np
import pandas
import pytest
from gymnasium import spaces
from gymnax.wrappers.purerl import GymnaxWrapper, LogWrapper
from jumanji.wrappers import AutoResetWrapper, Wrapper
from numpy.testing import assert_allclose, assert_array_equal

import jaxrl_value as jv
from tests.envs.test_adapters import Folded, GymnaxCounter
from tests.support import KEY, Counter, python, step, transitions


class Recycler(gymnasium.Env):
    """Writes every observation, mask and info of all its instances into the same objects."""

    observation_space = spaces.Dict(time=spaces.Box(0, 99, (1,)), parity=spaces.Discrete(2))
    action_space = spaces.Discrete(2)
    obs, info = {"time": np.zeros(1, np.float32)}, {"action_mask": np.ones(2, np.int8)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 10 * int(self.np_random.integers(9))
        return self.show()

    def step(self, action):
        self.time += 1
        obs, info = self.show()
        return obs, 0.0, False, False, info

    def show(self):
        self.obs["time"][0], self.obs["parity"] = self.time, self.time % 2
        self.info["action_mask"][:] = self.time % 2 == np.arange(2)
        return self.obs, self.info


def on_host(env, steps):
    """The timesteps of one host environment under its first action, for which nothing is compiled."""
    with env.open(1, 0) as link:
        return [link.timestep, *(link.episodes.step(np.zeros(1, int)).timestep for _ in range(steps))]


def test_reused_observations_and_masks_are_copied():
    steps = transitions(jv.make_env(Recycler, max_steps=3), 7, num_envs=3)
    time = steps.obs["time"][..., 0]
    assert len(set(time[0])) > 1
    assert_array_equal(steps.next_obs["time"][..., 0], time + 1)
    assert_array_equal(steps.action, time % 2)
    for seen in steps.next_mask, steps.next_obs["parity"]:
        assert_array_equal(seen.argmax(-1), (time + 1) % 2)


class InPlace(Counter):
    def reset(self, *, seed=None, options=None):
        self.count = getattr(self, "count", np.zeros(1, np.float32))
        self.count[:] = 0
        return self.count, {}


@pytest.mark.parametrize(
    "source, options",
    [(InPlace, {"frame_stack": 2}), (lambda: gymnasium.wrappers.FrameStackObservation(InPlace(), 2), {})],
)
def test_a_stack_holds_different_frames(source, options):
    steps = transitions(jv.make_env(source, max_steps=2, **options), 3)
    assert steps.next_obs.reshape(3, 2).tolist() == [[0, 1], [1, 2], [0, 1]]


class Front(gymnasium.Env):
    """A new environment around a simulator that it is given."""

    observation_space, action_space = Counter.observation_space, Counter.action_space

    def __init__(self, simulator):
        self.reset, self.step = simulator.reset, simulator.step


@pytest.mark.parametrize(
    "wrap, message",
    [
        (lambda env: env, "same instance"),
        (gymnasium.wrappers.RecordEpisodeStatistics, "same instance"),
        (Front, "share their state"),
    ],
)
def test_a_shared_instance_is_refused(wrap, message):
    one = Counter()
    with pytest.raises(jv.InputError, match=message):
        jv.make_env(lambda: wrap(one))


def test_a_pool_of_instances_is_refused_when_it_runs_out():
    pool = iter([Counter(), Counter(), Counter()] * 9)
    env = jv.make_env(lambda: next(pool))
    with pytest.raises(jv.InputError, match="same instance"):
        transitions(env, 1, num_envs=4)


@pytest.mark.parametrize("draw", [np.random.rand, lambda: np.random.default_rng().integers(2)], ids=["global", "own"])
def test_unseeded_chance_is_no_shared_state(draw):
    class Noisy(Counter):
        def step(self, action):
            return self.count, float(draw()), True, False, {}

    before = np.random.get_state()[1].copy(), np.random.get_state()[2]
    assert all(jv.make_env(Noisy).on_host for _ in range(30))
    np.testing.assert_equal(np.random.get_state()[1:3], before)


def sharing(shared, pay, start=lambda shared: 0):
    """Episodes of 40 steps, whose rewards `pay(shared, time)` and `start(shared)` add up to."""

    class Sharing(Counter):
        data = shared

        def reset(self, *, seed=None, options=None):
            self.bonus = start(self.data) or 0
            return super().reset(seed=seed)

        def step(self, action):
            time = int(super().step(action)[0][0])
            return self.count, float(pay(self.data, time) or 0) + self.bonus, time == 40, False, {}

    return Sharing


def coin(taken, time):
    return time == 20 and "coin" not in taken and not taken.add("coin")


def tally(counts, cell=0):
    counts[cell] += 1
    return counts[cell]


@pytest.mark.parametrize(
    "make",
    [
        lambda: sharing(set(), coin, set.clear),
        lambda: sharing(set(), coin),
        lambda: sharing(None, lambda _, time, taken=set(): coin(taken, time)),
        lambda: (lambda taken: sharing(None, lambda _, time: coin(taken, time)))(set()),
        lambda: sharing({"visits": np.zeros(1)}, lambda data, time: time > 9 and 1 / tally(data["visits"])),
        lambda: sharing(types.SimpleNamespace(n=0), lambda data, time: time > 9 and tally(vars(data), "n")),
    ],
    ids=["cleared", "never cleared", "default", "closure", "array", "object"],
)
def test_shared_data_that_matters_late_is_refused_every_time(make):
    source = make()
    for _ in range(2):
        with pytest.raises(jv.InputError, match="share their state: both change"):
            jv.make_env(source)


@pytest.mark.parametrize(
    "source",
    [
        sharing(np.arange(41), lambda table, time: table[time]),
        sharing([], list.append),
        sharing([], lambda log, time: log.append(time) or random.random() < 0.02),
        sharing({}, lambda cache, time: cache.setdefault(time, time**2)),
        sharing([0], lambda count, time: count[0], tally),
        *(sharing([0], lambda *_: 0, lambda count, n=n: tally(count) % n) for n in (2, 3, 4)),
        sharing(collections.Counter(), lambda count, time: time == 40 and 0 * tally(count), lambda count: count[0]),
    ],
)
def test_shared_tables_logs_caches_and_counters_are_no_shared_state(source):
    assert jv.make_env(source).on_host


@pytest.mark.parametrize("is_frame", [False, True])
def test_shared_data_that_only_the_last_reward_reads_is_refused(is_frame):
    data = pandas.DataFrame({"held": np.zeros(9), "name": "x"}) if is_frame else np.zeros(9)

    class Picks(Counter):
        def __init__(self, data):
            super().__init__()
            self.data = data

        def reset(self, *, seed=None, options=None):
            self.time, self.data["held" if is_frame else ...] = 0, 0.0
            return super().reset(seed=seed)

        def step(self, action):
            cells, place = (self.data.at, (self.time, "held")) if is_frame else (self.data, self.time)
            cells[place], self.time = 1.0 + action, self.time + 1
            total = (self.data["held"] if is_frame else self.data).sum()
            return self.count, total * (self.time == 9), self.time == 9, False, {}

    with pytest.raises(jv.InputError, match="both change data"):
        jv.make_env(lambda: Picks(data))
    assert jv.make_env(lambda: Picks(data.copy())).on_host


def test_a_shared_number_that_only_ends_the_episode_is_refused():
    class Script(Counter):
        time = 0

        def reset(self, *, seed=None, options=None):
            Script.time = 0
            return super().reset(seed=seed)

        def step(self, action):
            Script.time += 1
            return self.count, 1.0, Script.time >= 30, False, {}

    with pytest.raises(jv.InputError, match="share their state"):
        jv.make_env(Script)


def test_max_steps_above_an_envs_own_is_refused():
    class Maze(Counter):
        max_steps = 5

        def step(self, action):
            obs, reward, *_ = super().step(action)
            return obs, reward, False, bool(obs[0] >= self.max_steps), {}

    gymnasium.register("OwnLimit-v0", Maze)
    for source in Maze, "OwnLimit-v0":
        with pytest.raises(jv.InputError, match="above the environment's own, 5"):
            jv.make_env(source, max_steps=20)
        assert jv.make_env(source, max_steps=5).spec.max_steps == 5


def seeded(generator, reseeds=False, draws=True):
    class Seeded(Counter):
        def __init__(self):
            self.rng, self.map = generator(0), None

        def reset(self, *, seed=None, options=None):
            self.rng = generator(seed) if reseeds and seed is not None else self.rng
            self.map = self.map or self.rng.random()
            return super().reset(seed=seed)

        def step(self, action):
            return self.count, self.map + (draws and self.rng.random() < 0.5), True, False, {}

    return Seeded


@pytest.mark.parametrize("generator", [np.random.default_rng, np.random.RandomState, random.Random])
def test_an_env_that_seeds_itself_is_refused_if_its_episodes_vary_by_that(generator):
    with pytest.raises(jv.InputError, match="ignores reset's seed"):
        jv.make_env(seeded(generator))
    for harmless in seeded(generator, reseeds=True), seeded(generator, draws=False), seeded(lambda _: generator()):
        assert jv.make_env(harmless).on_host


def test_float64_is_refused_only_where_float32_merges_large_values():
    def clock(start, tick):
        return scripted(spaces.Box(0, np.inf, (2,), np.float64), [[t, start + tick * t] for t in range(9)])

    with pytest.raises(jv.InputError, match="cannot tell apart in float32"):
        jv.make_env(clock(1.7e9, 1))
    for start, tick in (1.7e9, 999), (1.7e9, 0), (1.7e9, 1e-6), (1, 1e-12):
        assert jv.make_env(clock(start, tick)).on_host


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_so_are_integers(dtype):
    def clock(tick):
        return scripted(spaces.Box(0, 2**31 - 1, (1,), dtype), [[2**30 + tick * t] for t in range(9)])

    with pytest.raises(jv.InputError, match="cannot tell apart in float32"):
        jv.make_env(clock(1))
    assert jv.make_env(clock(999)).on_host


def test_gyms_flag_for_a_time_limit_makes_an_ending_a_truncation():
    class Old(Counter):
        def step(self, action):
            obs, reward, *_ = super().step(action)
            return obs, reward, True, False, {"TimeLimit.truncated": True}

    steps = transitions(jv.make_env(Old), 2)
    assert steps.truncated.all() and not steps.terminated.any()


def test_a_range_for_each_of_two_axes_is_not_taken_for_lows_and_highs():
    with pytest.raises(jv.InputError, match="lows, highs"):
        jv.make_env("MountainCar-v0", bins=3, bounds=[(0, 1), (10, 20)])


def scripted(observation_space, observations, infos=None, terminates=False):
    """An environment that shows these observations in turn, and ends at the last."""

    class Scripted(gymnasium.Env):
        action_space = spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            self.time = 0
            return observations[0], infos[0] if infos else {}

        def step(self, action):
            self.time += 1
            last, info = self.time == len(observations) - 1, infos[self.time] if infos else {}
            return observations[self.time], 0.0, last and terminates, last and not terminates, info

    Scripted.observation_space = observation_space
    return Scripted


PAIR, LEGAL = spaces.Tuple((spaces.Discrete(2), spaces.Discrete(3, start=1))), {"action_mask": (0, 1)}


@pytest.mark.parametrize(
    "space, observations, infos, message",
    [
        (spaces.Discrete(3), [0] * 9 + [3], None, "observation is 3, but must be from 0 to 2"),
        (spaces.Discrete(3), [0, -1, 0], None, "observation is -1"),
        (spaces.Discrete(3), [0, 1.5, 0], None, "1.5 is not one"),
        (PAIR, [(0, 1), (1, 0), (0, 1)], None, r"observation\[1\] is 0, but must be from 1 to 3"),
        (spaces.MultiDiscrete([2, 9]), [[0, 0], [2, 8]], None, "is 2, but must be from 0 to 1"),
        (spaces.Box(0, 99, (1,), np.int8), [[0], [300]], None, "300 is not one"),
        (spaces.Box(0, 2**40, (1,), np.int64), [[0], [2**33]], None, "int32 values"),
        (spaces.Box(0, 1, (2,)), [[0, 0], [1]], None, r"shape \(1,\), but its space declares \(2,\)"),
        (spaces.Discrete(1), [0, 0, 0], [{}, LEGAL, LEGAL], "only at times"),
        (spaces.Discrete(1), [0, 0, 0], [LEGAL, {}, LEGAL], "only at times"),
        (spaces.Discrete(1), [0, 0], [{"action_mask": [0, -np.inf]}] * 2, "1 or True for each legal action"),
        (spaces.Discrete(1), [0, 0], [{"action_mask": [1]}] * 2, r"shape \(2,\)"),
    ],
)
def test_a_host_env_that_breaks_its_spaces_is_stopped(space, observations, infos, message):
    with pytest.raises(jv.InputError, match=message):
        on_host(jv.make_env(scripted(space, observations, infos)), 10)


@pytest.mark.parametrize("form", [list, tuple, np.float32, jnp.array])
def test_a_mask_in_any_form_and_nothing_valid_after_a_termination(form):
    infos = [{"action_mask": form([0, 1])}, {"action_mask": form([1, 0])}, {}]
    steps = transitions(jv.make_env(scripted(spaces.Discrete(2), [0, 1, -1], infos, terminates=True)), 4)
    assert steps.action.ravel().tolist() == [1, 0, 1, 0]


def test_processes_without_a_main_guard_get_one_message(tmp_path):
    (tmp_path / "main.py").write_text("import jaxrl_value as jv\njv.make_env('gymnasium:CartPole-v1', processes=True)")
    printed = python(tmp_path / "main.py").stderr
    assert printed.count("Traceback") == 1 and '__name__ == "__main__"' in printed


def walk(states, last, ends):
    """Counts up from 0, and jumps to `last` on step 40."""

    def move(key, time, action):
        return jnp.where(time == 39, last, (time + 1) % states), time + 1, 1.0, ends & (time == 39)

    return jv.make_env((lambda key: (0, 0), move), num_actions=2, num_states=states, max_steps=50)


@pytest.mark.parametrize(
    "agent", [jv.Sarsa(total_steps=90), jv.DQN(network=jv.MLP(()), total_steps=90, warmup_steps=0)]
)
def test_a_late_state_out_of_range_stops_or_flags_the_run(agent):
    env = walk(6, -2, False)
    with pytest.raises(jv.InputError, match="gave the state -2, but its 6 states are numbered from 0 to 5"):
        jv.train(agent, env, seeds=2)
    with pytest.raises(jv.InputError, match="gave the state -2"):
        jv.train_step(agent, env, jv.init(agent, env, KEY), 90)
    state, _ = jax.jit(jv.train_step, static_argnums=3)(agent, env, jv.init(agent, env, KEY), 90)
    assert agent.diverged(state.agent)
    assert np.isnan(jv.evaluate(agent.policy(jv.init(agent, env, KEY).agent), env, KEY)).all()


def test_any_index_may_follow_a_termination():
    runs = jv.train(jv.QLearning(total_steps=90), walk(6, 6, True))
    assert not runs.diverged[0] and runs.scores["score"][0] == 40


def test_a_nan_falls_into_no_bin():
    pair = lambda key: (jnp.ones(1), 2.0), lambda key, x, action: (jnp.sqrt(x - 1)[None], x - 1, 0.0, False)
    with pytest.raises(jv.InputError, match="holds a NaN"):
        jv.train(jv.QLearning(total_steps=9), jv.make_env(pair, num_actions=1, bins=3, bounds=(0, 1)))


@pytest.mark.parametrize("bad, message", [({"next_obs": 4}, "index is 4"), ({"action": 2}, "action is 2")])
def test_a_callers_own_loop_is_held_to_its_spec(bad, message):
    agent, transition = jv.QLearning(), step(**{"obs": 0, "next_obs": 1} | bad)
    state = agent.init(KEY, jv.Spec.of(0, 2, num_states=4))
    with pytest.raises(jv.InputError, match=message):
        agent.update(state, KEY, transition)
    assert agent.diverged(jax.jit(agent.update)(state, KEY, transition)[0])


def test_a_state_of_whole_numbers_keeps_the_fractions_that_it_gains_later():
    def fall(key, state, action):
        height, speed = state[0] + state[1], state[1] + 0.25
        return jnp.array([height]), (height, speed), 0.0, False

    env = jv.make_env((lambda key: (jnp.array([0]), (0, 0)), fall), num_actions=1)
    assert transitions(env, 4).next_obs.ravel().tolist() == [0, 0.25, 0.75, 1.5]


class Changed(GymnaxWrapper):
    """Changes the observations, and forgets the one in the info."""

    def __init__(self, env, change):
        super().__init__(env)
        self.change = change

    def reset(self, key, params=None):
        obs, state = self._env.reset(key, params)
        return self.change(obs, params), state

    def step(self, key, state, action, params=None):
        obs, *rest = self._env.step(key, state, action, params)
        return self.change(obs, params), *rest


@pytest.mark.parametrize(
    "change",
    [lambda x, _: -2 * x, lambda x, _: jnp.minimum(x, 37.5), lambda x, _: jnp.concatenate([x, x**2])],
    ids=["scaled", "only late", "reshaped"],
)
def test_a_gymnax_wrapper_is_honoured_at_the_time_limit_too(change):
    steps = transitions(jv.make_env(LogWrapper(Changed(GymnaxCounter(), change)), max_steps=40), 41)
    wanted = [change(jnp.float32([time]), None) for time in [*range(1, 41), 1]]
    assert_array_equal(steps.next_obs[:, 0], wanted)
    assert np.flatnonzero(steps.truncated).tolist() == [39] and not steps.terminated.any()


def test_a_wrapper_whose_successor_cannot_be_had_is_refused():
    with pytest.raises(jv.InputError, match="final_observation"):
        jv.make_env(Changed(GymnaxCounter(), lambda x, params: x / params.max_steps_in_episode))


def test_a_wrapped_envs_mask_is_that_of_the_true_successor():
    env = jv.make_env(LogWrapper(GymnaxCounter()), mask=lambda obs, state: jnp.arange(2) == state.env_state.time % 2)
    assert transitions(env, 4).next_mask.argmax(-1).ravel().tolist() == [1, 0, 1, 1]


def test_a_wrapper_does_not_hide_a_done_that_includes_the_limit():
    with pytest.raises(jv.InputError, match="done='time_limit'"):
        jv.make_env(LogWrapper(Folded()))
    steps = transitions(jv.make_env(LogWrapper(Folded()), done="time_limit"), 3)
    assert not steps.terminated.any() and steps.truncated[2] and steps.next_obs[2] == 3


def test_a_wrapped_env_that_reads_its_limit_keeps_it():
    env, _ = gymnax.make("DiscountingChain-bsuite")
    steps = transitions(jv.make_env(LogWrapper(env)), 100)
    assert_allclose(steps.next_obs[:, 0, 1], np.arange(1, 101) / 100, rtol=1e-6)
    assert np.flatnonzero(steps.terminated).tolist() == [99]


def test_an_overridden_reset_runs():
    class Late(GymnaxCounter):
        def reset(self, key, params=None):
            return jnp.ones(1), super().reset(key, params)[1].replace(time=jnp.int32(1))

    assert transitions(jv.make_env(Late()), 4).obs.ravel().tolist() == [1, 2, 1, 2]


class Seniority(GymnaxWrapper):
    def reset(self, key, params=None):
        obs, state = self._env.reset(key, params)
        return obs, (state, 0)

    def step(self, key, state, action, params=None):
        obs, inner, _, terminated, truncated, info = self._env.step(key, state[0], action, params)
        return obs, (inner, state[1] + truncated), state[1], terminated, truncated, info


class Impatient(GymnaxWrapper):
    """Ends an episode after two steps, and leaves the reset to its caller."""

    def step(self, key, state, action, params=None):
        obs, after, reward, terminated, truncated, info = self._env.step(key, state, action, params)
        return obs, after, reward, terminated | (after.time >= 2), truncated, info


def test_an_episode_that_a_wrapper_ends_is_followed_by_a_new_one():
    steps = transitions(jv.make_env(LogWrapper(Impatient(GymnaxCounter())), max_steps=9), 5)
    assert steps.obs.ravel().tolist() == [0, 1, 0, 1, 0]
    assert steps.next_obs.ravel().tolist() == [1, 2, 1, 2, 1]


def test_a_gymnax_wrappers_state_outlasts_the_episode():
    for options in {}, {"bins": 4, "bounds": (-0.5, 3.5)}:
        steps = transitions(jv.make_env(Seniority(GymnaxCounter()), **options), 7)
        assert steps.reward.ravel().tolist() == [0, 0, 0, 1, 1, 1, 2]
        assert steps.obs.ravel().tolist() == [0, 1, 2, 0, 1, 2, 0]


def flagged(terminated=False, mask=None, reward=0.0):
    pair = lambda key: (0.0, 0), lambda key, state, action: (0.0, 0, reward, terminated)
    return jv.make_env(pair, num_actions=2, mask=mask and (lambda obs, state: jnp.array(mask)))


class Swapped(Counter):
    def step(self, action):
        return self.count, False, 1.0, False, {}


class Unpaid(Counter):
    def step(self, action):
        return self.count, None, False, False, {}


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: flagged(mask=[0, -1e9]), "1 or True for each legal action"),
        (lambda: flagged(mask=[0.0, 0.0]), "none at the start"),
        (lambda: flagged(terminated=0.9), "true or false, not 0.9"),
        (lambda: flagged(terminated=1.0, reward=False), "boolean as its reward"),
        (lambda: jv.make_env(Swapped), "boolean as its reward"),
        (lambda: jv.make_env(Unpaid), "reward must be one number"),
        (lambda: jv.make_env(lambda: gymnasium.wrappers.NormalizeObservation(Counter())), "normalize_observations"),
        (lambda: jv.make_env(lambda: gymnasium.wrappers.NormalizeReward(Counter())), "normalize_returns"),
        (lambda: jv.make_env(lambda: gymnasium.wrappers.Autoreset(Counter())), "Leave out"),
        (lambda: jv.make_env(Wrapper(AutoResetWrapper(jumanji.make("Snake-v1")))), "Leave out AutoResetWrapper"),
    ],
)
def test_what_would_be_misread_is_refused(make, message):
    with pytest.raises(jv.InputError, match=message):
        make()


def test_flags_may_be_ones_and_zeros():
    steps = transitions(flagged(1.0, [0, 1]), 3)
    assert steps.terminated.all() and (steps.action == 1).all()
