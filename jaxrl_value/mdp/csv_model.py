"""Reading a model from a table of transitions, as spreadsheets save it."""

import collections
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxrl_value.errors import InputError, unknown
from jaxrl_value.mdp.checks import MAX_REWARD, SUM_TOLERANCE
from jaxrl_value.mdp.csv_header import REQUIRED, check_header, likeliest_header, records
from jaxrl_value.mdp.csv_numbers import check_unambiguous, check_whole, decimal_mark, read_number, whole_number
from jaxrl_value.mdp.outcomes import Outcomes, Stored, arrange, listed_pairs
from jaxrl_value.mdp.text_map import read_text

FLAGS = dict.fromkeys(("true", "t", "yes", "y", "1", "x"), True)
FLAGS |= dict.fromkeys(("false", "f", "no", "n", "0", ""), False)


class Transition(NamedTuple):
    line: int
    state: str
    action: str
    next_state: str
    probability: float
    reward: float
    terminal: bool


def read_transitions(path: Path) -> tuple[Stored, dict[str, Any]]:
    """The outcomes in a file, and the names and legal actions that go with them."""
    text = read_text(path)
    try:
        return _assemble(list(_transitions(text)))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _transitions(text: str) -> Iterator[Transition]:
    header = likeliest_header(text)
    delimiter, columns = header.delimiter, header.columns
    body = {line: cells for line, cells in records(text, delimiter) if line > header.line and cells != header.cells}
    check_header(header, list(body.values()))
    rows = {line: dict(zip(columns, cells, strict=False)) for line, cells in body.items()}
    _restore_whole_numbers(rows, "state", "next_state")
    _restore_whole_numbers(rows, "action")
    probabilities, rewards = ([row.get(column, "") for row in rows.values()] for column in ("probability", "reward"))
    mark = decimal_mark(probabilities, rewards, delimiter)
    exposed = list(_before_ignored(columns, list(body.values()))) if delimiter == "," else []
    for line, row in rows.items():
        try:
            for column, index, numeric in exposed:
                check_whole(column, row.get(column, ""), "".join(body[line][index : index + 1]), numeric)
            if any(body[line][len(columns) :]):
                raise InputError(f"there are more cells than headings. Is a {delimiter!r} in a cell without quotes?")
            yield _transition(line, row, mark)
        except InputError as error:
            raise InputError(f"Line {line}: {error}") from None


def _restore_whole_numbers(rows: dict[int, dict[str | None, str]], *columns: str) -> None:
    """Where `columns` hold only whole numbers, write 3.0 as 3, and a missing one, nan, as nothing."""
    cells = {row[column] for row in rows.values() for column in columns if column in row}
    plain = {cell: whole_number(cell) for cell in cells - {"", "nan"}}
    if None in plain.values() or all(cell == number for cell, number in plain.items()):
        return
    for column in columns:
        spelled: dict[str, str] = {}
        for line, row in rows.items():
            cell = row.get(column, "")
            row[column] = number = plain.get(cell) or ""
            if number and spelled.setdefault(number, cell) != cell:
                raise InputError(f"Line {line}: is the {column} {cell!r} the same as {spelled[number]!r} above?")


def _before_ignored(columns: list[str | None], rows: list[list[str]]) -> Iterator[tuple[str, int, bool]]:
    """Each column of numbers whose overflow nothing would read, the index of the next, and whether that is numeric.

    One of another name than note that has a number in every row, none of them short, is taken to hold its own.
    """
    for index, (column, following) in enumerate(itertools.pairwise(columns), 1):
        if column in ("probability", "reward") and following in ("note", None):
            numeric = all(index < len(row) and row[index].lstrip("-.")[:1].isdecimal() for row in rows)
            if following or not numeric or any(len(row) < len(columns) for row in rows):
                yield column, index, numeric


