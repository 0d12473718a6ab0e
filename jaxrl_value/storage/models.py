"""A finite model in a run folder."""

from pathlib import Path

from jaxrl_value.mdp.checks import sealed
from jaxrl_value.mdp.model import MDP
from jaxrl_value.mdp.outcomes import Listed, Outcomes, Padded
from jaxrl_value.mdp.precision import Roundoff
from jaxrl_value.parts.archive import read_file, write_file
from jaxrl_value.parts.node import fields_of


def write_model(path: Path, mdp: MDP) -> None:
    fields = fields_of(mdp)
    stored = fields_of(fields.pop("outcomes"))
    write_file(path, stored.pop("columns")._asdict() | stored | fields)


def read_model(path: Path) -> MDP:
    fields = read_file(path)
    columns = Outcomes(*map(fields.pop, Outcomes._fields))
    outcomes = Listed(columns, *map(fields.pop, ("pair", "pairs", "width"))) if "pair" in fields else Padded(columns)
    off = fields.pop("roundoff", None)
    return sealed(MDP(outcomes, **fields, roundoff=off and Roundoff(*off)))
