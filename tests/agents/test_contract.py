"""What every agent must do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrl_value as jv
from jaxrl_value.agents.recipes import RECIPES
from tests.support import KEY, loop_world, small

NAMES = [name for name in RECIPES if "_no_" not in name and name not in ("r2d2", "pqn_rnn")]  # see test_memory
MIXES = {
    "rainbow+quantile": ("rainbow", {"value": jv.Quantile(8)}),
    "rainbow+implicit": ("rainbow", {"value": jv.Implicit(), "head.hidden": (16,)}),
    "c51+munchausen": ("c51", {"backup": jv.Munchausen(), "replay": jv.PrioritizedReplay(4000)}),
    "dqn+polyak": ("dqn", {"target_period": 1, "target_rate": 0.05, "value": jv.Scalar(None), "optimizer": "radam"}),
    "pqn+c51": ("pqn", {"value": jv.Categorical(21)}),
    "pqn+dueling+noisy": ("pqn", {"head": jv.Head(True, True)}),
}
CASES = {name: (name, {}) for name in NAMES} | MIXES


def wanted_q(agent, mdp):
    """Q*, except that SARSA learns the values of its own ε-greedy policy."""
    best = jv.solve(mdp, gamma=agent.gamma)
    if not isinstance(agent, jv.Sarsa | jv.ExpectedSarsa):
        return best.q
    q = best.q
    for _ in range(5):
        greedy = np.eye(2)[q.argmax(1)]
        policy = (1 - agent.epsilon) * greedy + agent.epsilon * mdp.legal / mdp.legal.sum(1, keepdims=True)
        q = jv.evaluate_policy(mdp, policy, gamma=agent.gamma).q
    return q


@pytest.mark.parametrize("case", CASES)
def test_learns_known_values_under_jit_and_vmap_with_one_trace(case):
    """Two seeds with two discounts, in a world with time limits and an illegal action that would pay best."""
    name, fields = CASES[case]
    env = loop_world(legal=np.array([[True, True], [True, True], [True, False]]))
    agent, traces = small(name, env, **fields), []
    if getattr(agent, "n_step", 1) > 1:  # n-step targets follow the behaviour policy, so it must end greedy
        agent = agent.replace(epsilon=jv.Linear(1, 0.02, 0.3), replay=agent.replay.replace(capacity=4000))
    gammas = jnp.array([0.8, 0.7])

    @jax.jit
    @jax.vmap
    def half_a_run(gamma, state):
        traces.append(1)
        return jv.train_step(agent.replace(gamma=gamma), env, state, agent.total_steps // agent.num_envs // 2)

    states = jax.vmap(lambda key: jv.init(agent, env, key))(jax.random.split(KEY))
    states, metrics = half_a_run(gammas, half_a_run(gammas, states)[0])
    assert len(traces) == 1
    assert metrics["steps"].tolist() == [agent.total_steps] * 2
    learned = jax.vmap(lambda state: agent.policy(state).q_values(jnp.arange(3)))(states.agent)
    for q, gamma in zip(np.asarray(learned), gammas.tolist(), strict=True):
        wanted = wanted_q(agent.replace(gamma=gamma), env.mdp)
        # Munchausen widens the gaps to worse actions on purpose, and n-step agents rarely retry them.
        every_action = (
            not isinstance(getattr(agent, "backup", None), jv.Munchausen) and getattr(agent, "n_step", 1) == 1
        )
        cells = env.mdp.legal if every_action else wanted == wanted.max(1, keepdims=True)
        assert_allclose(q[cells], wanted[cells], atol=0.08)
        assert (np.where(env.mdp.legal, q, -np.inf).argmax(1) == wanted.argmax(1)).all()


@pytest.mark.parametrize("name", ["q_learning", "sarsa", "double_q_learning", "rainbow", "pqn"])
def test_never_takes_an_illegal_action(name):
    env = loop_world(legal=np.array([[True, False], [False, True], [True, True]]))
    agent, obs = small(name, env, num_envs=500, epsilon=0.5), jnp.arange(500) % 3
    state = jv.init(agent, env, KEY).agent
    actions = np.asarray(jax.jit(agent.act)(state, KEY, obs, jnp.asarray(env.mdp.legal)[obs]))
    assert [set(actions[obs == s]) for s in range(3)] == [{0}, {1}, {0, 1}]


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("x64", [False, True])
def test_a_step_keeps_the_states_types(name, x64):
    with jax.enable_x64(x64):
        env = jv.make_env("CartPole-v1", **{} if issubclass(RECIPES[name][0], jv.DQN | jv.PQN) else {"bins": 3})
        agent = jv.make_agent(name, env)
        before = jax.eval_shape(lambda: jv.init(agent, env, KEY))
        after, _ = jax.eval_shape(lambda state: jv.train_step(agent, env, state), before)
    assert [(x.shape, x.dtype, x.weak_type) for x in jax.tree.leaves(before)] == [
        (x.shape, x.dtype, x.weak_type) for x in jax.tree.leaves(after)
    ]


def test_seeds_differ_in_networks_envs_and_sampling():
    env = jv.make_env("CartPole-v1")
    a, b = (jv.init(jv.DQN(), env, jax.random.key(seed)) for seed in (0, 1))
    kernels = [state.agent.learner.params["params"]["actions_0"]["kernel"] for state in (a, b)]
    assert (
        not np.allclose(*kernels) and not np.allclose(a.timestep.obs, b.timestep.obs) and int(a.stream) != int(b.stream)
    )
