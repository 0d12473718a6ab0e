"""Numbers as people and spreadsheets write them, with a decimal point or a decimal comma."""

import decimal
import re
from collections.abc import Iterable

from jaxrl_value.errors import InputError

_PLAIN = str.maketrans("−", "-", "\u00a0\u202f")  # the spaces are those that group thousands
_ACCOUNTING = re.compile(r"^\((\d.*)\)$|^(\d.*)-$")  # a loss of 400 as (400) or 400-
_ONE_GROUP = re.compile(r"([-+]?[1-9]\d{0,2})([.,])(\d{3})")  # thousands, or three decimals
_GROUPS = re.compile(r"[-+]?[1-9]\d{0,2}([.,' ’])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")
_DECIMAL = re.compile(r"[-+]?\d+([.,]\d*)?(e[-+]\d\d?)?", re.IGNORECASE)


def _terms(cell: str) -> list[str]:
    """The numerator, and the denominator if there is one."""
    signed = _ACCOUNTING.sub(r"-\1\2", cell.translate(_PLAIN))
    return [term.strip() for term in signed.removesuffix("%").split("/", 1)]


def _ungrouped(term: str) -> str:
    """`term` without the marks that can only group thousands."""
    groups = _GROUPS.fullmatch(term)
    return term.replace(groups[1], "") if groups and not _ONE_GROUP.fullmatch(term) else term


def decimal_mark(probabilities: Iterable[str], rewards: Iterable[str], delimiter: str) -> str | None:
    """The one decimal mark that a file's numbers show, and never put between thousands, if there is one.

    Where none shows, commas between cells imply a point.
    """
    telling = [term for cell in rewards for term in _terms(cell) if not _ONE_GROUP.fullmatch(term)]
    grouping = {groups[1] for groups in map(_GROUPS.fullmatch, telling) if groups}
    shown = "".join(map(_ungrouped, [*probabilities, *telling]))
    marks = [mark for mark in ".," if mark in shown] or ["."] * (delimiter == ",")
    return marks[0] if len(marks) == 1 and marks[0] not in grouping else None


def check_unambiguous(column: str, cell: str, mark: str | None) -> None:
    """Refuse a number such as 1.200 unless the file's decimal `mark` is the one in it."""
    for term in _terms(cell):
        if (parts := _ONE_GROUP.fullmatch(term)) and parts[2] != mark:
            whole, fraction = parts[1], parts[3]
            raise InputError(
                f"the {column} {cell!r} is ambiguous: {parts[2]!r} may mark thousands or decimals. "
                f"Write {whole}{fraction} or {whole}{mark or '.'}{fraction}0."
            )


def check_whole(column: str, cell: str, following: str, thousands_only: bool) -> None:
    """Refuse a number whose end a comma without quotes may have pushed into the `following` cell."""
    joined = _terms(f"{cell},{following}")[-1]
    split = _GROUPS.fullmatch(joined) or (not thousands_only and re.fullmatch(r"[-+]?\d+,\d+", joined))
    if split and "." not in cell:
        raise InputError(
            f"the {column} may be {cell} or {cell},{following}. Write the first as {cell}.0, or the second without "
            "a comma."
        )


def read_number(column: str, cell: str) -> float:
    """A number such as 0.25, 0,25, 25%, 1/4 or 1,234.5."""
    try:
        numerator, *denominator = (float(_ungrouped(term).replace(",", ".")) for term in _terms(cell))
        return numerator / (denominator[0] if denominator else 1) / (100 if cell.endswith("%") else 1)
    except (ValueError, ZeroDivisionError):
        raise InputError(f"the {column} {cell!r} is not a plain number, such as 0.25, 25% or 1/4.") from None


def whole_number(cell: str) -> str | None:
    """The digits of a whole number, which may have been saved as 3.0 or 3.000e+00; None for anything else."""
    if not (parts := _DECIMAL.fullmatch(cell)):
        return None
    if not parts.lastindex:
        return cell
    number = decimal.Decimal(cell.replace(",", "."))
    whole = number.to_integral_value()
    return None if whole != number else f"{whole:f}" if whole else "0"
