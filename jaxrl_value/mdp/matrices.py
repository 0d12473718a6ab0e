"""Dense and sparse transition matrices, in our layout, QuantEcon's or pymdptoolbox's, turned into outcome lists."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxrl_value.errors import InputError, check_flag
from jaxrl_value.mdp.checks import check_size, mask, names_states, numbers, state_mask
from jaxrl_value.mdp.outcomes import Outcomes, Stored, arrange, listed_pairs

_SAY_LAYOUT = "For pymdptoolbox's [actions, states, states], pass action_first=True."


def from_arrays(transitions: Any, rewards: Any, terminal: Any, action_first: bool | None) -> Stored:
    """The nonzero entries of a dense [S, A, S'] array, or of an [A, S, S'] one."""
    if action_first is not None:
        check_flag("action_first", action_first)
    transitions, rewards = _unbox(transitions), _unbox(rewards)
    if _is_sparse(transitions):
        if not action_first:
            raise InputError("P is sparse. Use MDP.from_sparse, which takes one matrix per action.")
        return from_sparse(transitions, rewards, terminal)
    if action_first and _is_sparse(rewards) and isinstance(rewards, Sequence):
        rewards = [matrix.toarray() for matrix in rewards]
    elif hasattr(rewards, "toarray"):
        rewards = rewards.toarray()

    def ours(name: str, value: Any) -> np.ndarray:
        array = numbers(name, value)
        return array.swapaxes(0, 1) if action_first and array.ndim == 3 else array

    dense, paid = ours("P", transitions), ours("R", rewards)
    _check_layout(transitions, dense, paid, action_first)
    if action_first:
        _check_vectors(rewards, dense.shape[:2])
    check_size(len(dense), dense.shape[1], max(int(np.count_nonzero(dense)), 1))
    shape, paid = dense.shape[:2], numbers("R", paid, dense.shape)
    state, action, successor = index = np.nonzero(dense)
    entries = state * shape[1] + action, successor, dense[index]

    def look_up(table: np.ndarray) -> Callable[..., np.ndarray]:
        return lambda pair, successor: table[*np.divmod(pair, shape[1]), successor]

    if terminal is None or names_states(terminal) or ours("terminal", terminal).ndim < 2:
        return _outcomes(shape, *entries, look_up(paid), state_mask("terminal", terminal, shape[0]))
    ends = look_up(mask("terminal", ours("terminal", terminal), dense.shape))
    return _outcomes(shape, *entries, look_up(paid), np.zeros(shape[0], bool), ends)


def _check_layout(given: Any, dense: np.ndarray, paid: np.ndarray, action_first: bool | None) -> None:
    """Refuse a P that is not [S, A, S'] once `action_first` is applied, or whose form suggests the other order."""
    if dense.ndim != 3 or dense.shape[0] != dense.shape[2]:
        due = "[actions, states, states]" if action_first else "[states, actions, states]"
        hint = ""
        if dense.ndim == 3 and dense.shape[1] == dense.shape[2]:
            hint = " Leave action_first out." if action_first else f" {_SAY_LAYOUT}"
        elif dense.ndim < 3 and paid.ndim == 3:
            hint = " P comes before R, unlike in QuantEcon."
        elif dense.ndim == 2:
            hint = " For a row per state and action, use MDP.from_sparse."
        raise InputError(f"P must have shape {due}, not {np.shape(given)}.{hint}")
    listed = isinstance(given, Sequence) and all(hasattr(matrix, "shape") for matrix in given)
    if action_first is None and listed and len(dense) == dense.shape[1] > 1:
        raise InputError(
            f"P is a list of {len(dense)} square matrices, which could be one per action or one per state. "
            f"{_SAY_LAYOUT} For [states, actions, states], pass action_first=False."
        )


def _check_vectors(rewards: Any, shape: tuple[int, ...]) -> None:
    """Beside a matrix for each action, refuse a list of reward vectors that fits either order."""
    listed = isinstance(rewards, Sequence) and all(getattr(row, "shape", None) == shape[:1] for row in rewards)
    if listed and len(rewards) == shape[0] == shape[1] > 1:
        raise InputError(
            f"R is a list of {len(rewards)} vectors, which could be one per action or one per state. Give one "
            "[states, actions] array: np.stack(R, axis=1) for one per action, or np.stack(R) for one per state."
        )


def from_sparse(transitions: Any, rewards: Any, terminal: Any) -> Stored:
    """The stored entries of SciPy matrices."""
    from scipy import sparse

    transitions, rewards = _unbox(transitions), _unbox(rewards)
    matrix = _stack("P", transitions)
    num_states = matrix.shape[1]
    shape = num_states, matrix.shape[0] // num_states
    if isinstance(transitions, Sequence):
        _check_vectors(rewards, shape)
    if sparse.issparse(rewards) and rewards.shape in (shape, shape[:1]):
        rewards = rewards.toarray()
    if isinstance(transitions, Sequence) and not _is_sparse(rewards) and numbers("R", rewards).ndim == 3:
        rewards = [sparse.csr_array(block) for block in np.asarray(rewards, np.float64)]
    if _is_sparse(rewards):
        paid = _stack("R", rewards)
        if paid.shape != matrix.shape:
            raise InputError(f"An R for each transition must have the shape of P, {matrix.shape}, not {paid.shape}.")
    else:
        paid = numbers("R", rewards, shape).ravel()

    def reward(pair: np.ndarray, successor: np.ndarray) -> np.ndarray:
        return paid[pair] if paid.ndim == 1 else paid[pair, successor]

    entries = matrix.tocoo()
    return _outcomes(
        shape, entries.row, entries.col, entries.data, reward, state_mask("terminal", terminal, num_states)
    )


def from_pairs(transitions: Any, rewards: Any, terminal: Any, s_indices: Any, a_indices: Any) -> tuple[Stored, Any]:
    """QuantEcon's rows for some states and actions, and which those are. A terminal state needs none."""
    from scipy import sparse

    if s_indices is None or a_indices is None:
        raise InputError("Give s_indices and a_indices together.")
    rows = transitions if sparse.issparse(transitions) else numbers("P", transitions)
    state, action, paid = numbers("s_indices", s_indices), numbers("a_indices", a_indices), numbers("R", rewards)
    if rows.ndim != 2 or not state.size or not state.shape == action.shape == paid.shape == rows.shape[:1]:
        raise InputError("R, s_indices and a_indices must each have one entry for each row of the matrix P.")
    num_states = rows.shape[1]
    whole = state.dtype.kind in "iu" and action.dtype.kind in "iu"
    if not whole or min(state.min(), action.min()) < 0 or state.max() >= num_states:
        raise InputError(f"s_indices must be states from 0 to {num_states - 1}, and a_indices whole numbers from 0.")
    shape = num_states, int(action.max()) + 1
    check_size(*shape, 1)
    pair = np.ravel_multi_index((state, action), shape).astype(np.int32)
    legal, final = listed_pairs(shape, pair), state_mask("terminal", terminal, num_states)
    if np.count_nonzero(legal) < len(pair):
        raise InputError("s_indices and a_indices list some state and action twice.")
    legal[final & ~legal.any(1)] = True
    order, entries = np.argsort(pair, kind="stable"), sparse.coo_array(rows)

    def reward(asked: np.ndarray, _: np.ndarray) -> np.ndarray:
        empty = asked[entries.nnz :]
        row = np.take(order, np.searchsorted(pair[order], empty), mode="clip")
        return np.concatenate([paid[entries.row], np.where(pair[row] == empty, paid[row], 0)])

    return _outcomes(shape, pair[entries.row], entries.col, entries.data, reward, final, legal=legal), legal


def _outcomes(
    shape: tuple[int, int],
    pair: np.ndarray,
    successor: np.ndarray,
    probability: np.ndarray,
    reward: Callable[..., np.ndarray],
    final: np.ndarray,
    ends: Callable[..., np.ndarray] | None = None,
    legal: Any = True,
) -> Stored:
    """The outcomes of a matrix's entries. Entering a `final` state ends an episode, unless `ends` says what does.

    An empty row stays in place if its state is final, and may hold no reward of its own, only one that others share.
    Any other keeps its reward, which may make it illegal.
    """
    empty = np.flatnonzero(legal > listed_pairs(shape, pair))
    stays = final[empty // shape[1]]
    if len(empty):
        pair, successor = np.concatenate([pair, empty]), np.concatenate([successor, empty // shape[1]])
    paid = reward(pair, successor).astype(np.float64)
    kept, unlisted = np.split(paid, [len(probability)])
    lost = stays & np.isfinite(unlisted) & (unlisted != 0)
    if lost.any() and (lost := lost & ~np.isin(unlisted, kept)).any():
        raise InputError(
            f"State {empty[lost.argmax()] // shape[1]}: its reward {unlisted[lost.argmax()]:g} would never be paid, "
            "because R is paid for leaving a state, and this one is terminal with an empty row of P. To pay for "
            "entering it, give a reward for each transition, such as R[:, :, state]. Otherwise write 0."
        )
    unlisted[stays] = 0
    terminal = ends(pair, successor) if ends else final[successor]
    return arrange(shape, pair, Outcomes(successor, np.concatenate([probability, stays]), paid, terminal))


def _unbox(value: Any) -> Any:
    """An array of objects, in which pymdptoolbox may keep its matrices, as a list."""
    return list(value) if isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 1 else value


def _is_sparse(value: Any) -> bool:
    blocks = value if isinstance(value, Sequence) and len(value) else [value]
    return all(hasattr(block, "tocoo") for block in blocks)


def _stack(name: str, matrices: Any) -> Any:
    """One CSR matrix with a row for each state × A + action, from that or from an [S, S'] matrix per action."""
    from scipy import sparse

    blocks = matrices if isinstance(matrices, Sequence) else [matrices]
    if not _is_sparse(matrices) or blocks[0].ndim != 2 or len({block.shape for block in blocks}) != 1:
        raise InputError(
            f"{name} must be a SciPy sparse matrix, or a list with one of the same shape for each action. "
            "For dense ones, use MDP.from_arrays, with action_first=True if there is one for each action."
        )
    height, num_states = blocks[0].shape
    if not num_states or height % num_states or (len(blocks) > 1 and height != num_states):
        raise InputError(
            f"{name} must be [S × A, S], or [S, S] for each action, not {blocks[0].shape}. "
            "If it has rows for only some states and actions, give s_indices and a_indices."
        )
    check_size(num_states, height // num_states * len(blocks), max(sum(block.nnz for block in blocks), 1))
    if len(blocks) == 1:
        return sparse.csr_array(blocks[0])
    by_action = sparse.vstack([sparse.csr_array(block) for block in blocks], format="csr")
    return by_action[np.arange(by_action.shape[0]).reshape(len(blocks), -1).T.ravel()]
