"""The one finite model, which feeds both the solvers and the table-driven environment."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl_value.errors import InputError, check_count, check_flag, unknown
from jaxrl_value.mdp import checks, functions, labels, matrices, p_tables
from jaxrl_value.mdp.changes import changed
from jaxrl_value.mdp.computed import Computed, Program
from jaxrl_value.mdp.layout import Grid
from jaxrl_value.mdp.outcomes import Outcomes, Padded, Stored, checked, with_columns
from jaxrl_value.mdp.precision import Roundoff, is_traced, roundoff

_STATIC = {"static": True}
MOST_TABULATED = 20_000_000  # outcomes of a function that are stored unless the user says otherwise


def _column(name: str) -> Any:
    return property(lambda mdp: getattr(mdp._padded.columns, name))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class MDP:
    """A finite Markov decision process, as K outcomes for each of S states and A actions.

    Build one with a `from_` constructor, which checks it. An ending belongs to an outcome: its reward is paid, and
    nothing follows it. A model with uneven rows stores only its nonzeros, and makes the [S, A, K] arrays when they are
    read. All arrays are read-only: change them with `replace`.

    Attributes:
        next_state: The successor of each outcome, int32 [S, A, K].
        probability: The chance of each outcome, [S, A, K]. Padding has 0.
        reward: What each outcome pays, [S, A, K].
        terminal: Whether each outcome ends the episode, [S, A, K].
        outcomes: Those four as they are stored: padded, listed, or computed by a function.
        legal: The actions allowed, [S, A]. An illegal one stays in place and pays nothing.
        start: The chance that an episode starts in each state, [S].
        name: What reports call the model.
        max_steps: Its time limit as an environment, if any. The solvers do not apply it.
        state_names: A name for each state, if it has any.
        action_names: A name for each action, if it has any.
        grid: The map on which its states lie, if any.
        roundoff: What float32 took from its numbers before it was built, if anything. Error bounds allow for it.
        num_states: S.
        num_actions: A.

    Example:
        >>> mdp = jv.make_env("FrozenLake-v1").mdp
        >>> mdp.num_states, mdp.num_actions, mdp.next_state.shape
        (16, 4, (16, 4, 3))
    """

    outcomes: Stored | Computed
    legal: np.ndarray
    start: np.ndarray
    name: str = dataclasses.field(default="MDP", metadata=_STATIC)
    max_steps: int | None = dataclasses.field(default=None, metadata=_STATIC)
    state_names: tuple[str, ...] | None = dataclasses.field(default=None, metadata=_STATIC)
    action_names: tuple[str, ...] | None = dataclasses.field(default=None, metadata=_STATIC)
    grid: Grid | None = dataclasses.field(default=None, metadata=_STATIC)
    roundoff: Roundoff | None = None

    next_state, probability, reward, terminal = map(_column, Outcomes._fields)

    @functools.cached_property
    def _padded(self) -> Padded:
        outcomes = self.outcomes
        return outcomes if isinstance(outcomes, Padded) else checks.sealed(outcomes.padded())

    @property
    def num_states(self) -> int:
        return self.outcomes.pairs[0]

    @property
    def num_actions(self) -> int:
        return self.outcomes.pairs[1]

    def __repr__(self) -> str:
        return f"MDP({self.name!r}, states × actions × outcomes = {(*self.outcomes.pairs, self.outcomes.width)})"

    def replace(self, **changes: Any) -> "MDP":
        """A copy with other fields, which may be traced.

        Args:
            **changes: New values of any attributes. `reward` may be [S], [S, A] or [S, A, K], and -inf in it bars an
                action. A concrete `start` is read as in `starting_at`.

        Example:
            >>> mdp = jv.make_env("TwoCell").mdp
            >>> jv.solve(mdp.replace(reward=3 * mdp.reward), gamma=0.5).v.round(3)
            array([4., 2.])
        """
        arrays = {name: changes.pop(name) for name in (*Outcomes._fields, "legal", "start") if name in changes}
        mdp = dataclasses.replace(self, **changes)
        axes = ("state", mdp.state_names), ("action", mdp.action_names)
        arrays = {name: labels.aligned(name, x, *axes) for name, x in arrays.items()}
        if "start" in arrays:
            start = arrays.pop("start")
            is_read = not is_traced(start) and np.ndim(start) < 2
            mdp = mdp.starting_at(start) if is_read else dataclasses.replace(mdp, start=start)
        if not arrays:
            return mdp
        outcomes, legal = changed(mdp.outcomes, mdp.legal, arrays, mdp.place)
        return dataclasses.replace(mdp, outcomes=outcomes, legal=legal)

    def starting_at(self, start: Any) -> "MDP":
        """A copy whose episodes start elsewhere.

        Args:
            start: A state's name, or else its number, or [S] probabilities.

        Example:
            >>> mdp = jv.make_env("TwoCell").mdp
            >>> mdp.starting_at("L2").start
            array([0., 1.])
        """
        start = str(start) if str(start) in (self.state_names or ()) else start
        return dataclasses.replace(self, start=_start_distribution(start, self.num_states, self.state_names))

    def state_name(self, state: int) -> str:
        """The name of a state, or its number as text.

        Args:
            state: Its number.

        Example:
            >>> jv.make_env("TwoCell").mdp.state_name(1)
            'L2'
        """
        return self.state_names[state] if self.state_names else str(state)

    def action_name(self, action: int) -> str:
        """The name of an action, or its number as text.

        Args:
            action: Its number.

        Example:
            >>> jv.make_env("TwoCell").mdp.action_name(1)
            'right'
        """
        return self.action_names[action] if self.action_names else str(action)

    def finished(self) -> np.ndarray:
        """The states, such as goals, in which every action stays, pays nothing and ends, as an [S] mask.

        Example:
            >>> np.flatnonzero(jv.make_env("FrozenLake-v1").mdp.finished()).tolist()
            [5, 7, 11, 12, 15]
        """
        here = np.arange(self.num_states)[:, None]
        acts = self.outcomes.expect(lambda o, here: (o.next_state != here) | ~o.terminal | (o.reward != 0), here)
        return ~((acts > 0) & self.legal).any(1)

    def place(self, state: int, action: int | None = None) -> str:
        """How an error message points to a state, or to an action in it.

        Args:
            state: The state's number.
            action: The action's number, if one is meant.

        Example:
            >>> print(jv.make_env("TwoCell").mdp.place(0, 1))
            State 'L1', action 'right'
        """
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
        start: Any = None,
        name: str = "MDP",
        max_steps: int | None = None,
        state_names: Sequence[str] | None = None,
        action_names: Sequence[str] | None = None,
        grid: Grid | None = None,
    ) -> "MDP":
        """A model from [S, A, K] arrays. All but `next_state` may leave out trailing axes.

        Args:
            next_state: The successor of each outcome. Repeated ones add up.
            probability: The chance of each outcome. Pad with 0.
            reward: What each outcome pays. A reward of -inf makes its action illegal.
            terminal: Whether each outcome ends the episode.
            legal: An [S, A] mask of the actions allowed. What the arrays hold for the others is ignored.
            start: A state, by number or name, or [S] probabilities. By default, the first state.
            name: What reports call the model.
            max_steps: Its time limit as an environment.
            state_names: A different name for each state.
            action_names: A different name for each action.
            grid: The map on which the states lie, for plots.

        Example:
            >>> coin = jv.MDP.from_outcomes([[[0, 0]]], 0.5, [[[1, 0]]], [[[False, True]]])  # paid until tails
            >>> jv.solve(coin, gamma=1).v.round(3)
            array([1.])
        """
        checks.check_concrete(next_state, probability, reward, terminal, legal, start)
        state_names, action_names = checks.names("state_names", state_names), checks.names("action_names", action_names)
        axes = ("state", state_names), ("action", action_names)
        next_state = checks.numbers("next_state", labels.aligned("next_state", next_state, *axes))
        probability, reward = labels.aligned("probability", probability, *axes), labels.aligned("reward", reward, *axes)
        terminal = False if terminal is None else labels.aligned("terminal", terminal, *axes)
        if next_state.ndim != 3:
            raise InputError(f"next_state must have shape [states, actions, outcomes], not {next_state.shape}.")
        shape = next_state.shape
        checks.check_size(shape[0], shape[1], math.prod(shape))
        chances, paid = checks.numbers("probability", probability, shape), checks.numbers("reward", reward, shape)
        outcomes = Padded(Outcomes(next_state, chances, paid, checks.mask("terminal", terminal, shape)))
        names = {"name": name, "state_names": state_names, "action_names": action_names}
        mdp = cls._of(outcomes, legal=legal, start=start, max_steps=max_steps, grid=grid, **names)
        return _built_from(mdp, probability, reward)

    @classmethod
    def _of(
        cls, given: Stored | Program, listed: Any = True, *, legal: Any = None, start: Any = None, **fields: Any
    ) -> "MDP":
        """A checked model. Only actions that are both `listed` and `legal` are allowed."""
        checks.check_concrete(legal, start)
        if stray := fields.keys() - {"name", "max_steps", "state_names", "action_names", "grid"}:
            raise TypeError(f"A model takes no keyword {min(stray)!r}.")
        if fields.get("max_steps") is not None:
            check_count("max_steps", fields["max_steps"])
        for kind, count in zip(("state_names", "action_names"), given.pairs, strict=True):
            fields[kind] = checks.names(kind, fields.get(kind), count)
        if legal is not None:
            legal = labels.aligned("legal", legal, ("state", fields["state_names"]), ("action", fields["action_names"]))
            listed = listed & checks.legal_mask(legal, given.pairs)
        legal = np.ones(given.pairs, bool) if listed is True else listed
        start = _start_distribution(start, given.pairs[0], fields["state_names"])
        draft = cls(given, legal, start, **fields)  # type: ignore[arg-type]
        outcomes: Stored | Computed
        if isinstance(given, Program):
            outcomes = Computed.of(given, legal, draft.place)
            legal = outcomes.legal
        else:
            outcomes, legal = checked(given, legal, given.pairs[0], draft.place)
        return checks.sealed(dataclasses.replace(draft, outcomes=outcomes, legal=legal))

    @classmethod
    def from_arrays(
        cls, P: Any, R: Any, *, terminal: Any = False, action_first: bool | None = None, **options: Any
    ) -> "MDP":
        """A model from dense arrays.

        Args:
            P: The transition probabilities, [S, A, S'].
            R: The rewards, [S], [S, A] or [S, A, S'].
            terminal: The states whose entry ends an episode, by their numbers or as an [S] mask, or the transitions
                that do, [S, A, S'].
            action_first: Whether arrays of three axes are pymdptoolbox's [A, S, S'], or lists of an [S, S'] matrix per
                action.
            **options: The keywords of `from_outcomes`, such as `legal`, `start` and `state_names`.

        Example:
            >>> P = [[[1, 0], [0, 1]], [[0, 1], [1, 0]]]  # stay, or switch
            >>> jv.solve(jv.MDP.from_arrays(P, R=[0, 1]), gamma=0.5).v.round(3)
            array([1., 2.])
        """
        checks.check_concrete(P, R, terminal)
        outcomes = matrices.from_arrays(*_in_order(P, R, terminal, action_first, options), action_first)
        return _built_from(cls._of(outcomes, **options), P, R)

    @classmethod
    def from_sparse(
        cls, P: Any, R: Any, *, terminal: Any = False, s_indices: Any = None, a_indices: Any = None, **options: Any
    ) -> "MDP":
        """A model from SciPy's sparse matrices.

        Args:
            P: One [S, S'] matrix per action, or one with a row per state × A + action.
            R: The rewards, [S], [S, A], or laid out like `P`.
            terminal: The states whose entry ends an episode, by their numbers or as an [S] mask.
            s_indices: As in QuantEcon, the state of each row of `P` and each entry of `R`.
            a_indices: The action of each. A pair that is not listed is illegal.
            **options: The keywords of `from_outcomes`, such as `legal`, `start` and `state_names`.

        Example:
            >>> from scipy import sparse
            >>> P = [sparse.eye_array(2), sparse.csr_array([[0, 1], [1, 0]])]  # stay, or switch
            >>> jv.solve(jv.MDP.from_sparse(P, R=[0, 1]), gamma=0.5).v.round(3)
            array([1., 2.])
        """
        checks.check_concrete(P, R, terminal, s_indices, a_indices)
        if s_indices is None and a_indices is None:
            outcomes, listed = matrices.from_sparse(*_in_order(P, R, terminal, True, options)), True
        else:
            terminal = _in_order(None, None, terminal, True, options)[2]
            outcomes, listed = matrices.from_pairs(P, R, terminal, s_indices, a_indices)
        return _built_from(cls._of(outcomes, listed, **options), P, R)

    @classmethod
    def from_function(
        cls, step: Callable[..., Any], num_states: int, num_actions: int, *, store: bool | None = None, **options: Any
    ) -> "MDP":
        """A model from a JAX function, which runs in 64 bits whatever your JAX settings are.

        Args:
            step: From a state and an action to (next_state, probability, reward, terminal), each [K] or a scalar.
            num_states: S.
            num_actions: A.
            store: Whether to keep the outcomes in memory, or to compute them anew in each sweep. By default, up to 20
                million are kept.
            **options: The keywords of `from_outcomes`, such as `legal`, `start` and `state_names`.

        Example:
            >>> def step(state, action):  # wait, or move on towards a prize in state 2
            ...     ahead = jnp.minimum(state + action, 2)
            ...     return ahead, 1.0, ahead == 2, ahead == 2
            >>> jv.solve(jv.MDP.from_function(step, num_states=3, num_actions=2), gamma=0.5).v.round(3)
            array([0.5, 1. , 1. ])
        """
        program, wide = functions.trace(step, num_states, num_actions)
        size = math.prod(program.pairs) * program.width
        if store is not None:
            check_flag("store", store)
        if size <= MOST_TABULATED if store is None else store:
            checks.check_padding(*program.pairs, program.width)
            mdp = cls.from_outcomes(*program.table(np.arange(num_states)), **options)
        else:
            mdp = cls._of(program, **options)
        off, outcomes, scale = functions.measure_roundoff(program, wide), mdp.outcomes, 1
        if off.reward_shift:
            scale = max(outcomes.means[2:]) if isinstance(outcomes, Computed) else abs(mdp.reward).max()
        return _rounded(mdp, off._replace(reward_shift=off.reward_shift / scale) if scale else Roundoff(0, 0, 1, 0))

    @classmethod
    def from_gymnasium(cls, env: Any, **options: Any) -> "MDP":
        """A model from Gymnasium's table of transitions.

        Args:
            env: An environment that has a `P` table, or the table. `TransformReward`, `ClipReward` and `TimeLimit`
                apply. Any other wrapper that may change the task is refused.
            **options: The keywords of `from_outcomes`, such as `legal`, `start` and `state_names`.

        Example:
            >>> import gymnasium
            >>> jv.MDP.from_gymnasium(gymnasium.make("FrozenLake-v1"))
            MDP('FrozenLake-v1', states × actions × outcomes = (16, 4, 3))
        """
        core = getattr(env, "unwrapped", env)
        if getattr(core, "fickle_passenger", False):
            raise InputError("Taxi with fickle_passenger has no exact model: its table leaves out the change of mind.")
        table = getattr(core, "P", core)
        outcomes, legal = p_tables.from_table(table)
        found: dict[str, Any] = {"legal": legal, "start": getattr(core, "initial_state_distrib", None)}
        if spec := getattr(env, "spec", None):
            found |= {"name": spec.id, "max_steps": spec.max_episode_steps}
        if table is not core:
            from jaxrl_value.mdp.wrappers import apply_wrappers, check_subclass

            check_subclass(core, outcomes, None if "start" in options else found["start"])
        if core is not env:
            reward, found["max_steps"] = apply_wrappers(env, outcomes.columns.reward)
            outcomes = with_columns(outcomes, reward=reward)
        outcomes = with_columns(
            outcomes, terminal=checks.mask("terminal", ends := outcomes.columns.terminal, ends.shape)
        )
        return _built_from(cls._of(outcomes, **found | options), table, (table, outcomes.columns.reward))

    @classmethod
    def from_csv(cls, path: str | os.PathLike[str], **options: Any) -> "MDP":
        """A model from a CSV file of transitions.

        Args:
            path: A file with the columns state, action, next_state, probability, reward and, optionally, terminal.
            **options: The keywords of `from_outcomes`, such as `legal`, `start` and `state_names`.

        Example:
            >>> import pathlib, tempfile
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     path = pathlib.Path(folder, "machine.csv")
            ...     _ = path.write_text("state,action,next_state,p,reward\\nnew,run,worn,1,9\\nworn,fix,new,1,-3")
            ...     mdp = jv.MDP.from_csv(path)
            >>> mdp.state_names, mdp.action_names
            (('new', 'worn'), ('run', 'fix'))
        """
        from jaxrl_value.mdp.csv_model import read_transitions

        outcomes, found = read_transitions(Path(path))
        start = options.pop("start", None)
        mdp = cls._of(outcomes, **found | options)
        return mdp if start is None else mdp.starting_at(start)


def _in_order(P: Any, R: Any, terminal: Any, action_first: Any, options: dict[str, Any]) -> tuple[Any, Any, Any]:
    """`P`, `R` and `terminal`, with whatever has labels in the order of the names among `options`."""
    options.update({key: checks.names(key, options.get(key)) for key in ("state_names", "action_names")})
    states, actions = ("state", options["state_names"]), ("action", options["action_names"])

    def aligned(name: str, value: Any) -> Any:
        by_action = action_first is True and isinstance(value, list | tuple) and value and np.ndim(value[0]) == 2
        return labels.aligned(name, value, *((actions, states) if by_action else (states, actions)), states)

    return aligned("P", P), aligned("R", R), labels.terminal_states(aligned("terminal", terminal), states[1])


def _built_from(mdp: MDP, probability: Any, reward: Any) -> MDP:
    """`mdp`, with the rounding of any narrow floats among the numbers that it was made of."""
    return _rounded(mdp, Roundoff(roundoff(probability), roundoff(reward)))


def _rounded(mdp: MDP, off: Roundoff) -> MDP:
    return dataclasses.replace(mdp, roundoff=Roundoff(*(np.array(x, float) for x in off))) if any(off) else mdp


def _start_distribution(start: Any, num_states: int, state_names: tuple[str, ...] | None) -> np.ndarray:
    if isinstance(start, str):
        if start not in (state_names or ()):
            raise unknown("start state", start, state_names or ())
        start = (state_names or ()).index(start)
    elif state_names and isinstance(start, int | float | np.number) and not isinstance(start, bool):
        (start,) = labels.axis("start", "state", [start], state_names, num_states)
    array = checks.numbers("start", 0 if start is None else labels.aligned("start", start, ("state", state_names)))
    if array.ndim == 0:
        check_count("start", array.item(), 0, num_states - 1)
        array = np.arange(num_states) == array
    if array.shape != (num_states,):
        raise InputError(f"start must be a state or {num_states:,} probabilities, not an array of shape {array.shape}.")
    distribution = array.astype(np.float64)
    checks.normalize(distribution, lambda *_: "start")
    return distribution
