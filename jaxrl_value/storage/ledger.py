"""The list of a folder's runs. It only grows: a request finds its runs in it by setting and seed, or adds them."""

import dataclasses
import json
from collections.abc import Iterable
from typing import Any

from jaxrl_value.errors import InputError
from jaxrl_value.experiments import format_1, identity
from jaxrl_value.experiments.identity import Identity
from jaxrl_value.experiments.labels import label
from jaxrl_value.experiments.plan import Setting, Sweep, Values, combinations
from jaxrl_value.parts.archive import FORMAT, decode, encode, has_foreign
from jaxrl_value.storage.descriptions import describe_env, difference


class Foreigner(InputError):
    """A request is for another experiment than the ledger's."""


@dataclasses.dataclass
class Ledger:
    """All fields are JSON data.

    Attributes:
        rules: The format in which the folder was started. Its runs keep that format's conventions.
        agent, env: Their descriptions, from which they can be made again unless they are a user's own code.
        identity: Theirs, before a grid changes them. Format 1 has none.
        settings: For each, its "values", their "labels", and how its identity differs: what is "changed" and "absent".
        runs: The setting and the seed of each.
        groups: The runs that train together, and so round alike when they resume.
        batches: For each group, the call that added it. The groups of a call share their compiled programs.
    """

    rules: int
    agent: Any
    env: dict[str, Any]
    identity: Identity | None
    settings: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    runs: list[list[int]] = dataclasses.field(default_factory=list)
    groups: list[list[int]] = dataclasses.field(default_factory=list)
    batches: list[int] = dataclasses.field(default_factory=list)

    @classmethod
    def empty(cls, sweep: Sweep) -> "Ledger":
        return cls(FORMAT, encode(sweep.agent), describe_env(sweep.env), sweep.identity)

    @classmethod
    def of(cls, stored: dict[str, Any]) -> "Ledger":
        if stored["format"] > 1:
            return cls(**{field.name: stored[field.name] for field in dataclasses.fields(cls)})
        points = combinations(dict(stored["grid"]))
        settings = [{"values": values, "labels": {k: label(decode(x)) for k, x in values.items()}} for values in points]
        runs = [[setting, seed] for setting in range(len(points)) for seed in stored["seeds"]]
        return cls(
            1, stored["agent"], stored["env"], None, settings, runs, stored["groups"], [0] * len(stored["groups"])
        )

    def identity_of(self, setting: int) -> Identity | None:
        entry = self.settings[setting]
        if self.identity is None or "changed" not in entry:
            return None
        return {name: x for name, x in self.identity.items() if name not in entry["absent"]} | entry["changed"]

    def values_of(self, setting: int, own: Iterable[Values] = ()) -> Values:
        """A setting's values. Those that are a user's own are taken from the first of `own` that has them."""
        entry = self.settings[setting]
        values = {name: decode(x) for name, x in entry["values"].items()}
        for name in [name for name, x in values.items() if has_foreign(x)]:
            alike = [point[name] for point in own if name in point and encode(point[name]) == entry["values"][name]]
            labelled = [x for x in alike if label(x) == entry["labels"][name]]
            values[name] = next(iter(labelled or alike), values[name])
        return values

    def admit(self, sweep: Sweep) -> list[int]:
        """The ledger's number for each setting of the request. New ones are added; another experiment is refused."""
        if self.identity is None:
            self._identify(sweep)
        assert self.identity is not None
        known: dict[str, list[tuple[int, Identity]]] = {}
        for i in range(len(self.settings)):
            if found := self.identity_of(i):
                known.setdefault(identity.bucket(found), []).append((i, found))
        by_labels = {_text(entry["labels"]): i for i, entry in enumerate(self.settings)}
        numbers = []
        for setting in sweep.settings:
            peers, namesake = (
                known.setdefault(identity.bucket(setting.identity), []),
                by_labels.get(_text(setting.labels)),
            )
            same = [i for i, found in peers if not identity.difference(found, setting.identity)]
            if not same:
                there = None if namesake is None else self.identity_of(namesake)
                if other := identity.difference(self.identity, sweep.identity) or (
                    there and identity.difference(there, setting.identity)
                ):
                    raise Foreigner(other)
                same = [len(self.settings)]
                peers.append((same[0], setting.identity))
                self.settings.append(
                    {"values": encode(setting.values)["dict"], "labels": setting.labels} | self._changes(setting)
                )
            numbers.append(namesake if namesake in same else same[0])
        return numbers  # type: ignore[return-value]

    def rebuild(self, number: int, sweep: Sweep) -> Setting | None:
        """A stored setting that the request does not name, if the request's agent and environment can make it."""
        values = self.values_of(number, sweep.points)
        try:
            (setting,) = sweep.settings_at([values]) if not has_foreign(values) else (None,)
        except InputError:
            return None
        there = self.identity_of(number)
        return None if setting is None or (there and identity.difference(there, setting.identity)) else setting

    def _changes(self, setting: Setting) -> dict[str, Any]:
        assert self.identity is not None
        changed = {
            name: x for name, x in setting.identity.items() if name not in self.identity or self.identity[name] != x
        }
        return {"changed": changed, "absent": sorted(self.identity.keys() - setting.identity.keys())}

    def _identify(self, sweep: Sweep) -> None:
        """Format 1 holds only descriptions. A request that fits them lends its identities."""
        env = describe_env(sweep.env)
        given = {
            k: x
            for k, x in self.env["options"].items()
            if k in env["options"] or not format_1.is_idle(sweep.env, k, decode(x))
        }
        there = {"agent": self.agent, "env": self.env | {"options": given}, "keep": "last", "start_from": None}
        here = {
            "agent": format_1.described(sweep.agent, self.agent),
            "env": env,
            "keep": sweep.evaluation.keep,
            "start_from": sweep.start and "given",
        }
        if other := difference(there, here):
            raise Foreigner(other)
        self.identity = sweep.identity
        unmatched = {i: encode(setting.values)["dict"] for i, setting in enumerate(sweep.settings)}
        for number, entry in enumerate(self.settings):
            match = next((i for i, values in unmatched.items() if values == entry["values"]), None)
            unmatched.pop(match, None)  # type: ignore[arg-type]
            if setting := self.rebuild(number, sweep) if match is None else sweep.settings[match]:
                entry |= self._changes(setting) | {"labels": setting.labels}


def _text(labels: Values) -> str:
    return json.dumps(labels, sort_keys=True)
