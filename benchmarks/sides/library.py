"""Our side, through the public API."""

import functools
import tempfile
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxrl_value as jv
from benchmarks.sides.exchange import report_values, save_model
from benchmarks.sides.replay_loop import replay_trial
from benchmarks.worker import Settings, Trial, serve
from jaxrl_value.cli.main import app
from jaxrl_value.mdp.catalog import make_model

PACKAGES = ["jax", "flax", "optax", "gymnax", "gymnasium"]
UNJUDGED = {"eval_points": 1, "eval_episodes": 1}  # the other sides evaluate nothing while they train


def tabular(s: Settings) -> Trial:
    agent = jv.QLearning(**_fields(s, "epsilon"))
    return _training(s, agent, jv.make_env("FrozenLake-v1"), s.num_envs)


def table(s: Settings) -> Trial:
    env, fields = jv.make_env(s.env, **s.options, max_steps=s.max_steps), _fields(s, "epsilon")
    if hasattr(env, "mdp"):
        save_model(s, env.mdp)
    if s.interface != "command":
        return _training(s, jv.make_agent(s.agent, env, **fields), env, s.num_envs)

    def command(steps: int) -> None:
        """In this process, as the other sides' imports are not timed either."""
        words = ["train", s.agent, s.env, f"--seeds={s.seeds}", f"--env-set=max_steps={s.max_steps}"]
        words += [f"--set={name}={x}" for name, x in (fields | {"total_steps": steps}).items()]
        app([*words, *(f"--env-set={name}={x}" for name, x in s.options.items())], standalone_mode=False)

    return Trial(s.seeds * s.total_steps, lambda: command(s.total_steps), lambda _: {}, lambda: command(s.num_envs))


def dqn(s: Settings, variant: Callable[[jv.DQN], jv.DQN] = lambda agent: agent) -> Trial:
    agent = jv.DQN(
        network=jv.NatureCNN() if s.hidden is None else jv.MLP(tuple(s.hidden)),
        value=jv.Scalar(huber=s.huber),
        replay=jv.UniformReplay(s.capacity),
        optimizer=optax.adam,
        epsilon=_epsilon(s),
        reward_clip=1.0 if s.hidden is None else None,
        **_fields(s, "batch_size", "updates_per_step", "warmup_steps", "target_period", "max_grad_norm"),
    )
    return _training(s, variant(agent), jv.make_env(s.env), s.warmup_steps + 8 * s.num_envs)


def pqn(s: Settings, **layers: Any) -> Trial:
    agent = jv.PQN(
        **layers or {"network": jv.ConvNet()},
        optimizer=optax.radam,
        epsilon=_epsilon(s),
        **_fields(s, "rollout_steps", "minibatches", "epochs", "trace_decay", "max_grad_norm"),
    )
    return _training(s, agent, jv.make_env(s.env), s.num_envs * s.rollout_steps)


def pqn_rnn(s: Settings) -> Trial:
    return pqn(s, network=jv.MLP((s.width,), layer_norm=True), memory=jv.GRU(s.width))


def time_to_solve(s: Settings) -> Trial:
    env = jv.make_env(s.env)
    agent = jv.make_agent("pqn", env)
    return replace(_training(s, agent, env, agent.num_envs * agent.rollout_steps), work=s.seeds)


def solve(s: Settings) -> Trial:
    options = dict(s.options)
    if side := options.pop("side", None):  # an open square, from one corner to the other
        options["desc"] = ["S".ljust(side, "."), *["." * side] * (side - 2), "G".rjust(side, ".")]
    mdp = make_model(s.model, **options)
    save_model(s, mdp)
    return _solving(s, mdp)


def _solving(s: Settings, mdp: Any) -> Trial:
    return Trial(mdp.num_states, lambda: jv.solve(mdp, gamma=s.gamma, tol=s.tol), lambda best: report_values(s, best.v))


def family(s: Settings) -> Trial:
    from benchmarks.families import build

    pairs = build(s.family, s.states, s.seed)
    return _solving(s, jv.MDP.from_sparse(pairs.P, pairs.R, s_indices=pairs.states, a_indices=pairs.actions))


