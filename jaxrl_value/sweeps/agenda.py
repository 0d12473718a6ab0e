"""What a request leaves to do in a ledger: the runs to add, and the groups to train or to score."""

import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any

from jaxrl_value.errors import InputError
from jaxrl_value.experiments.plan import Setting, Sweep
from jaxrl_value.parts.transition import Spec
from jaxrl_value.storage.ledger import Ledger
from jaxrl_value.storage.own_code import revived, with_spaces
from jaxrl_value.storage.results import Result, places_in
from jaxrl_value.sweeps.grouping import by_signature, cut_into_groups
from jaxrl_value.sweeps.worker import Group, Worker


class Agenda:
    """A request's place in a ledger, which without a folder lists only that request."""

    def __init__(self, sweep: Sweep, admitted: tuple[Ledger, list[int]] | None) -> None:
        self.sweep = sweep
        self.ledger, self.numbers = admitted or (Ledger(sweep.rules, None, {}, None), list(range(len(sweep.settings))))
        self._settings: dict[int, Setting | None] = dict(zip(self.numbers[::-1], sweep.settings[::-1], strict=True))

    def grow(self) -> bool:
        """Add the runs that the ledger lacks, in groups that fit. Returns whether there were any."""
        ledger, known = self.ledger, set(map(tuple, self.ledger.runs))
        asked = dict.fromkeys((number, seed) for number in self.numbers for seed in self.sweep.seeds)
        first, new = len(ledger.runs), [key for key in asked if key not in known]
        ledger.runs += map(list, new)
        runs: dict[int, list[int]] = {}
        for run, (number, _) in enumerate(new, first):
            runs.setdefault(id(self._settings[number]), []).append(run)
        settings = [self.setting(own[0]) for own in runs.values()]
        groups = [
            group
            for alike in by_signature(settings)
            for group in cut_into_groups(alike, [runs[id(s)] for s in alike], self.sweep.series)
        ]
        ledger.groups += groups
        ledger.batches += [max(ledger.batches, default=-1) + 1] * len(groups)
        return bool(new)

    @functools.cached_property
    def wanted(self) -> list[int]:
        """The ledger's number for each run of the request."""
        runs = {(number, seed): run for run, (number, seed) in enumerate(self.ledger.runs)}
        return [runs[number, seed] for number in self.numbers for seed in self.sweep.seeds]

    @functools.cached_property
    def places(self) -> dict[int, list[int]]:
        return places_in(self.wanted)

    def setting(self, run: int) -> Any:
        """None for one that the request neither names nor can make."""
        number = self.ledger.runs[run][0]
        if number not in self._settings:
            self._settings[number] = self.ledger.rebuild(number, self.sweep)
        return self._settings[number]

    def group(self, number: int, runs: Sequence[int]) -> Group:
        numbers, seeds = zip(*(self.ledger.runs[run] for run in runs), strict=True)
        known = {own: self.setting(run) for own, run in dict(zip(numbers, runs, strict=True)).items()}
        return Group(number, list(runs), [known[own] for own in numbers], list(seeds))

    def groups(self) -> list[Group]:
        """The groups that hold runs of the request, with only those runs."""
        asked = ([run for run in runs if run in self.places] for runs in self.ledger.groups)
        return [self.group(number, runs) for number, runs in enumerate(asked) if runs]

    def complete(self, group: Group) -> Group:
        """With all of its runs, since they go on from one checkpoint."""
        whole = self.group(group.number, self.ledger.groups[group.number])
        for run, setting in zip(whole.runs, whole.settings, strict=True):
            if setting is None:
                labels = json.dumps(self.ledger.settings[self.ledger.runs[run][0]]["labels"])
                raise InputError(f"Unfinished runs were started together with the setting {labels}. Name it too.")
        return whole

    def work(self, left: list[Group]) -> Iterator[tuple[list[Setting], list[list[int]], list[Group]]]:
        """The settings that shared a program in the call that added them, with all their groups and those left."""
        for batch in dict.fromkeys(self.ledger.batches[group.number] for group in left):
            groups = [runs for runs, its in zip(self.ledger.groups, self.ledger.batches, strict=True) if its == batch]
            settings = {id(s): s for runs in groups for run in runs if (s := self.setting(run))}
            for alike in by_signature(settings.values()):
                own = set(map(id, alike))
                todo = [g for g in left if self.ledger.batches[g.number] == batch and id(g.settings[0]) in own]
                if todo:
                    yield alike, [runs for runs in groups if any(id(self.setting(run)) in own for run in runs)], todo

    def scored(self, group: Group, stored: Result, worker: Worker) -> Result:
        """A stored result may lack its scores, or have them from another number of episodes."""
        result = usable(stored, group.settings[0])
        if self.sweep.rules == 1:  # its descriptions may have missed a change, which reading the policy can show
            result.read_policy()
        if result.scores or worker.stop.is_set():
            return result
        whole = self.group(group.number, result.runs.tolist())
        return result if None in whole.settings else worker.scored(whole, result, 0)


def usable(result: Result, setting: Setting) -> Result:
    """A result from a file or another host holds none of a user's code, and in format 1 no spaces."""

    def spec() -> Spec:
        return setting.env.spec

    return result.with_policy(lambda policy: with_spaces(revived(policy, setting.agent, spec), spec))
