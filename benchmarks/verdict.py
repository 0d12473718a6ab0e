"""From measurements to a ratio, and whether that ratio can be trusted."""

import math
from collections.abc import Iterator
from typing import Any

from benchmarks.lineup import OURS
from benchmarks.measure import Sides
from benchmarks.workloads import Workload


def judge(workload: Workload, sides: Sides, jax_version: str) -> dict[str, Any]:
    """Our rate over the fastest other side's. No target is met by a run that did not learn or did other work."""
    target = workload.target(jax_version)
    sides = {name: side | {"share_learned": _share_learned(workload, side)} for name, side in sides.items()}
    verdict = {"sides": sides, **target._asdict(), "flags": list(_flags(workload, sides, jax_version))}
    others = [name for name in sides if name != OURS]
    if OURS not in sides or not others:
        return verdict
    fastest = max(others, key=lambda name: sides[name]["rate"])
    ours, theirs = sides[OURS], sides[fastest]
    ratio = ours["rate"] / theirs["rate"]
    sound = _learned(workload, ours) and _same_updates(workload, ours, theirs) and _same_values(workload, theirs)
    met = {level: sound and ratio >= bar for level, bar in target._asdict().items() if bar is not None}
    return verdict | {"fastest_other": fastest, "ratio": ratio, "met": met}


def _flags(workload: Workload, sides: Sides, jax_version: str) -> Iterator[str]:
    for name, side in sides.items():
        if not _learned(workload, side):
            yield f"{name} did not learn: {side['share_learned']:.0%} of its seeds reached {workload.learned}"
        if OURS in sides and not _same_updates(workload, sides[OURS], side):
            yield f"{name} made {side.get('updates')} updates against our {sides[OURS].get('updates')}"
        if not _same_values(workload, side):
            yield f"{name}'s values differ from ours by {side['value_gap']:.2g}"
        if side["versions"].get("jax", jax_version) != jax_version:
            yield f"{name} ran on JAX {side['versions']['jax']}, not {jax_version}"


def _share_learned(workload: Workload, side: dict[str, Any]) -> float | None:
    if workload.learned is None:
        return None
    scores = side.get("scores") or [math.nan]
    return sum(score >= workload.learned for score in scores) / len(scores)


def _learned(workload: Workload, side: dict[str, Any]) -> bool:
    return side["share_learned"] is None or side["share_learned"] >= workload.share


def _same_updates(workload: Workload, ours: dict[str, Any], theirs: dict[str, Any]) -> bool:
    """Libraries differ by one on whether the step that ends the warm-up already learns."""
    return not workload.same_updates or abs(ours.get("updates", 0) - theirs.get("updates", 0)) <= 1


def _same_values(workload: Workload, side: dict[str, Any]) -> bool:
    """Two answers within `tol` of the truth are within twice that of each other."""
    return "value_gap" not in side or side["value_gap"] <= 2 * workload.settings["tol"]
