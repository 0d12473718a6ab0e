"""The results as Markdown tables, which also read well in a terminal."""

import statistics
from typing import Any

SIDE_COLUMNS = ["Workload", "Side", "Rate", "Median", "Spread", "Compile", "Peak", "Updates", "Score"]
RATIO_COLUMNS = ["Workload", "Fastest other", "Ratio", "Must", "Goal"]


def format_results(results: dict[str, Any]) -> str:
    workloads = results["workloads"]
    sides = [
        [name, side_name, *_side_cells(side, result["unit"])]
        for name, result in workloads.items()
        for side_name, side in result["sides"].items()
    ]
    ratios = [[name, *_ratio_cells(result)] for name, result in workloads.items()]
    notes = [f"- {name}: {note}" for name, result in workloads.items() for note in result["flags"] + result["notes"]]
    parts = [headline(results), markdown(SIDE_COLUMNS, sides), markdown(RATIO_COLUMNS, ratios), "\n".join(notes)]
    return "\n\n".join(parts).strip() + "\n"


def headline(results: dict[str, Any]) -> str:
    text = "JAX {jax} on {device}, Python {python}, {cores} cores of {processor}".format(**results["machine"])
    return text + (" (quick run: too short to hold against the targets)" if results["quick"] else "")


def _side_cells(side: dict[str, Any], unit: str) -> list[str]:
    rate = side["rate"]
    scale, prefix = next(pair for pair in [(1e9, "G"), (1e6, "M"), (1e3, "k"), (1, "")] if max(rate, 1) >= pair[0])
    return [
        f"{rate / scale:.3g}{prefix} {unit}/s",
        f"{side['median_seconds']:.3g} s",
        _optional("{:.0%}", side["spread"]),
        f"{side['compile_seconds']:.1f} s",
        f"{side['peak_bytes'] / 1e6:,.0f} MB",
        _optional("{:,}", side.get("updates")),
        _score(side),
    ]


def _score(side: dict[str, Any]) -> str:
    if side.get("scores"):
        return f"{statistics.fmean(side['scores']):.3g}" + _optional(" ({:.0%} learned)", side["share_learned"])
    return _optional("{:.1e} from ours", side.get("value_gap"))


def _ratio_cells(result: dict[str, Any]) -> list[str]:
    outcomes = {level: " met" if met else " missed" for level, met in result.get("met", {}).items()}
    return [
        result.get("fastest_other", "none"),
        _optional("{:.2f}×", result.get("ratio")),
        *(_optional("{:.3g}×", result[level]) + outcomes.get(level, "") for level in ("must", "goal")),
    ]


def _optional(template: str, value: float | None) -> str:
    return "" if value is None else template.format(value)


def markdown(header: list[str], rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
