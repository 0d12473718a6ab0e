"""A solution, and the equations behind it, as plain text."""

import collections

import numpy as np

from jaxrl_value.errors import InputError
from jaxrl_value.mdp.layout import ARROWS, WALL, Grid
from jaxrl_value.mdp.model import MDP
from jaxrl_value.solvers.questions import Solution

MOST_ROWS = 60
WIDEST_VALUES = 12  # columns of a grid
WIDEST_ARROWS = 60
MOST_TERMS = 2000  # outcomes of a model whose equations are written out


def printable(name: str) -> str:
    """A name from a user's file, with line breaks and terminal escapes spelled out."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in name)


def flat_grid(mdp: MDP) -> Grid | None:
    """The model's grid, if each cell holds one state."""
    return mdp.grid if mdp.grid and mdp.grid.depth == 1 else None


def describe(mdp: MDP, solution: Solution) -> str:
    """The values and the policy: on the grid if they fit there, and otherwise as a table."""
    grid = flat_grid(mdp)
    if not grid or grid.shape[1] > WIDEST_ARROWS or grid.shape[0] > MOST_ROWS:
        return _table(mdp, solution)
    cells = "".join(grid.rows)
    unreachable = grid.where(WALL) | (grid.where(grid.inert) & ~mdp.finished())
    digits = 6 if grid.shape[1] <= 8 else 3
    values = [cells[state] if unreachable[state] else _value(v, digits) for state, v in enumerate(solution.v)]
    parts = ["Values\n" + _on_grid(grid, values) if grid.shape[1] <= WIDEST_VALUES else _table(mdp, solution)]
    if solution.policy.ndim == 1:
        arrows = [ARROWS[grid.moves[action]] for action in solution.policy]
        marks = [cell if cell in grid.inert else arrow for cell, arrow in zip(cells, arrows, strict=True)]
        parts.append("Policy\n" + _on_grid(grid, marks))
    return "\n\n".join(parts)


def _value(value: float, digits: int = 6) -> str:
    return f"{value:z.{digits}f}" if abs(value) < 1e9 else f"{value:.{digits}e}"


def _on_grid(grid: Grid, cells: list[str]) -> str:
    width = max(map(len, cells))
    rows = np.reshape([cell.rjust(width) for cell in cells], grid.shape)
    return "\n".join("  " + (" " if width == 1 else "  ").join(row) for row in rows)


def _table(mdp: MDP, solution: Solution) -> str:
    finished, chosen = mdp.finished(), solution.policy.ndim == 1
    rows = [("state", "value", "action" if chosen else "")]
    for state in range(min(mdp.num_states, MOST_ROWS)):
        action = "" if not chosen else "(end)" if finished[state] else mdp.action_name(solution.policy[state])
        rows.append((printable(mdp.state_name(state)), _value(solution.v[state]), printable(action)))
    left, right = (max(len(row[column]) for row in rows) for column in (0, 1))
    lines = [f"{state:<{left}}  {value:>{right}}  {action}".rstrip() for state, value, action in rows]
    if mdp.num_states > MOST_ROWS:
        lines.append(f"... and {mdp.num_states - MOST_ROWS:,} more states; --json has them all.")
    return "\n".join(lines)


def equations(mdp: MDP, gamma: float, policy: np.ndarray | None = None) -> list[str]:
    """Bellman's optimality equations, or for [S, A] probabilities his expectation equations in linear form."""
    if mdp.outcomes.size > 1000 * MOST_TERMS or np.count_nonzero(mdp.outcomes.rows().columns.probability) > MOST_TERMS:
        raise InputError(f"The model is too large to write its equations out: the limit is {MOST_TERMS:,} outcomes.")
    if policy is not None:
        return [_linear(mdp, gamma, state, policy[state]) for state in range(mdp.num_states)]
    return [_optimality(mdp, gamma, state) for state in range(mdp.num_states)]


def _step(mdp: MDP, gamma: float, state: int, choice: np.ndarray) -> tuple[float, dict[int, float]]:
    """The expected reward of a choice among actions, and the weight of each next state's value."""
    chance = choice[:, None] * mdp.probability[state]
    weights: dict[int, float] = collections.defaultdict(float)
    for successor, weight in zip(mdp.next_state[state].flat, (gamma * chance * ~mdp.terminal[state]).flat, strict=True):
        weights[successor] += weight
    return float((chance * mdp.reward[state]).sum()), weights


def _linear(mdp: MDP, gamma: float, state: int, choice: np.ndarray) -> str:
    reward, weights = _step(mdp, gamma, state, choice)
    weights[state] -= 1
    return f"{_sum(mdp, 0, weights)} = {-reward:zg}"


def _optimality(mdp: MDP, gamma: float, state: int) -> str:
    choices = np.eye(mdp.num_actions)
    options = [
        f"{printable(mdp.action_name(action))}: {_sum(mdp, *_step(mdp, gamma, state, choices[action]))}"
        for action in np.flatnonzero(mdp.legal[state]).tolist()
    ]
    return f"v({printable(mdp.state_name(state))}) = max{{ {',  '.join(options)} }}"


def _sum(mdp: MDP, constant: float, weights: dict[int, float]) -> str:
    terms = [(constant, ""), *((weights[s], f"·v({printable(mdp.state_name(s))})") for s in sorted(weights))]
    (first, name), *rest = [term for term in terms if term[0]] or [(0, "")]
    return f"{first:g}{name}" + "".join(f" {'-' if size < 0 else '+'} {abs(size):g}{name}" for size, name in rest)
