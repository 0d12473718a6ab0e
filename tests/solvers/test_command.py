"""`jaxrl-value solve`, and the pictures."""

import json

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from jaxrl_value.cli.solve import solve
from jaxrl_value.errors import InputError
from jaxrl_value.mdp.catalog import make_model
from jaxrl_value.reports.solution_plots import AGENT, draw_state

app = typer.Typer()
app.command()(solve)


def run(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)


def test_values_and_equations_of_the_uniform_policy():
    text = run("TwoCell", "--gamma", 0.9, "--policy", "uniform", "--equations").stdout
    assert "0.45·v(L1) - 0.55·v(L2) = 0.5" in text
    assert "-2.250000  -2.750000" in text


def test_arrows_and_a_heat_map(tmp_path):
    text = run("FrozenLake-v1", "--env-set", "is_slippery=false", "--plot", tmp_path / "new" / "lake.png").stdout
    assert "  H → → G" in text and "Value at the start: 0.950990" in text
    assert (tmp_path / "new" / "lake.png").read_bytes().startswith(b"\x89PNG")


def test_json_is_strict_and_names_stay_text(tmp_path):
    path, name = tmp_path / "odd.csv", "[red]$\\bad{$\x1b[2J"
    path.write_text(f"state,action,next_state,probability,reward\n{name},x,b,1,1\nb,y,b,1,2\n")
    record = json.loads(run(path, "--gamma", 0.5, "--json").stdout, parse_constant=pytest.fail)
    assert record["states"] == [name, "b"]
    assert record["q"] == [[pytest.approx(3), None], [None, pytest.approx(4)]]
    text = run(path, "--equations", "--plot", tmp_path / "odd.svg").stdout
    assert "[red]$\\bad{$\\x1b[2J" in text and "\x1b" not in text


def test_a_tolerance_out_of_reach_is_reported():
    assert "Not converged" in run("TwoCell", "--tol", 1e-30).stderr


@pytest.mark.parametrize(
    "arguments",
    [("Taxi-v4", "--equations"), ("TwoCell", "--policy", "best"), ("TwoCell", "--plot", "x.doc"), ("CartPole-v1",)],
)
def test_mistakes(arguments):
    with pytest.raises(InputError):
        run(*arguments)


@pytest.mark.parametrize(("name", "state"), [("FrozenLake-v1", 14), ("Taxi-v4", 499), ("RandomMDP", 99)])
def test_frames_show_where_the_agent_is(name, state):
    first, later = (draw_state(make_model(name), at) for at in (0, state))
    assert first.dtype == np.uint8 and first.shape == later.shape and first.shape[2] == 3
    before, after = (np.argwhere((frame == AGENT).all(-1)).mean(0) for frame in (first, later))
    assert (before < 60).all() and (after > 200).all()
