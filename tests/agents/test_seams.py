"""The seams for a user's own ideas, tried through the examples in examples/ideas."""

import ast
import contextlib

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxrl_value as jv
from examples.ideas.auxiliary_loss import RewardModel
from examples.ideas.hl_gauss import HLGauss
from examples.ideas.offline_cql import CQL, fit
from examples.ideas.resets import Resets
from examples.ideas.rnd import RND
from jaxrl_value.agents.components import parse
from jaxrl_value.agents.fields import as_traced
from jaxrl_value.parts import registry
from tests.support import KEY, ROOT, assert_same_runs, loop_world, small, step


@pytest.mark.parametrize("file", sorted((ROOT / "examples" / "ideas").glob("*.py")), ids=lambda file: file.stem)
def test_an_idea_is_short_and_uses_public_names_only(file):
    text = file.read_text("utf-8")
    assert sum(bool(line.strip()) for line in text.splitlines()) <= 25
    names = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Attribute)]
    assert {node.attr for node in names if ast.unparse(node.value) == "jv"} <= set(jv.__all__)
    assert [node.attr for node in names if node.attr[0] == "_" and node.attr != "_replace"] == []
    assert "jaxrl_value." not in text


class Stop(Exception):
    pass


def interrupted_and_resumed(agent, env, grid, folder):
    """Train straight through, and again with an error halfway. Both must end alike, and load."""

    def stop(run, metrics):
        if metrics["steps"] > agent.total_steps / 2:
            raise Stop

    options, steps = {"grid": grid, "eval_points": 1}, []
    runs = jv.train(agent, env, **options)
    with contextlib.suppress(Stop):
        jv.train(agent, env, **options, out=folder, callback=stop, checkpoint_seconds=0)
    assert_same_runs(jv.train(agent, env, **options, out=folder, callback=lambda _, x: steps.append(x["steps"])), runs)
    assert max(steps[:2]) > agent.total_steps / 3
    assert_same_runs(jv.load(folder), runs)
    return runs


def test_hl_gauss(tmp_path, monkeypatch):
    env = loop_world()
    agent = small("hl_gauss", env, total_steps=12_000)
    runs = interrupted_and_resumed(agent, env, {"value.sigma": [0.5, 1.5]}, tmp_path / "runs")
    assert runs.scores["q_error"].max() < 0.1 and runs.summary()["agent"][0] == "hl_gauss"
    assert runs[1].metrics["loss"][-1] > runs[0].metrics["loss"][-1] + 0.5  # a wider Gaussian has more entropy
    runs[0].save(tmp_path / "policy.npz")
    assert_allclose(jv.load_policy(tmp_path / "policy.npz").q_values([0, 1]), runs[0].policy.q_values([0, 1]))
    assert parse("hlgauss(sigma=2)") == HLGauss(sigma=2)

    monkeypatch.delitem(registry.OWN, "HLGauss")
    unknown = jv.load(tmp_path / "runs")
    assert unknown.summary()["value.sigma"].tolist() == [0.5, 1.5]
    with pytest.raises(jv.InputError, match=r"jv\.register"):
        unknown[0].policy(0)
    assert_same_runs(jv.load(tmp_path / "runs", agent=agent), runs)

    monkeypatch.setitem(registry.OWN, "HLGauss", type("HLGauss", (HLGauss,), {"mean": lambda self, x: x[..., 0]}))
    with pytest.raises(jv.InputError, match="have changed"):
        jv.load(tmp_path / "runs")[0]


def test_an_auxiliary_loss_with_its_own_metric(tmp_path):
    env = loop_world()
    agent = small("pqn", env, additions=[RewardModel()], total_steps=16_000)
    runs = interrupted_and_resumed(agent, env, {"additions.RewardModel.scale": [0.0, 1.0]}, tmp_path)
    untrained, trained = runs.metrics["reward_error"][:, -1]
    assert trained < 0.01 and untrained > 0.3
    assert "reward_error" in jv.Report(tmp_path).to_frame()
    with pytest.raises(jv.InputError, match=r"additions\.RewardModel\.scale"):
        jv.train(agent.replace(additions=[RewardModel(2.0)]), env, out=tmp_path)


