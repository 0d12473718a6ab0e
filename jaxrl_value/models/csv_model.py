"""Reading a model from a table of transitions, as spreadsheets save it."""

import collections
import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxrl_value.errors import InputError, unknown
from jaxrl_value.models.checks import MAX_REWARD, SUM_TOLERANCE
from jaxrl_value.models.convert import Outcomes, listed_pairs, pad
from jaxrl_value.models.text_map import read_text

REQUIRED = ("state", "action", "next_state", "probability", "reward")
SPELLINGS = {  # of headings, once they are in lower case with only letters left
    "state": ("state", "from"),
    "action": ("action",),
    "next_state": ("nextstate", "next", "to"),
    "probability": ("probability", "prob", "p"),
    "reward": ("reward", "r"),
    "terminal": ("terminal", "terminated", "done"),
    "note": ("note", "notes", "comment", "comments", "description", ""),
}
COLUMNS = {spelling: column for column, spellings in SPELLINGS.items() for spelling in spellings}
FLAGS = dict.fromkeys(("true", "t", "yes", "y", "1", "1.0", "x"), True)
FLAGS |= dict.fromkeys(("false", "f", "no", "n", "0", "0.0", ""), False)
TITLE_LINES = 50  # that may stand above the header
_PLAIN = str.maketrans("−,", "-.", "\u00a0\u202f")  # the spaces are those that group thousands
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")


class Transition(NamedTuple):
    line: int
    state: str
    action: str
    next_state: str
    probability: float
    reward: float
    terminal: bool


def read_transitions(path: Path) -> tuple[Outcomes, dict[str, Any]]:
    """The outcomes in a file, and the names and legal actions that go with them."""
    text = read_text(path)
    try:
        return _assemble(list(_transitions(text)))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _records(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The line number and cells of each row that is neither empty nor a comment."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells) and not (cells[0].startswith("# ") or (cells[0].startswith("#") and not any(cells[1:]))):
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"Line {reader.line_num}: {error}. Is a quote left open?") from None


def _column(heading: str) -> str | None:
    return COLUMNS.get("".join(filter(str.isalpha, heading.lower())))


def _find_header(text: str) -> tuple[str, int, list[str]]:
    """The delimiter, line and cells of the row that names the most columns."""
    top = "\n".join(text.split("\n", TITLE_LINES)[:TITLE_LINES])
    rows = [(delimiter, *record) for delimiter in ",;\t|" for record in _records(top, delimiter)]
    delimiter, line, cells = max(rows, key=lambda row: len({*map(_column, row[2])} & {*REQUIRED}), default=(",", 1, []))
    columns = [_column(cell) for cell in cells]
    if missing := [column for column in REQUIRED if column not in columns]:
        raise InputError(f"Line {line}: the header lacks {', '.join(missing)}. It needs {', '.join(REQUIRED)}.")
    for column in (*REQUIRED, "terminal"):
        if columns.count(column) > 1:
            raise InputError(f"Line {line}: two columns hold the {column}.")
    if None in columns and "terminal" not in columns:  # ignoring a column of endings would give wrong values
        raise InputError(
            f"Line {line}: unknown column {cells[columns.index(None)]!r}. Name it terminal if it marks the "
            "transitions that end an episode, or note to have it ignored."
        )
    return delimiter, line, cells


def _transitions(text: str) -> Iterator[Transition]:
    delimiter, header_line, header = _find_header(text)
    columns = [_column(heading) for heading in header]
    for line, cells in _records(text, delimiter):
        if line <= header_line or cells == header:
            continue
        try:
            if any(cells[len(columns) :]):
                raise InputError(f"there are more cells than headings. Is a {delimiter!r} in a cell without quotes?")
            yield _transition(line, dict(zip(columns, cells, strict=False)), delimiter)
        except InputError as error:
            raise InputError(f"Line {line}: {error}") from None


def _transition(line: int, row: dict[str | None, str], delimiter: str) -> Transition:
    terminal = FLAGS.get(row.get("terminal", "").lower())
    if terminal is None:
        raise InputError(f"terminal must be true or false, not {row['terminal']!r}.")
    if terminal and not row.get("next_state"):
        row["next_state"] = row.get("state", "")
    for column in REQUIRED:
        if not row.get(column):
            raise InputError(f"the {column} is empty.")
    probability = _number("probability", row["probability"], 0, 1)
    grouped = _GROUPED.fullmatch(row["reward"])
    if grouped and (grouped[1] == "," or delimiter == ";"):
        whole, fraction = row["reward"].split(grouped[1])
        raise InputError(f"the reward {row['reward']!r} is ambiguous. Write {whole}{fraction} or {whole}.{fraction}0.")
    reward = _number("reward", row["reward"], -MAX_REWARD, MAX_REWARD)
    return Transition(line, row["state"], row["action"], row["next_state"], probability, reward, terminal)


def _number(column: str, cell: str, low: float, high: float) -> float:
    """A number such as 0.25, 0,25, 25% or 1/4."""
    numerator, slash, denominator = cell.translate(_PLAIN).removesuffix("%").partition("/")
    try:
        value = float(numerator) / (float(denominator) if slash else 1) / (100 if cell.endswith("%") else 1)
    except (ValueError, ZeroDivisionError):
        raise InputError(f"the {column} {cell!r} is not a plain number, such as 0.25, 25% or 1/4.") from None
    if not low <= value <= high:
        raise InputError(f"the {column} {cell!r} is not a number from {low:g} to {high:g}.")
    return value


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


def _check_sums(rows: list[Transition]) -> None:
    groups = collections.defaultdict(list)
    for row in rows:
        groups[row.state, row.action].append(row)
    for (state, action), group in groups.items():
        total = sum(row.probability for row in group)
        if abs(total - 1) > SUM_TOLERANCE:
            lines = ", ".join(str(row.line) for row in group[:10]) + ", ..." * (len(group) > 10)
            raise InputError(
                f"Line{'s' * (len(group) > 1)} {lines}: the probabilities of state {state!r}, action {action!r} "
                f"sum to {total:.9g}, not 1. Look for a missing or misspelled row; a third can be written 1/3."
            )


def _assemble(rows: list[Transition]) -> tuple[Outcomes, dict[str, Any]]:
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
    outcomes = pad(shape, pair, Outcomes([states[name] for name in successor], *columns))
    names = {"state_names": tuple(states), "action_names": tuple(actions)}
    return outcomes, {"legal": listed_pairs(shape, pair), "start": rows[0].state, **names}
