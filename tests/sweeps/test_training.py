import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxrl_value as jv
from jaxrl_value.backend.layout import Layout
from jaxrl_value.experiments.plan import Sweep
from jaxrl_value.sweeps import capacity
from jaxrl_value.sweeps.programs import Program
from tests.support import assert_same_runs, loop_world, python, small


def test_numbers_share_one_compilation_and_a_second_call_has_none(compilations):
    env = loop_world(max_steps=7)
    agent, grid = small("dqn", env), {"gamma": [0.5, 0.8], "learning_rate.start": [1e-2, 5e-3]}
    with compilations() as first:
        runs = jv.train(agent, env, seeds=2, grid=grid)
    with compilations() as second:
        jv.train(agent.replace(total_steps=800, name="other"), loop_world(max_steps=7), seeds=[5, 9], grid=grid)
    assert first.count("jit(advance)") == 1 and not second
    assert [(run.setting["gamma"], run.seed) for run in runs] == [(0.5, 0), (0.5, 1)] * 2 + [(0.8, 0), (0.8, 1)] * 2
    for run, q in zip(runs, runs.q_values([0, 1, 2]), strict=True):
        assert_allclose(q, jv.solve(env.mdp, gamma=run.setting["gamma"]).q, atol=0.08)


def test_structural_fields_lengths_and_env_options_in_one_grid():
    grid = {"num_envs": [4, 8], "total_steps": [80, 80_000], "env.is_slippery": [False, True]}
    runs = jv.train(jv.QLearning(epsilon=1.0), jv.make_env("FrozenLake-v1"), seeds=2, grid=grid)
    table = runs.summary()
    assert table["steps"].tolist() == table["total_steps"].tolist() == [80, 80, 80_000, 80_000] * 2
    assert_allclose(table["optimal_return"], [1, 0.74419] * 4, atol=1e-5)
    assert table["iqm"][[2, 6]].tolist() == [1, 1]
    assert len(runs.to_frame()) == 2 * 2 * (20 + 10 + 50 + 50)


def test_env_parameters_vary_by_run_in_one_program(compilations):
    env = jv.make_env("CartPole-v1")
    with compilations() as compiled:
        runs = jv.train(jv.DQN(total_steps=2000, network=jv.MLP((3,))), env, 2, {"env.force_mag": [1, 10, 100]})
    assert compiled.count("jit(advance)") == 1
    weak, usual, strong = np.nanmean(runs.metrics["episode_length"][:, :20].reshape(3, -1), 1)
    assert weak > usual > strong


def test_train_is_the_public_loop():
    env, agent = jv.make_env("FrozenLake-v1"), jv.QLearning(num_envs=8, total_steps=8000, epsilon=0.8)
    state, _ = jv.train_step(agent, env, jv.init(agent, env, jax.random.key(3)), 1000)
    assert state.agent.q.any()
    assert_allclose(jv.train(agent, env, seeds=[3])[0].policy.table, state.agent.q, atol=1e-6)


def test_a_diverged_seed_is_reported_and_spoils_no_other():
    env = loop_world()
    runs = jv.train(small("dqn", env, max_grad_norm=None), env, 2, {"learning_rate.start": [1e-2, 1e5, 1e30]})
    assert runs.diverged.tolist() == [False, False, True, True, True, True]
    assert runs.summary()["diverged"].tolist() == [0, 2, 2] and runs.summary()["seeds"].tolist() == [2, 2, 2]
    assert runs.scores["q_error"][:2].max() < 0.08


def test_a_thousand_seeds_and_waves_under_little_memory(monkeypatch):
    env, agent = jv.make_env("FrozenLake-v1"), jv.QLearning(total_steps=3000, epsilon=1.0)
    together = jv.train(agent, env, seeds=1000)
    monkeypatch.setattr(capacity, "device_memory", lambda devices: 150_000)
    waves = jv.train(agent, env, seeds=1000)
    assert len(waves._results) > len(together._results)
    assert_allclose(waves.q_values(range(16)), together.q_values(range(16)), atol=1e-6)
    assert len(np.unique(together.metrics["episodes"], axis=0)) == 1000


def test_groups_shrink_until_a_steps_scratch_memory_fits_too(monkeypatch, tmp_path, optimized):
    env = jv.make_env("CartPole-v1")
    sizes = {"batch_size": 4096, "replay": jv.UniformReplay(4096), "warmup_steps": 0, "total_steps": 4}
    agent = jv.DQN(network=jv.MLP((256, 256)), **sizes)  # a step's activations far outweigh the state
    monkeypatch.setattr(capacity, "group_size", lambda agent, state, runs, *_: runs)
    monkeypatch.setattr(capacity, "device_memory", lambda devices: 5 * 10**6)
    with pytest.raises(jv.InputError, match=r"A step needs .* MB.*batch_size"):
        jv.train(agent, env, out=tmp_path)
    monkeypatch.setattr(capacity, "device_memory", lambda devices: 10**8)
    runs = jv.train(agent, env, seeds=12, out=tmp_path)  # the refusal left the folder free
    assert len(runs) == 12 and len(runs._results) > 1