def lock(length):
    """Only one action leads on from each state, and the other back to the start. The last pays 1."""
    right = np.arange(length) % 3 % 2
    successor = np.where(np.arange(2) == right[:, None], np.arange(length)[:, None] + 1, 0)[..., None]
    ends = successor == length
    return jv.make_env(
        jv.MDP.from_outcomes(successor % length, np.ones(ends.shape), 1.0 * ends, ends, start=0), max_steps=40
    )


def test_an_rnd_bonus_opens_a_lock(tmp_path):
    env = lock(16)
    fields = {"epsilon": 0.1, "gamma": 0.9, "trace_decay": 0.6, "learning_rate": 5e-3}
    agent = small("pqn", env, additions=RND(), **fields)
    runs = interrupted_and_resumed(agent, env, {"additions.RND.scale": [0.0, 0.01]}, tmp_path)
    assert runs.scores["score"].tolist() == [0, 1]
    assert np.nanmax(runs.metrics["episode_return"]) <= 1  # logged without the bonus


def test_periodic_resets(tmp_path):
    env = loop_world()
    agent = small("dqn", env, additions=[Resets()], total_steps=12_000)
    runs = interrupted_and_resumed(agent, env, {"additions.Resets.period": [700, 10**6]}, tmp_path)
    (with_resets, without), just_after = runs.metrics["loss"], np.searchsorted(runs.metrics["updates"][0], 701)
    assert_allclose(with_resets[: just_after - 1], without[: just_after - 1])
    assert with_resets[just_after] > 10 * without[just_after]
    assert runs.scores["q_error"].max() < 0.1


def test_a_reset_reaches_the_float32_copy_of_narrow_weights():
    agent = jv.DQN(network=nn.Dense(4, param_dtype=jnp.bfloat16), additions=Resets(1), learning_rate=0.0)

    def weights():
        state = agent.init(KEY, jv.Spec.of(0, 2, num_states=3))
        learner = agent.learn(state, KEY, jv.Batch.of(step(0, 1), 0.9))[0].learner
        return [
            x["params"]["torso"]["kernel"] for x in (state.learner.params, learner.params, learner.optimizer.weights)
        ]

    before, after, copy = jax.jit(weights)()
    assert (before != after).any() and (copy.astype(after.dtype) == after).all()


def test_offline_cql_beats_dqn_where_that_overestimates():
    """Each step of a corridor costs 1. The log has only left and right; the two other actions stand still."""
    successor = np.clip(np.arange(7)[:, None] + [-1, 1, 0, 0], 0, 6)[..., None]
    mdp = jv.MDP.from_outcomes(successor, np.ones((7, 4, 1)), -np.ones((7, 4, 1)), successor == 6, start=0)
    at, action = np.arange(12) // 2, np.arange(12) % 2
    logged = step(at, successor[at, action, 0], -1, action, successor[at, action, 0] == 6)
    spec, truth = jv.Spec.of(0, 4, num_states=7), jv.solve(mdp, 0.9).v[0]

    def fitted(alpha):
        agent = jv.DQN(network=jv.MLP((32,)), additions=CQL(alpha), gamma=0.9, target_period=50, total_steps=2_000)
        return fit(agent, logged, spec, KEY).q_values(np.arange(7))

    plain, conservative = np.asarray(jax.jit(jax.vmap(fitted))(jnp.array([0.0, 1.0])))
    assert plain[0].max() > truth + 2
    earned = [jv.evaluate_policy(mdp, q.argmax(-1), 0.9).v[0] for q in (plain, conservative)]
    assert earned[0] == pytest.approx(-10, abs=1e-3) and earned[1] == pytest.approx(truth, abs=1e-3)


