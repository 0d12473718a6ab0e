"""Finding the header of a table of transitions, and what each of its columns holds."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from jaxrl_value.errors import InputError

REQUIRED = ("state", "action", "next_state", "probability", "reward")
# Headings, in lower case and with only their letters and digits.
SPELLINGS = {
    "state": "state from",
    "action": "action",
    "next_state": "nextstate next to",
    "probability": "probability prob p",
    "reward": "reward r",
    "terminal": "terminal terminated done",
    "note": "note notes comment comments description",
}
# These count only where no column has one of the spellings above: beside a state, a "source" is something else.
OTHER_SPELLINGS = {
    "state": "s s0 st states idstatefrom statefrom fromstate currentstate current startstate source sourcestate src "
    "statet origin stateid idstate obs observation",
    "action": "a at actiont act actions idaction actionid decision choice",
    "next_state": "sprime sp s1 s2 st1 ns snext nexts stateprime statenext nextstates idstateto stateto tostate "
    "newstate endstate successor successorstate target targetstate destination destinationstate dest dst nextstateid "
    "statet1 nextobs nextobservation",
    "probability": "pr proba probs probabilities chance transitionprobability transitionprob transprob",
    "reward": "rt rt1 rewardt rewardt1 rew rewards payoff immediatereward expectedreward",
    "terminal": "isterminal isdone isterminated termination terminates terminals dones",
}
DELIMITERS = ",;\t|"
TITLE_LINES = 50  # that may stand above the header
_UNNAMED = re.compile(r"\W*|Unnamed: \d+")  # the second is what pandas makes of a blank heading
_COST = re.compile(r"(?:(?<![A-Za-z])[cp]|(?<![A-Z])[CP])(?i:osts?|enalty|enalties)(?![a-z])")
_LEGAL = re.compile(r"(?<![a-z])(il|in|dis|un)?(legal|allowed|valid|feasible|forbidden|available|mask)", re.IGNORECASE)
_NUMERIC = re.compile(r"\W*(\d[\d\We]*|inf\w*\W*)", re.IGNORECASE)


class Header(NamedTuple):
    """A row that names columns."""

    delimiter: str
    line: int
    cells: list[str]
    columns: list[str | None]  # what each cell names, if anything

    def found(self) -> int:
        """How many of the required columns it names."""
        return len({*self.columns} & {*REQUIRED})


def records(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The line number and cells of each row that is neither empty nor a comment."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    first = 1
    try:
        for row in reader:
            if reader.line_num > first and _holds_a_row(row, delimiter):
                raise InputError(f'Line {first}: a quote is left open, and takes in other rows. Close or remove the ".')
            first, cells = reader.line_num + 1, [cell.strip() for cell in row]
            if any(cells) and not (cells[0].startswith("# ") or (cells[0].startswith("#") and not any(cells[1:]))):
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"Line {first}: {error}. Is a quote left open?") from None


def _holds_a_row(cells: list[str], delimiter: str) -> bool:
    """Whether a cell of several lines has one with the cells of a transition, two of which are numbers."""
    lines = (line.split(delimiter) for cell in cells if "\n" in cell for line in cell.split("\n"))
    return any(len(line) >= len(REQUIRED) and sum(map(bool, map(_NUMERIC.fullmatch, line))) > 1 for line in lines)


def _column(heading: str, spellings: dict[str, str]) -> str | None:
    """What a heading names: as it stands, or else without a remark in brackets, or without its digits."""
    heading = re.sub(r"(?<=\w)['′’]$", "prime", heading.lower())
    for form in heading, re.sub(r"\(.*\)|\[.*\]", "", heading), re.sub(r"\d", "", heading):
        word = "".join(filter(str.isalnum, form))
        for column, known in spellings.items():
            if word in known.split():
                return column
    return None


def _columns(cells: list[str]) -> list[str | None]:
    usual = [_column(cell, SPELLINGS) for cell in cells]
    other = [_column(cell, OTHER_SPELLINGS) for cell in cells]
    return [first or (None if second in usual else second) for first, second in zip(usual, other, strict=True)]


def likeliest_header(text: str) -> Header:
    """The row near the top that names the most columns. It may be a comment, as `np.savetxt` writes it."""
    top = "\n".join(text.split("\n", TITLE_LINES)[:TITLE_LINES])
    rows = (Header(mark, line, cells, _columns(cells)) for mark in DELIMITERS for line, cells in records(top, mark))
    comments = (
        Header(mark, line, cells, _columns(cells))
        for mark in DELIMITERS
        for line, comment in enumerate(top.split("\n"), 1)
        if comment.startswith("# ") and (cells := [cell.strip() for cell in comment[2:].split(mark)])
    )
    whole = (header for header in comments if header.found() == len(REQUIRED))
    return max(itertools.chain(rows, whole), key=Header.found, default=Header(",", 1, [], []))


def is_table(text: str) -> bool:
    """Whether some row near the top names several columns, which no row of a map does."""
    return likeliest_header(text[: csv.field_size_limit()]).found() > 1


def check_header(header: Header, rows: list[list[str]]) -> None:
    """Require each column once, and no other that could hold endings or costs: ignoring those gives wrong values."""
    line, columns = header.line, header.columns
    if missing := [column for column in REQUIRED if column not in columns]:
        costs = " A cost is a negative reward." * any("cost" in cell.lower() for cell in header.cells)
        raise InputError(f"Line {line}: the header lacks {', '.join(missing)}. It needs {', '.join(REQUIRED)}.{costs}")
    for column in (*REQUIRED, "terminal"):
        if columns.count(column) > 1:
            raise InputError(f"Line {line}: two columns hold the {column}.")
    for index, heading in enumerate(header.cells):
        if not columns[index] and _COST.search(heading):
            raise InputError(
                f"Line {line}: the column {heading!r} would not count. Subtract it from the reward and remove it, "
                "or name it note to have it ignored."
            )
        if not columns[index] and _LEGAL.search(heading):
            raise InputError(
                f"Line {line}: the column {heading!r} would not count. Remove it with the rows of illegal actions, "
                "or name it note to have it ignored."
            )
        if columns[index] or "terminal" in columns:
            continue
        unnamed = _UNNAMED.fullmatch(heading)
        cells = [row[index] if index < len(row) else "" for row in rows]
        row_numbers = index == 0 and all(map(str.isdecimal, cells)) and len(set(cells)) == len(cells)
        if not (unnamed and (row_numbers or not any(cells))):
            problem = f"column {index + 1} has no heading" if unnamed else f"unknown column {heading!r}"
            raise InputError(
                f"Line {line}: {problem}. Name it terminal if it marks the transitions that end an episode, "
                "or note to have it ignored."
            )