@pytest.mark.parametrize("env_id, num_envs", [("CartPole-v1", 1), ("FrozenLake-v1", 2)])
def test_a_lone_runs_ring_is_not_copied(env_id, num_envs):
    """Axes of length 1, from one env or one number to an observation, can make XLA copy it on every call."""
    agent = jv.DQN(network=jv.MLP((8,)), replay=jv.UniformReplay(10**6), num_envs=num_envs)
    (setting,) = Sweep.of(agent, jv.make_env(env_id), 1, None).settings
    program, places = Program([setting], Layout.of([setting.traced], 1, jax.devices()[:1])), set()
    assert program.scratch_bytes < 10**6
    numbers = program.layout.numbers([setting.traced])
    with program.running(numbers, setting, program.start(numbers, [0])) as advance:
        for _ in range(3):
            state = advance([5], 1)[0]
            program.layout.rows(state)  # as a checkpoint does
            places.add(state.agent.ring.words.unsafe_buffer_pointer())
    assert len(places) == 1


@pytest.mark.parametrize(
    "agent, field",
    [
        (jv.DQN(replay=jv.UniformReplay(2**28), network=jv.ConvNet()), "replay.capacity"),
        (jv.DQN(network=jv.MLP((10**6, 10**6))), "network's size"),
        (jv.PQN(rollout_steps=2**22, total_steps=10**12), "rollout_steps"),
    ],
)
def test_a_run_that_cannot_fit_is_refused_at_once(agent, field, compilations, monkeypatch):
    env = jv.make_env("Breakout-MinAtar")
    monkeypatch.setattr(capacity, "device_memory", lambda devices: 10**10)
    with compilations() as compiled, pytest.raises(jv.InputError, match=f"GB.*Lower .*{field}"):
        jv.train(agent, env)
    assert not compiled


@pytest.mark.parametrize(
    "options, message",
    [
        ({"seeds": 0}, "seeds must be"),
        ({"seeds": [1, 1]}, "repeats"),
        ({"seeds": [-1]}, "Each seed"),
        ({"seeds": 10**9}, "seeds must be"),
        ({"grid": {"gamma": 0.5}}, "must be a list"),
        ({"grid": {"gamma": []}}, "is empty"),
        ({"grid": {"gamma": [0.5, 2]}}, "gamma must be"),
        ({"grid": {"gama": [0.5]}}, "Did you mean 'gamma'"),
        ({"grid": {"env.slipery": [True]}}, "is_slippery"),
        ({"seeds": 1000, "grid": {"gamma": np.linspace(0, 1, 1000)}}, "too many"),
    ],
)
def test_bad_sweeps(options, message):
    with pytest.raises(jv.InputError, match=message):
        jv.train(jv.QLearning(), jv.make_env("FrozenLake-v1"), **options)


def test_the_callback_sees_every_log_point_and_its_errors_surface():
    seen = []
    runs = jv.train(jv.QLearning(total_steps=500), loop_world(), 3, callback=lambda *call: seen.append(call))
    for run in range(3):
        assert_array_equal([metrics["episodes"] for i, metrics in seen if i == run], runs.metrics["episodes"][run])
    with pytest.raises(ZeroDivisionError):
        jv.train(jv.QLearning(total_steps=500), loop_world(), 3, callback=lambda *_: 1 / 0)


def test_a_policy_is_a_pure_function_of_one_observation_or_many():
    env = jv.make_env("CartPole-v1")
    runs = jv.train(jv.DQN(total_steps=1100, network=jv.MLP((3,))), env)
    obs = jax.random.normal(jax.random.key(0), (50, 4))
    wanted = runs.q_values(obs)[0].argmax(-1)
    assert_array_equal(jax.jit(jax.vmap(runs[0].policy))(obs), wanted)
    assert_array_equal(jax.jit(runs[-1].policy)(obs), wanted)
    assert runs[0].policy(obs[0].tolist()) == wanted[0]
    with pytest.raises(jv.InputError, match="observations of shape"):
        runs[0].policy(jnp.zeros(5))


def test_float64_mode_gives_one_trace_and_the_same_table():
    agent = jv.QLearning(total_steps=5000, num_envs=2)
    with jax.enable_x64(True):
        wide = jv.train(agent, loop_world(), seeds=3)
        env = loop_world()
        assert jv.train(small("rainbow_no_n_step", env), env).scores["q_error"][0] < 0.1
    assert_same_runs(wide, jv.train(agent, loop_world(), seeds=3))


def test_we_are_a_good_guest():
    result = python(
        "-c",
        """
import sys, jax, jaxrl_value as jv
from jax._src import xla_bridge
before = dict(jax.config.values)
jv.DQN(), jv.train, jv.Report
assert not xla_bridge.backends_are_initialized()
assert not {"matplotlib", "pandas", "gymnax", "seaborn"} & set(sys.modules)
jv.train(jv.QLearning(total_steps=100), jv.make_env("FrozenLake-v1"), seeds=2).summary()
assert all(jax.config.values[name] == value for name, value in before.items())
""",
    )
    assert result.returncode == 0, result.stderr