@pytest.mark.parametrize("name", ["c51", "pqn"])
def test_a_preset_learns_offline_at_any_scale(name):
    obs = jnp.array([[1000.0], [1001.0]])
    batch = jv.Batch.of(step(obs, obs[::-1], [0, 500], 0, [False, True]), 0.5)
    env = jv.make_env((lambda key: (obs[0], 0), lambda key, state, action: (obs[0], 0, 0.0, True)), num_actions=1)
    agent = jv.make_agent(name, env, gamma=0.5, learning_rate=jv.Linear(0.01, 0), total_steps=1_200)

    def trained():
        state = jax.lax.fori_loop(0, 1_200, lambda _, x: agent.learn(x, KEY, batch)[0], agent.init(KEY, env.spec))
        return agent.policy(state).q_values(obs)[:, 0], agent.progress(state).fraction

    q, fraction = jax.jit(trained)()
    assert_allclose(q, [250, 500], atol=10)
    assert fraction == 1


class Stamp(jv.Addition):
    """Counts the steps, and sends each one's reward through replay."""

    def init(self, context, inputs, features):
        return None, 0

    def observe(self, context, transition):
        return context.state + 1, transition._replace(extras={"twice": 2 * transition.reward})

    def loss(self, context, batch, outputs):
        return 0.0, {
            "mismatch": abs(batch.extras["twice"] - 2 * batch.reward),
            "paid": abs(batch.reward),
            "seen": context.state,
        }


@pytest.mark.parametrize("name", ["dqn", "pqn"])
def test_extras_travel_with_their_transition(name):
    env = loop_world()
    agent = small(name, env, additions=[Stamp()], total_steps=512)
    state, metrics = jv.train_step(agent, env, jv.init(agent, env, KEY), 64)
    assert metrics["mismatch"] == 0 and metrics["paid"] > 0.3 and state.agent.learner.additions["Stamp"] == 64


def test_a_ring_keeps_the_extras_that_its_spec_declares():
    replay, extra = jv.UniformReplay(4), step(0, 1)._replace(extras={"odds": jnp.array([0.25])})
    ring = replay.add(replay.init(jv.Spec.of(0, 2, extras={"odds": 0.0})), extra)
    assert replay.sample(ring, KEY, 2).extras["odds"].tolist() == [0.25, 0.25]
    with pytest.raises(jv.InputError, match="Declare them"):
        replay.add(replay.init(jv.Spec.of(0, 2)), extra)
    with pytest.raises(jv.InputError, match="started as int32"):
        replay.add(replay.init(jv.Spec.of(0, 2, extras={"odds": 0})), extra)


@pytest.mark.parametrize(
    "methods, message",
    [
        ({"loss": lambda *_: (0.0, {"loss": 1.0})}, "'loss' already"),
        ({"loss": lambda *_: (0.0, {"episodes": 1.0})}, "'episodes' already"),
        ({"loss": lambda self, context, batch, outputs: (outputs.taken, {})}, "Take its mean"),
        ({"observe": lambda self, context, t: (1, t)}, "state, which its methods return first"),
        ({"init": lambda *_: (None, 0), "observe": lambda self, context, t: (0.5, t)}, "0.0 for 0"),
        ({"observe": lambda self, context, t: (None, t._replace(next_obs=t.obs))}, "changes observations"),
        ({"observe": lambda self, context, t: (None, t._replace(reward=t.reward[:, None]))}, "rewards of shape"),
        ({"observe": lambda self, context, t: (None, t._replace(extras={"x": 1.0}))}, "first axis"),
    ],
)
def test_a_faulty_addition_is_named(methods, message):
    with pytest.raises(jv.InputError, match=message):
        jv.train(jv.DQN(additions=[type("Faulty", (jv.Addition,), methods)()], network=jv.MLP(())), loop_world())


class Optimist(jv.QLearning):
    initial_value: float = 9.0
    bonus: float = 0.0
    choice: int = 1

    def update(self, state, key, transition):
        bonus = jnp.array([0, self.bonus])[self.choice]
        return super().update(state, key, transition._replace(reward=transition.reward + bonus))[0], {"bonus": bonus}


def test_a_subclass_gets_presets_grids_and_open_metrics(tmp_path):
    env = loop_world()
    agent = jv.make_agent(Optimist, env, total_steps=1_600)
    assert (agent.name, agent.initial_value, agent.num_envs) == ("Optimist", 9, jv.make_agent("sarsa", env).num_envs)
    runs = jv.train(agent, env, grid={"bonus": [0.5, 2]}, out=tmp_path)
    assert_allclose(runs.metrics["bonus"], np.repeat([[0.5], [2]], 50, 1))
    assert jv.load(tmp_path).evaluate(2).shape == (2, 2)