def _transition(line: int, row: dict[str | None, str], mark: str | None) -> Transition:
    flag = row.get("terminal", "")
    terminal = FLAGS.get(whole_number(flag) or flag.lower())
    if terminal is None:
        raise InputError(f"terminal must be true or false, not {row['terminal']!r}.")
    if terminal and not row.get("next_state"):
        row["next_state"] = row.get("state", "")
    for column in REQUIRED:
        if not row.get(column):
            raise InputError(f"the {column} is empty.")
    check_unambiguous("reward", row["reward"], mark)
    probability, reward = (read_number(column, row[column]) for column in ("probability", "reward"))
    if not 0 <= probability <= 1 + SUM_TOLERANCE:
        raise InputError(f"the probability {row['probability']!r} is not a number from 0 to 1.")
    if not abs(reward) <= MAX_REWARD and reward != -math.inf:
        raise InputError(f"the reward {row['reward']!r} is not a number within ±{MAX_REWARD:g}, or -inf.")
    return Transition(line, row["state"], row["action"], row["next_state"], probability, reward, terminal)


def _numbering(names: list[str]) -> dict[str, int]:
    """Names in the order in which they first appear, or in numerical order if all are whole numbers."""
    distinct = list(dict.fromkeys(names))
    if all(name.isdecimal() for name in distinct):
        distinct.sort(key=lambda name: (len(name), name))
    return {name: index for index, name in enumerate(distinct)}


def _check_spelling(rows: list[Transition]) -> None:
    """A state that nothing leads to, and that differs from another only in case, would take a row away unseen."""
    reached = dict.fromkeys([rows[0].state, *(row.next_state for row in rows)])
    by_case = {name.casefold(): name for name in reached}
    for row in rows:
        if row.state not in reached and (twin := by_case.get(row.state.casefold())):
            raise InputError(f"Line {row.line}: the state {row.state!r} is spelled {twin!r} elsewhere.")
        if row.state.startswith("#") and row.state[1:] in reached and all(r.next_state != row.state for r in rows):
            raise InputError(f"Line {row.line}: {row.state!r} may be a state or a comment. A comment starts with '# '.")


def _check_sums(rows: list[Transition]) -> None:
    groups = collections.defaultdict(list)
    for row in rows:
        groups[row.state, row.action].append(row)
    for (state, action), group in groups.items():
        total = sum(row.probability for row in group)
        if abs(total - 1) > SUM_TOLERANCE and any(row.reward > -math.inf for row in group):
            lines = ", ".join(str(row.line) for row in group[:10]) + ", ..." * (len(group) > 10)
            raise InputError(
                f"Line{'s' * (len(group) > 1)} {lines}: the probabilities of state {state!r}, action {action!r} "
                f"sum to {total:.9g}, not 1. Look for a missing or misspelled row; a third can be written 1/3."
            )


def _assemble(rows: list[Transition]) -> tuple[Stored, dict[str, Any]]:
    if not rows:
        raise InputError("There are no transitions below the header.")
    _check_spelling(rows)
    _check_sums(rows)
    acting = dict.fromkeys(row.state for row in rows)
    final = {}
    for row in rows:
        if row.next_state not in acting:
            if not row.terminal:
                raise InputError(
                    f"Line {row.line}: {unknown('next_state', row.next_state, acting)} "
                    "A state needs rows of its own, unless every row that leads to it is marked terminal."
                )
            final[row.next_state] = Transition(0, row.next_state, rows[0].action, row.next_state, 1, 0, True)
    _, state, action, successor, *columns = zip(*rows, *final.values(), strict=True)
    states, actions = _numbering(list(state)), _numbering(list(action))
    shape = len(states), len(actions)
    pair = np.array([states[name] for name in state]) * len(actions) + [actions[name] for name in action]
    outcomes = arrange(shape, pair, Outcomes([states[name] for name in successor], *columns))
    names = {"state_names": tuple(states), "action_names": tuple(actions)}
    return outcomes, {"legal": listed_pairs(shape, pair), "start": rows[0].state, **names}
