"""Printing a report or a search, as tables or as JSON."""

import json
import math
from typing import Annotated, Any

import typer

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Threshold = Annotated[float | None, typer.Option(help="Also show the steps and seconds to this training return.")]


def print_report(report: Any, threshold: float | None, as_json: bool) -> None:
    """The summary; and, where there are several agents, how they compare."""
    tables = {"summary": report.summary(threshold)}
    if tables["summary"]["agent"].nunique() > 1:
        tables |= {"aggregate": report.aggregate(), "improvement": report.improvement()}
    if as_json:
        rows = {name: _rows(table) for name, table in tables.items()}
        for row, cell in zip(rows["summary"], report.cells, strict=True):
            row["scores"] = _strict(dict(zip(cell.seeds, cell.score.tolist(), strict=True)))
        print(json.dumps(rows, indent=1))
    else:
        print("\n\n".join(_text(table) for table in tables.values() if len(table)))


def print_search(found: Any, command: str | None, as_json: bool) -> None:
    """The best trials, what mattered, the held-out scores, and on the last line the winner's command."""
    if as_json:
        tables = {"trials": _rows(found.trials), "summary": _rows(found.summary())}
        print(json.dumps(tables | {"importance": found.importance, "command": command}, indent=1))
        return
    shares = ", ".join(f"{name} {share:.0%}" for name, share in found.importance.items())
    blocks = [
        f"The best trials, on the search's seeds (trial 0 is the agent as given):\n{_text(found.trials.head(5))}",
        shares and f"What mattered: {shares}",
        f"On held-out seeds:\n{_text(found.summary())}",
        f"To train the winner again:\n{command}" if command else "The winner has a value that no command can name.",
    ]
    print("\n\n".join(filter(None, blocks)))


def _rows(table: Any) -> list[dict[Any, Any]]:
    return [_strict(row) for row in table.to_dict("records")]


def _text(table: Any) -> str:
    return str(table.map(_cell).to_string(index=False))


def _strict(row: dict[Any, Any]) -> dict[Any, Any]:
    return {name: None if isinstance(x, float) and not math.isfinite(x) else x for name, x in row.items()}


def _cell(value: Any) -> str:
    if isinstance(value, float):
        if not math.isfinite(value):
            return "never" if value > 0 else "-"
        return f"{value:,.0f}" if abs(value) >= 1e4 else f"{value:.4g}"
    if type(value) is int:
        return f"{value:,}"
    return "".join(char if char.isprintable() else "?" for char in str(value))
