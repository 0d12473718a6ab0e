"""What the wrappers and subclasses of a Gymnasium environment do to its table."""

import copy
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers

from jaxrl_value.errors import InputError
from jaxrl_value.mdp.outcomes import Stored

_RESETS, _STEPS = 200, 3_000  # with which a subclass is tried

# Their steps and resets leave the table as it is. A one-hot observation still shows its state's number.
_HARMLESS = (
    gymnasium.Wrapper,
    wrappers.FlattenObservation,
    wrappers.HumanRendering,
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.RecordEpisodeStatistics,
    wrappers.RecordVideo,
    wrappers.RenderCollection,
    wrappers.TimeLimit,
)


def apply_wrappers(env: Any, reward: np.ndarray) -> tuple[np.ndarray, int | None]:
    """The rewards as `env` pays them, and its time limit. A wrapper whose effect no table can show is refused."""
    if not isinstance(env, gymnasium.Wrapper):
        return reward, None
    wrapper: Any = env
    reward, limit = apply_wrappers(wrapper.env, reward)
    if _acts_as(wrapper, wrappers.TransformReward):
        return _transform(wrapper, reward), limit
    if not any(_acts_as(wrapper, kind) for kind in _HARMLESS):
        raise _refusal(wrapper, "may change rewards, actions, observations or endings")
    if isinstance(env, wrappers.TimeLimit):
        limit = min(wrapper._max_episode_steps, limit or wrapper._max_episode_steps)
    return reward, limit


def check_subclass(core: Any, stored: Stored, start: Any) -> None:
    """Refuse an environment whose own `step` or `reset`, in place of an inherited one, is seen to leave its table.

    The state is the attribute `s`, as in Gymnasium's own. With no `start`, any first state will do.
    """
    classes = [kind for kind in type(core).__mro__ if kind is not gymnasium.Env]
    if not any(sum(hook in vars(kind) for kind in classes) > 1 for hook in ("step", "reset")):
        return
    try:
        env = copy.deepcopy(core, {id(core.P): core.P})
    except TypeError:  # it holds a window or a file
        env = copy.copy(core)
    vars(env)["render_mode"] = None
    env.reset(seed=0)
    if not hasattr(env, "s"):
        return

    def refusal(problem: str) -> InputError:
        return InputError(
            f"{type(core).__name__}'s own {problem}. Put the change in P and initial_state_distrib, or pass the "
            "table env.P, with start=, for the model without it."
        )

    if env.P is not core.P and env.P != core.P:
        raise refusal("reset makes another table P")
    if start is not None:
        seen, due = np.zeros(len(start)), _RESETS * np.asarray(start)
        for _ in range(_RESETS):
            env.reset()
            seen[env.s] += 1
        if seen[due == 0].any() or (abs(seen - due) > 6 * np.sqrt(due) + 6).any():
            raise refusal("reset does not start episodes as initial_state_distrib says")
    outcomes = stored.padded().columns
    possible = outcomes.probability > 0
    entered = np.union1d(outcomes.next_state[possible & (outcomes.terminal == 0)], [env.s])
    pairs = np.argwhere(possible.any(-1) & np.isin(np.arange(len(possible)), entered)[:, None])
    over = (~possible | (outcomes.terminal != 0) & (outcomes.next_state == np.indices(possible.shape)[0])).all((1, 2))
    pairs = np.random.default_rng(0).permutation(pairs[~over[pairs[:, 0]]])
    for state, action in np.resize(pairs, (_STEPS if len(pairs) else 0, 2)).tolist():
        env.reset()
        env.s = state
        _, reward, ended, *_ = env.step(action)
        successor, chance, paid, ends = (table[state, action] for table in outcomes)
        if not ((chance > 0) & (successor == env.s) & (abs(paid - reward) <= 1e-6 * abs(paid)) & (ends == ended)).any():
            raise refusal(
                f"step went from state {state} by action {action} to {env.s}, with the reward {reward} and "
                f"terminated={ended}, which the table P does not show"
            )


def _acts_as(wrapper: Any, kind: type) -> bool:
    hooks = [hook for hook in ("step", "reset", "reward", "observation") if hasattr(kind, hook)]
    return isinstance(wrapper, kind) and all(getattr(type(wrapper), hook) is getattr(kind, hook) for hook in hooks)


def _transform(wrapper: Any, reward: np.ndarray) -> np.ndarray:
    values, index = np.unique(reward, return_inverse=True)
    paid, again = (np.array([wrapper.reward(value) for value in values.tolist()]) for _ in range(2))
    if not np.array_equal(paid, again, equal_nan=True):
        raise _refusal(wrapper, "turns one reward into different ones")
    return paid[index]


def _refusal(wrapper: Any, reason: str) -> InputError:
    return InputError(
        f"The wrapper {type(wrapper).__name__} {reason}, which the table P does not show. "
        "Pass env.unwrapped for the model without it, and give other rewards with mdp.replace(reward=...)."
    )
