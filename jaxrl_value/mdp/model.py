"""The one finite model, which feeds both the solvers and the table-driven environment."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl_value.errors import InputError, check_count, unknown
from jaxrl_value.mdp import checks, convert, matrices
from jaxrl_value.mdp.layout import Grid
from jaxrl_value.mdp.precision import is_traced

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class MDP:
    """A finite Markov decision process, as K outcomes for each of S states and A actions.

    Build one with a `from_` constructor, which checks it. Each of them takes the keywords of `from_outcomes`.
    An ending belongs to an outcome: its reward is paid, and nothing follows it. Padding has probability 0.
    """

    next_state: np.ndarray  # int32 [S, A, K]
    probability: np.ndarray  # [S, A, K]
    reward: np.ndarray  # [S, A, K]
    terminal: np.ndarray  # bool [S, A, K]
    legal: np.ndarray  # bool [S, A]; an illegal action stays in place and pays nothing
    start: np.ndarray  # [S] probabilities
    name: str = dataclasses.field(default="MDP", metadata=_STATIC)
    max_steps: int | None = dataclasses.field(default=None, metadata=_STATIC)  # as an environment only
    state_names: tuple[str, ...] | None = dataclasses.field(default=None, metadata=_STATIC)
    action_names: tuple[str, ...] | None = dataclasses.field(default=None, metadata=_STATIC)
    grid: Grid | None = dataclasses.field(default=None, metadata=_STATIC)

    @property
    def num_states(self) -> int:
        return self.next_state.shape[-3]

    @property
    def num_actions(self) -> int:
        return self.next_state.shape[-2]

    def __repr__(self) -> str:
        return f"MDP({self.name!r}, states × actions × outcomes = {np.shape(self.next_state)})"

    def replace(self, **changes: Any) -> "MDP":
        """A copy with other fields, which may be traced. Only a concrete `start` is checked, as in `starting_at`."""
        mdp = dataclasses.replace(self, **changes)
        if "start" in changes and not is_traced(mdp.start) and np.ndim(mdp.start) < 2:
            mdp = mdp.starting_at(mdp.start)
        if (
            "reward" in changes
            and not is_traced(mdp.reward)
            and (checks.numbers("reward", mdp.reward) == -np.inf).any()
        ):
            mdp = bar_actions(mdp)
        return mdp

    def starting_at(self, start: Any) -> "MDP":
        """A copy whose episodes start in the state of this name, or else of this number."""
        start = str(start) if str(start) in (self.state_names or ()) else start
        return dataclasses.replace(self, start=_start_distribution(start, self.num_states, self.state_names))

    def state_name(self, state: int) -> str:
        return self.state_names[state] if self.state_names else str(state)

    def action_name(self, action: int) -> str:
        return self.action_names[action] if self.action_names else str(action)

    def finished(self) -> np.ndarray:
        """The states, such as goals, in which every action stays, pays nothing and ends, [S]."""
        stays = self.next_state == np.arange(self.num_states)[:, None, None]
        matters = (self.probability > 0) & self.legal[..., None]
        return ((stays & self.terminal & (self.reward == 0)) | ~matters).all((1, 2))

    def place(self, state: int, action: int | None = None) -> str:
        """How an error message points to a state, or to an action in it."""
        text = f"State {self.state_names[state]!r}" if self.state_names else f"State {state}"
        if action is None:
            return text
        return f"{text}, action {self.action_names[action]!r}" if self.action_names else f"{text}, action {action}"

    @classmethod
    def from_outcomes(
        cls,
        next_state: Any,
        probability: Any,
        reward: Any,
        terminal: Any = False,
        *,
        legal: Any = None,
        start: Any = 0,
        name: str = "MDP",
        max_steps: int | None = None,
        state_names: Sequence[str] | None = None,
        action_names: Sequence[str] | None = None,
        grid: Grid | None = None,
    ) -> "MDP":
        """A model from [S, A, K] arrays. All but `next_state` may leave out trailing axes.

        `legal` is an [S, A] mask, and a reward of -inf also makes its action illegal. What the arrays hold for an
        illegal action is ignored.
        `start` is a state, by number or name, or [S] probabilities.
        """
        checks.check_concrete(next_state, probability, reward, terminal, legal, start)
        next_state = checks.numbers("next_state", next_state)
        if next_state.ndim != 3:
            raise InputError(f"next_state must have shape [states, actions, outcomes], not {next_state.shape}.")
        shape = next_state.shape
        checks.check_size(*shape)
        if max_steps is not None:
            check_count("max_steps", max_steps)
        state_names = checks.names("state_names", state_names, shape[0])
        draft = cls(
            next_state=next_state,
            probability=checks.own(checks.numbers("probability", probability, shape), np.float64),
            reward=checks.own(checks.numbers("reward", reward, shape), np.float64),
            terminal=checks.own(checks.mask("terminal", terminal, shape), bool),
            legal=checks.own(checks.legal_mask(True if legal is None else legal, shape[:2]), bool),
            start=_start_distribution(start, shape[0], state_names),
            name=name,
            max_steps=max_steps,
            state_names=state_names,
            action_names=checks.names("action_names", action_names, shape[1]),
            grid=grid,
        )
        return _finish(draft)

    @classmethod
    def from_arrays(
        cls, P: Any, R: Any, *, terminal: Any = False, action_first: bool | None = None, **options: Any
    ) -> "MDP":
        """A model from dense arrays: P is [S, A, S'], and R is [S], [S, A] or [S, A, S'].

        `terminal` marks the states whose entry ends an episode, by their numbers or as an [S] mask, or the transitions
        that do, [S, A, S']. With `action_first`, arrays of three axes are pymdptoolbox's [A, S, S'], or lists of an
        [S, S'] matrix per action.
        """
        checks.check_concrete(P, R, terminal)
        return cls.from_outcomes(*matrices.from_arrays(P, R, terminal, action_first), **options)

    @classmethod
    def from_sparse(
        cls, P: Any, R: Any, *, terminal: Any = False, s_indices: Any = None, a_indices: Any = None, **options: Any
    ) -> "MDP":
        """A model from SciPy matrices: P is one [S, S'] matrix per action, or one with a row per state × A + action.

        R is [S], [S, A], or laid out like P. `terminal` marks the states whose entry ends an episode, by their numbers
        or as an [S] mask. With QuantEcon's `s_indices` and `a_indices`, row i of P and entry i of R are those of that
        state and action, and a pair that is not listed is illegal.
        """
        checks.check_concrete(P, R, terminal, s_indices, a_indices)
        if s_indices is not None or a_indices is not None:
            P, R = matrices.spread_pairs(P, R, s_indices, a_indices)
        return cls.from_outcomes(*matrices.from_sparse(P, R, terminal), **options)

    @classmethod
    def from_function(cls, step: Callable[..., Any], num_states: int, num_actions: int, **options: Any) -> "MDP":
        """A model from `step(state, action) -> (next_state, probability, reward, terminal)`, each [K], in JAX.

        It runs in float64, whatever your JAX settings are.
        """
        outcomes, rounded = convert.from_function(step, num_states, num_actions)
        mdp = cls.from_outcomes(*outcomes, **options)
        # By that type the solvers know to allow for the rounding of probabilities and rewards.
        return mdp.replace(probability=mdp.probability.astype(np.float32)) if rounded else mdp

    @classmethod
    def from_gymnasium(cls, env: Any, **options: Any) -> "MDP":
        """A model from a Gymnasium environment that has a `P` table, or from such a table itself."""
        core = getattr(env, "unwrapped", env)
        if getattr(core, "fickle_passenger", False):
            raise InputError("Taxi with fickle_passenger has no exact model: its table leaves out the change of mind.")
        outcomes, legal = convert.from_table(getattr(core, "P", core))
        found: dict[str, Any] = {"legal": legal, "start": getattr(core, "initial_state_distrib", 0)}
        if spec := getattr(env, "spec", None):
            found |= {"name": spec.id, "max_steps": spec.max_episode_steps}
        return cls.from_outcomes(*outcomes, **found | options)

    @classmethod
    def from_csv(cls, path: str | os.PathLike[str], **options: Any) -> "MDP":
        """A model from a CSV file with the columns state, action, next_state, probability, reward and terminal."""
        from jaxrl_value.mdp.csv_model import read_transitions

        outcomes, found = read_transitions(Path(path))
        start = options.pop("start", None)
        mdp = cls.from_outcomes(*outcomes, **found | options)
        return mdp if start is None else mdp.starting_at(start)


def bar_actions(mdp: MDP) -> MDP:
    """`mdp` with its rewards of -inf made illegal actions. As padding beside real outcomes, they bar nothing."""
    shape = mdp.next_state.shape
    reward = checks.numbers("reward", mdp.reward, shape)
    possible = checks.numbers("probability", mdp.probability, shape) > 0
    barred = reward == -np.inf
    legal = checks.legal_mask(mdp.legal, shape[:2]) & ~(barred & (possible | ~possible.any(-1, keepdims=True))).any(-1)
    if not is_traced(legal):
        _check_choice(legal, mdp)
    return dataclasses.replace(mdp, reward=reward.__array_namespace__().where(barred, 0, reward), legal=legal)


def _check_choice(legal: np.ndarray, mdp: MDP) -> None:
    checks.refuse(~legal.any(axis=1), legal, mdp.place, "it has no legal action")


def _finish(draft: MDP) -> MDP:
    """Check a model whose arrays are our own copies, and make its illegal actions harmless."""
    possible = draft.probability > 0
    if np.isneginf(draft.reward).any():
        draft = bar_actions(draft)
    _check_choice(draft.legal, draft)
    illegal = np.nonzero(~draft.legal)
    draft.probability[illegal] = np.arange(draft.probability.shape[2]) == 0
    draft.reward[illegal], draft.terminal[illegal] = 0, False
    checks.normalize(draft.probability, draft.place)
    checks.check_rewards(draft.reward, draft.place)
    next_state = checks.successors(draft.next_state, possible & draft.legal[..., None], draft.place)
    next_state[illegal] = illegal[0][:, None]
    return draft.replace(next_state=next_state)


def _start_distribution(start: Any, num_states: int, state_names: tuple[str, ...] | None) -> np.ndarray:
    if isinstance(start, str):
        if start not in (state_names or ()):
            raise unknown("start state", start, state_names or ())
        start = (state_names or ()).index(start)
    array = checks.numbers("start", start)
    if array.ndim == 0:
        check_count("start", array.item(), 0, num_states - 1)
        array = np.arange(num_states) == array
    if array.shape != (num_states,):
        raise InputError(f"start must be a state or {num_states:,} probabilities, not an array of shape {array.shape}.")
    distribution = array.astype(np.float64)
    checks.normalize(distribution, lambda *_: "start")
    return distribution