def test_a_subclasss_own_defaults_win_over_the_presets():
    class Smooth(jv.DQN):
        value: jv.Value = HLGauss(sigma=2.0)
        batch_size: int = 7
        gamma = 0.5

    agent = jv.make_agent(Smooth, loop_world(), **{"value.atoms": 11})
    assert (agent.value, agent.batch_size, agent.normalize_returns) == (HLGauss(11, sigma=2.0), 7, True)
    assert agent.gamma == 0.5 and 7 not in jax.tree.leaves(agent)


def test_integer_fields_stay_integers():
    traced = as_traced(jv.DQN(gamma=1, target_period=1e3, additions=[Resets(period=3, keep=0)]))
    kinds = [x.dtype.kind for x in (traced.gamma, traced.target_period, *jax.tree.leaves(traced.additions))]
    assert kinds == list("fiif")


def test_functions_and_optax_schedules_are_schedules():
    env, schedule = loop_world(), optax.linear_schedule(1.0, 0.0, 100)
    agent = jv.QLearning(total_steps=100, num_envs=2, learning_rate=lambda progress: 1 / progress.visits)
    runs = jv.train(agent, env, grid={"epsilon": [schedule, lambda progress: 1 - progress.fraction / 2]})
    assert_allclose(runs.metrics["epsilon"], np.tile(1 - np.arange(1, 51) / 100, (2, 1)), atol=1e-6)

    deep = jv.DQN(network=jv.MLP(()), optimizer=optax.sgd, max_grad_norm=1e-3, learning_rate=lambda count: 2.0**count)

    def one(state, _):
        after = deep.learn(state, KEY, jv.Batch.of(step(0, 1, 100), 0.0))[0]
        return after, optax.tree.norm(optax.tree.sub(after.learner.params, state.learner.params))

    moves = jax.jit(lambda: jax.lax.scan(one, deep.init(KEY, env.spec), length=3)[1])()
    assert_allclose(moves, [1e-3, 2e-3, 4e-3], rtol=1e-3)


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda p: 1.0 if p.fraction < 0.5 else 0.1, "no `if`"),
        (lambda count: 2.0, "at most 1"),
        (lambda p: 1 / p.visits, "visits"),
    ],
)
def test_a_function_that_is_no_schedule_is_refused(function, message):
    with pytest.raises(jv.InputError, match=message):
        jv.make_agent("sarsa", loop_world(), epsilon=function)


def test_a_target_rate_alone_means_averaging_after_every_update():
    env = loop_world()
    assert jv.make_agent("dqn", env, target_rate=0.005).target_period == 1
    assert jv.make_agent("dqn", env, target_rate=0.5, target_period=9).target_period == 9


@pytest.mark.parametrize("base", [jv.DQN, jv.PQN])
def test_a_subclass_can_change_the_reward_in_its_target(base):
    class Paid(base):
        def target(self, state, key, batch, next_q):
            return super().target(state, key, batch._replace(reward=batch.reward + 100), next_q)

    fields = {"warmup_steps": 0} if base is jv.DQN else {"rollout_steps": 2, "minibatches": 1}
    env, agent = loop_world(), Paid(network=jv.MLP(()), num_envs=32, value=jv.Scalar(None), **fields)
    assert jax.jit(lambda: jv.train_step(agent, env, jv.init(agent, env, KEY), 2)[1]["loss"])() > 4_000


def test_a_faulty_batch_is_named():
    agent = jv.DQN(network=jv.MLP(()))
    with pytest.raises(jv.InputError, match="An action is 2"):
        agent.learn(jax.jit(lambda: agent.init(KEY, loop_world().spec))(), KEY, jv.Batch.of(step(0, 1, action=2), 0.9))
    with pytest.raises(jv.InputError, match=r"shape \[batch\]"):
        jv.Batch.of(step(0, 1)._replace(reward=np.ones((1, 1))), 0.9)
