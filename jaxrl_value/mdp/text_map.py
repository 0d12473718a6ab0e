"""Reading a grid from text."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxrl_value.errors import InputError


def read_text(path: Path) -> str:
    """The text of a user's UTF-8 file."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def parse_map(desc: str | Sequence[str], characters: str) -> tuple[str, ...]:
    """The rows of a rectangular map made of `characters`, in either case. Blank lines and spaces mean nothing."""
    lines = desc.split("\n") if isinstance(desc, str) else desc
    try:
        texts = {number: line if isinstance(line, str) else _join(line) for number, line in enumerate(lines, 1)}
    except TypeError:
        raise InputError("A map must be text, or a list with a string for each row.") from None
    _refuse_empty_cells(texts)
    rows = {number: "".join(text.split()).upper() for number, text in texts.items()}
    rows = {number: row for number, row in rows.items() if row}
    if not rows:
        raise InputError("The map is empty.")
    width = len(next(iter(rows.values())))
    for number, row in rows.items():
        if rest := row.lstrip(characters):
            cell = len(row) - len(rest) + 1
            raise InputError(f"Map line {number}, cell {cell}: {rest[0]!r} is not one of {' '.join(characters)}")
        if len(row) != width:
            raise InputError(f"Map line {number} has {len(row)} cells, but the first has {width}.")
    return tuple(rows.values())


def _join(cells: Any) -> str:
    """A row of cells as one line. Gymnasium keeps each as a byte."""
    return "\t".join(cell.decode("latin-1") if isinstance(cell, bytes) else cell for cell in cells)


def _refuse_empty_cells(lines: dict[int, str]) -> None:
    """Between tabs, an empty cell could be floor or mere spacing. Margins that every line shares are neither."""
    if not any("\t" in line.strip() for line in lines.values()):
        return
    filled = {
        number: [bool(cell.strip()) for cell in line.split("\t")] for number, line in lines.items() if line.strip()
    }
    margin = min(cells.index(True) for cells in filled.values())
    for number, cells in filled.items():
        if not all(cells[margin : margin + sum(cells)]):
            raise InputError(f"Map line {number}, cell {cells.index(False, margin) + 1} is empty. Write . for floor.")
