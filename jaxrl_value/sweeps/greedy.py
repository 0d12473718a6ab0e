"""Greedy episodes for scores and learning curves: how many to play, when, and the playing.

The amounts follow from a rough model of the cost, never from a clock, so that a command gives the same numbers again.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_value.backend.devices import local_devices, on_cpu
from jaxrl_value.backend.layout import Layout
from jaxrl_value.backend.random import fold_in, key_of, split
from jaxrl_value.backend.trees import shapes
from jaxrl_value.envs.base import Env
from jaxrl_value.envs.host import HostEnv
from jaxrl_value.experiments.fingerprints import equations
from jaxrl_value.experiments.plan import Setting
from jaxrl_value.loop import evaluation
from jaxrl_value.networks.policies import Policy, TablePolicy

_CURVE_SHARE, _SCORE_SHARE = 0.025, 0.008  # of the training's cost
_FEWEST, _MOST = 32, 4096  # episodes of a score
_NOISY = 0.02  # a score whose standard error is above this share of it gets four times the budget
_SHORTEST_BUDGET = {False: 25_000, True: 5_000}  # steps for a score, in JAX and on the host
_SHORTEST_CAP = 20_000  # steps; on the host, a score never takes much more than this or half of the training
_BEST_POINTS = 20
_ASSUMED_LIMIT = 1_000  # a point of a default curve is left out if an env without a limit takes longer
_FOR_SCORES, _FOR_CURVES = 2**31 + 1, 2**31 + 2  # the first words of their keys; training's is 0


class Amount(NamedTuple):
    """At least `fewest` episodes of up to `horizon` steps, and up to `most` while `budget` steps last."""

    fewest: Any
    most: Any
    horizon: Any
    budget: Any = 0.0
    budget_if_noisy: Any = 0.0
    cap: Any = math.inf  # steps after which even `fewest` gives way


class ReturnSums(NamedTuple):
    """Sums over episodes, of their returns less the first one, so that equal returns have an exact mean."""

    episodes: Any
    first: Any
    total: Any
    squares: Any
    steps: Any
    unfinished: Any

    @classmethod
    def empty(cls) -> "ReturnSums":
        return cls(np.int32(0), zero := np.float32(0), zero, zero, zero, np.False_)

    def add(self, played: evaluation.Played, most: Any) -> "ReturnSums":
        counted = self.episodes + np.arange(len(played.returns), dtype=np.int32) < most
        first = jnp.where(self.episodes == 0, played.returns[0], self.first)
        rest = jnp.where(counted, played.returns - first, 0)
        steps = jnp.float32(played.steps + 2) * len(counted)  # a reset costs about two steps
        totals = self.total + rest.sum(), self.squares + (rest**2).sum(), self.steps + steps
        return ReturnSums(
            self.episodes + counted.sum(dtype=jnp.int32), first, *totals, self.unfinished | played.unfinished.any()
        )

    @property
    def mean(self) -> Any:
        return self.first + self.total / self.episodes

    @property
    def squared_error(self) -> Any:
        """Of the mean."""
        return abs(self.squares - self.total**2 / self.episodes) / self.episodes / (self.episodes - 1)

    def wants_more(self, amount: Amount) -> Any:
        budget = jnp.where(self.squared_error > (_NOISY * self.mean) ** 2, amount.budget_if_noisy, amount.budget)
        endless = self.unfinished & (amount.fewest < amount.most)  # such episodes are too dear to repeat unasked
        return (
            ((self.episodes < amount.fewest) | ((self.episodes < amount.most) & (self.steps < budget)))
            & ~endless
            & (self.steps < amount.cap)
        )


class Player:
    """Plays the policies of one group of runs, each in its own environment."""

    def __init__(self, settings: Sequence[Setting], seeds: Sequence[int], policy: Policy, size: int = 0) -> None:
        """`policy` has the shapes of one run's. `size` is that of the largest group that shares the program."""
        self._settings, self._seeds, self._size = settings, seeds, max(size, len(seeds))
        self._policy, self._setting = policy, settings[0]
        env, agent = self._setting.env, self._setting.agent
        self._width = min(agent.num_envs, evaluation.HOST_ENVS) if env.on_host else 16 if on_cpu() else 256

    @functools.cached_property
    def points(self) -> set[int]:
        """The steps at which the curve has a point, the last log point aside."""
        log_steps, asked = self._setting.log_steps, self._setting.evaluation
        count = asked.points or (_BEST_POINTS if asked.keep == "best" else 1 + self._affordable_points())
        count = min(count, len(log_steps))
        return {log_steps[len(log_steps) * point // count - 1] for point in range(1, count)}

    def curve_point(self, policies: Policy) -> np.ndarray:
        """Each run's mean return. A run plays the same episodes at every point."""
        amount = self._curve_amount()
        sums = self._play(policies, _FOR_CURVES, amount)
        return np.where(sums.unfinished & (amount.horizon < self._horizon), np.nan, sums.mean).astype(np.float32)

    def scores(self, policies: Policy) -> dict[str, np.ndarray]:
        if episodes := self._setting.evaluation.episodes:
            amount = Amount(episodes, episodes, self._horizon)
        else:
            budget = max(
                _SCORE_SHARE * self._training_cost / self._step_cost, _SHORTEST_BUDGET[self._setting.env.on_host]
            )
            cap = max(self._setting.agent.total_steps / 2, _SHORTEST_CAP) if self._setting.env.on_host else math.inf
            amount = Amount(_FEWEST, _MOST, self._horizon, budget, 4 * budget, cap)
        sums = self._play(policies, _FOR_SCORES, amount)
        with np.errstate(invalid="ignore", divide="ignore"):
            return {"score": sums.mean, "episodes": sums.episodes, "standard_error": np.sqrt(sums.squared_error)}

    @property
    def _horizon(self) -> int:
        return self._setting.env.spec.max_steps or evaluation.LONGEST

    def _curve_amount(self) -> Amount:
        asked, limit = self._setting.evaluation, self._setting.env.spec.max_steps or _ASSUMED_LIMIT
        fewest = max(self._width, _FEWEST if asked.keep == "best" else 4)
        budget = fewest * limit / 4  # short episodes are cheap, so more of them are played
        return Amount(fewest, 256, self._horizon if asked.points or asked.keep == "best" else limit, budget, budget)

    def _affordable_points(self) -> int:
        env, amount = self._setting.env, self._curve_amount()
        if getattr(getattr(env, "vector", None), "processes", False):  # starting its processes takes seconds
            return 0
        call = 2e7 if env.on_host else 1e6 + self._weights * 4  # also nanoseconds
        steps = amount.fewest * amount.horizon
        return int(_CURVE_SHARE * self._training_cost / (call + steps * self._step_cost))

    @functools.cached_property
    def _weights(self) -> int:
        return sum(math.prod(x.shape) for x in jax.tree.leaves(self._policy))

    @functools.cached_property
    def _costs(self) -> tuple[float, float, float]:
        """In nanoseconds: a turn of the loop, one env's step, and one observation's pass through the network."""
        env = self._setting.env
        network = 0.0 if isinstance(self._policy, TablePolicy) else self._weights / 40
        if env.on_host:  # unknown, so taken to outweigh all else
            return 0.0, 1e4 + 100 * network, network
        operations, numbers = _step_size(
            *jax.tree.flatten(shapes(jax.tree.map(jnp.asarray, env.replace(origin=None))))[::-1]
        )
        if not on_cpu():  # bound by launching kernels, up to thousands of envs
            return 2e4 + 50 * operations, numbers / 1e3, network / 300
        return 500 + 3 * operations, 0.1 * numbers, network

    @property
    def _step_cost(self) -> float:
        turn, step, network = self._costs
        return turn / self._width + step + 2 * network

    @property
    def _training_cost(self) -> float:
        (turn, step, network), agent = self._costs, self._setting.agent
        return self._setting.log_steps[-1] * (turn + agent.num_envs * (step + network * (1 + agent.learning_passes)))

    def _play(self, policies: Policy, purpose: int, amount: Amount) -> ReturnSums:
        """Sums [runs], in float64."""
        keys = np.array([(purpose, seed) for seed in self._seeds], np.uint32)
        amount = Amount(*map(np.int32, amount[:3]), *map(np.float32, amount[3:]))
        if self._setting.env.on_host:
            each = [
                self._on_host(row(policies, i), s.env, key_of(*keys[i]), amount) for i, s in enumerate(self._settings)
            ]
            return ReturnSums(*np.array(each, np.float64).T)._replace(unfinished=np.array([x.unfinished for x in each]))
        layout, numbers = self._placed
        sums = layout.rows(
            layout.run(_greedy_sums, numbers, layout.place((policies, keys)), amount, static=(self._width,))
        )
        return ReturnSums(*(x[: len(keys)].astype(bool if x.dtype == bool else np.float64) for x in sums))

    @functools.cached_property
    def _placed(self) -> tuple[Layout, Any]:
        envs = [setting.traced[1] for setting in self._settings]
        layout = Layout.of(envs, self._size, local_devices())
        return layout, layout.numbers(envs)

    def _on_host(self, policy: Policy, env: Any, key: jax.Array, amount: Amount) -> ReturnSums:
        assert isinstance(env, HostEnv)
        sums = ReturnSums.empty()
        with evaluation.host_rounds(policy, env, key, self._width, amount.horizon) as rounds:
            for played in rounds:
                sums, more = _added(sums, played, amount)
                if not more:
                    break
        return jax.device_get(sums)


def row(policies: Policy, i: int | slice) -> Policy:
    return jax.tree.map(lambda x: x[i], policies)


@jax.jit
def _added(sums: ReturnSums, played: evaluation.Played, amount: Amount) -> tuple[ReturnSums, jax.Array]:
    sums = sums.add(played, amount.most)
    return sums, sums.wants_more(amount)


def _greedy_sums(env: Env, own: Any, amount: Amount, width: int) -> ReturnSums:
    def another_round(sums: ReturnSums) -> ReturnSums:
        first, later = split(fold_in(key_of(*own[1]), sums.episodes))
        return sums.add(evaluation.play(own[0], env, later, env.reset(first, width), amount.horizon), amount.most)

    return jax.lax.while_loop(lambda sums: sums.wants_more(amount), another_round, ReturnSums.empty())


def _step_size(structure: Any, leaves: Any) -> tuple[int, int]:
    return _count_step(structure, tuple(leaves))


@functools.lru_cache(maxsize=256)
def _count_step(structure: Any, leaves: tuple[Any, ...]) -> tuple[int, int]:
    """The operations in one env's step, and the numbers that they compute."""
    env, key = jax.tree.unflatten(structure, leaves), jax.random.key(0)
    timestep = jax.eval_shape(lambda env: env.reset(key, 1), env)
    program = jax.make_jaxpr(lambda env, timestep: env.step(key, timestep, np.zeros(1, np.int32)))(env, timestep)
    counts = [(times, times * sum(x.aval.size for x in step.outvars)) for step, times in equations(program)]
    return sum(count[0] for count in counts), sum(count[1] for count in counts)