def computed(s: Settings) -> Trial:
    """Building the model takes a sweep of its own, so it is timed too."""
    from benchmarks.families import DEMAND, ORDERS, shop

    def step(stock: jax.Array, order: jax.Array) -> tuple[Any, ...]:
        following, reward = shop(jnp, s.states, stock, order, jnp.arange(len(DEMAND)))
        return following, DEMAND, reward, False

    def run() -> np.ndarray:
        return jv.solve(jv.MDP.from_function(step, s.states, ORDERS), gamma=s.gamma, tol=s.tol).v

    return Trial(s.states, run, lambda v: report_values(s, v))


def replay(s: Settings) -> Trial:
    buffer = jv.PrioritizedReplay(s.capacity)

    def add(ring: Any, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any) -> Any:
        return buffer.add(ring, jv.Transition(obs, action, reward, next_obs, done, done))

    return replay_trial(
        s,
        buffer.init(jv.Spec.of(jnp.zeros(s.obs_size), 2), s.num_envs),
        add,
        lambda ring, key: buffer.sample(ring, key, s.batch_size),
        lambda ring, batch, errors: buffer.reprioritize(ring, batch.index, errors),
    )


def _fields(s: Settings, *names: str) -> dict[str, Any]:
    return {name: getattr(s, name) for name in ("learning_rate", "gamma", "num_envs", "total_steps", *names)}


def _epsilon(s: Settings) -> Any:
    return jv.Linear(s.epsilon_start, s.epsilon_end, fraction=s.epsilon_fraction)


def _lasting(agent: Any, steps: int) -> Any:
    """`train` refuses a target period that a run never reaches, except the default, which is longer than ours."""
    if isinstance(agent, jv.DQN):
        updates = (steps - agent.warmup_steps) // agent.num_envs * agent.updates_per_step
        agent = replace(agent, target_period=jv.DQN.target_period) if int(updates) <= agent.target_period else agent
    return replace(agent, total_steps=steps)


def _in_own_jit(s: Settings, agent: Any, env: Any) -> Trial:
    """As the manual has a user write it: `init` and `train_step` under `vmap`."""

    def one(key: jax.Array) -> Any:
        state, metrics = jv.train_step(agent, env, jv.init(agent, env, key), s.total_steps // s.num_envs)
        return agent.policy(state.agent), metrics

    keys = jax.random.split(jax.random.key(0), s.seeds) if s.seeds > 1 else jax.random.key(0)
    compiled = functools.cache(lambda: jax.jit(jax.vmap(one) if s.seeds > 1 else one).lower(keys).compile())
    return Trial(s.seeds * s.total_steps, lambda: jax.block_until_ready(compiled()(keys)), lambda _: {}, compiled)


def _training(s: Settings, agent: Any, env: Any, warm_up_steps: int) -> Trial:
    """A run's length is not compiled in, so a short one serves as the warm-up."""
    seeds = [getattr(s, "first_seed", 0) + i for i in range(s.seeds)]
    record = getattr(s, "record", False)
    if getattr(s, "interface", None) == "jit":
        return _in_own_jit(s, agent, env)

    def train(agent: Any) -> Any:
        out = tempfile.mkdtemp(dir=s.scratch) if record else None  # a used folder would resume, not train
        return jv.train(agent, env, seeds=seeds, out=out, progress=record, **{} if record else UNJUDGED)

    def inspect(runs: Any) -> dict[str, Any]:
        scores = np.mean(runs.evaluate(episodes=s.episodes), axis=1).tolist() if s.episodes else []
        updates = int(runs.metrics["updates"][0, -1]) if "updates" in runs.metrics else None
        return {"updates": updates, "scores": scores}

    agent, short = (_lasting(agent, steps) for steps in (agent.total_steps, warm_up_steps))
    return Trial(s.seeds * agent.total_steps, lambda: train(agent), inspect, lambda: train(short))


if __name__ == "__main__":
    serve(
        PACKAGES,
        tabular=tabular,
        table=table,
        dqn=dqn,
        pqn=pqn,
        pqn_rnn=pqn_rnn,
        time_to_solve=time_to_solve,
        solve=solve,
        family=family,
        computed=computed,
        replay=replay,
    )
