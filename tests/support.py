"""Small worlds with known answers, and short cuts that several test files use."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

import jaxrl_value as jv
from jaxrl_value.loop import core
from jaxrl_value.parts.exploration import epsilon_greedy, sample_action

ROOT = Path(__file__).parent.parent
KEY = jax.random.key(0)
TABULAR = ["q_learning", "sarsa", "expected_sarsa", "double_q_learning"]


def step(obs, next_obs, reward=0.0, action=0, terminated=False, truncated=False, **masks):
    """A transition of one env, or of several if `obs` is a list."""
    obs, next_obs = jnp.atleast_1d(jnp.asarray(obs)), jnp.atleast_1d(jnp.asarray(next_obs))

    def each(x, dtype):
        return jnp.broadcast_to(jnp.asarray(x, dtype), len(obs))

    flags = each(terminated, bool), each(truncated, bool)
    return jv.Transition(obs, each(action, jnp.int32), each(reward, jnp.float32), next_obs, *flags, **masks)


def loop_world(max_steps=3, scale=1.0, **options):
    """Three states. Action 0 walks round them for ever; action 1 ends the episode.

    Time limits come every three steps, so an agent that takes them for endings, or bootstraps from the state after
    the reset, learns other values.
    """
    next_state = np.array([[1, 0], [2, 0], [0, 0]])[..., None]
    reward = scale * np.array([[0.0, 0.5], [1.0, -0.5], [0.5, 2.0]])[..., None]
    terminal = np.array([[False, True]] * 3)[..., None]
    mdp = jv.MDP.from_outcomes(next_state, np.ones((3, 2, 1)), reward, terminal, start=[0.5, 0.5, 0], **options)
    return jv.make_env(mdp, max_steps=max_steps)


def small(name, env, **fields):
    """The named algorithm, sized to learn `loop_world` in a moment."""
    settings = {"gamma": 0.8, "epsilon": 0.6, "num_envs": 8, "total_steps": 24_000}
    if name in TABULAR:
        settings["total_steps"] = 100_000
    else:
        settings |= {"network": jv.MLP((32,), layer_norm="pqn" in name), "learning_rate": jv.Linear(1e-2, 0)}
        settings |= {"exploration": jv.EpsilonGreedy(), "weight_average": None}
    if "pqn" in name:
        settings |= {"rollout_steps": 8, "minibatches": 2, "trace_decay": 0.0, "total_steps": 64_000}
    elif name not in TABULAR:
        settings |= {"target_period": 25, "warmup_steps": 200, "batch_size": 32}
    agent = jv.make_agent(name, env, **settings | fields)
    return agent if name in TABULAR else agent.replace(return_units=fields.get("return_units", 10.0))


class Counter(gymnasium.Env):
    """Observes 0, 1, 2, ... and pays 1 a step."""

    observation_space, action_space = gymnasium.spaces.Box(0, 99, (1,)), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = np.zeros(1, np.float32)
        return self.count, {}

    def step(self, action):
        self.count += 1  # in place, as real environments do
        return self.count, 1.0, False, False, {}


def python(*arguments, env=None, **options):
    """Run Python in a new process."""
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | (env or {})
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=600, **options)


def assert_same_runs(first, second):
    """Equal bit for bit, apart from the time taken."""
    assert len(first) == len(second)
    for a, b in zip(first, second, strict=True):
        jax.tree.map(np.testing.assert_array_equal, jax.tree.leaves(a.policy), jax.tree.leaves(b.policy))
        for name in a.metrics.keys() - {"seconds"}:
            np.testing.assert_array_equal(a.metrics[name], b.metrics[name], err_msg=name)


class Recorder(jv.Agent):
    """Acts at random, or always alike, and keeps the transitions that the loop hands it."""

    action: int | None = jv.static(None)

    def init(self, key, spec):
        return Recording(jv.Clock.start(), None, spec)

    def act(self, state, key, obs, mask=None):
        if self.action is not None:
            return jnp.full(self.num_envs, self.action)
        return sample_action(key, epsilon_greedy(jnp.zeros((self.num_envs, state.spec.num_actions)), 1.0, mask))

    def update(self, state, key, transition):
        return state.replace(clock=state.clock.tick(transition.done), last=transition), {}


class Recording(jv.AgentState):
    last: jv.Transition
    spec: jv.Spec = jv.static(None)


def transitions(env, steps, num_envs=1, action=None):
    """What an agent is handed in its first `steps` steps, [steps, envs]."""
    agent = Recorder(num_envs=num_envs, action=action)

    def one(state, _):
        state = core.one_step(agent, env, state)
        return state.replace(agent=state.agent.replace(last=None)), state.agent.last

    with env.open(num_envs, 0) if env.on_host else contextlib.nullcontext() as link:
        state = core.begin(agent, env.spec, KEY, link.timestep) if link else core.start(agent, env, KEY)
        seen = jax.device_get(jax.lax.scan(one, state, length=steps)[1])
        if link:
            link.check()
    return seen
