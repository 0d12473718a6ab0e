"""The benchmark's bookkeeping. Nothing here depends on how long anything takes."""

import json
import sys

import pytest

from benchmarks import __main__ as cli
from benchmarks.lineup import OURS
from benchmarks.measure import measure
from benchmarks.process import Worker
from benchmarks.verdict import judge
from benchmarks.workloads import WORKLOADS, Target

MACHINE = {"jax": "0.10.2", "platform": "cpu", "device": "cpu", "python": "3", "cores": 1, "processor": "any"}
STAND_IN = """
import sys
from benchmarks.sides.exchange import report_values
from benchmarks.worker import Trial, serve

name, value, diary = sys.argv[1:]

def run():
    print("chatter that is not a reply")
    with open(diary, "a") as file:
        file.write(name[0])

serve([], solve=lambda s: Trial(10, run, lambda _: report_values(s, [0.0, float(value)])))
"""


@pytest.fixture
def stand_in(tmp_path):
    return lambda name, value=0.0: [sys.executable, "-c", STAND_IN, name, str(value), str(tmp_path / "diary")]


def side(rate, **changes):
    return {"rate": rate, "updates": 1000, "scores": [500.0], "versions": {}} | changes


def test_sides_take_turns_and_their_values_are_compared(stand_in, tmp_path):
    workload = WORKLOADS["random-mdp"]
    sides, errors = measure(workload, {OURS: stand_in("a"), "peer": stand_in("b", 0.5)}, tmp_path)
    assert not errors
    assert (tmp_path / "diary").read_text() == "ab" * (1 + workload.repeats)
    assert len(sides["peer"]["seconds"]) == workload.repeats
    assert judge(workload, sides, "0.10.2")["flags"] == ["peer's values differ from ours by 0.5"]


def test_the_ratio_is_against_the_fastest_and_the_target_follows_the_jax_version():
    sides = {OURS: side(30), "slow": side(1), "fast": side(20)}
    old, new = (judge(WORKLOADS["dqn-sweep"], sides, version) for version in ("0.10.2", "0.12.0"))
    assert (old["fastest_other"], old["ratio"], old["flags"]) == ("fast", 1.5, [])
    assert old["met"] == {"must": False, "goal": False}
    assert new["met"] == {"must": True, "goal": False}
    assert WORKLOADS["slippery-grid"].target("0.10.2") == Target()


@pytest.mark.parametrize(
    ("fault", "flag"),
    [({"updates": 500}, "updates"), ({"scores": [9.0]}, "did not learn"), ({"scores": []}, "did not learn")],
)
def test_speed_without_the_work_meets_no_target(fault, flag):
    verdict = judge(WORKLOADS["dqn-sweep"], {OURS: side(100, **fault), "peer": side(1)}, "0.10.2")
    assert not any(verdict["met"].values())
    assert flag in verdict["flags"][0]


@pytest.mark.parametrize("gpu", [False, True])
@pytest.mark.parametrize("options", [[], ["--quick"], ["--length", "0.001"]])
def test_every_run_is_whole_rollouts_past_its_warm_up(options, gpu):
    for workload in cli.choose(cli.parse(options), gpu).values():
        s = workload.settings
        if "total_steps" in s:
            assert s["total_steps"] > s.get("warmup_steps", 0)
            assert s["total_steps"] % (s["num_envs"] * s.get("rollout_steps", 1)) == 0


def test_a_failed_or_absent_side_is_reported_and_the_rest_is_saved(stand_in, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(cli, "describe_machine", lambda: MACHINE)
    others = {OURS: stand_in("a"), "peer": stand_in("b"), "broken": [sys.executable, "-c", "exit('no luck')"]}
    (tmp_path / "more.json").write_text(json.dumps({"forest": others | {"typo": [str(tmp_path / "missing")]}}))
    assert cli.main(["forest", "--out", str(tmp_path), "--external", str(tmp_path / "more.json")]) == 1
    table = capsys.readouterr().out
    assert "broken failed: no luck" in table and "typo failed" in table and "mdpax was skipped" in table
    assert json.loads((tmp_path / "results.json").read_text())["workloads"]["forest"]["fastest_other"] == "peer"
    assert (tmp_path / "ratios.png").exists()


@pytest.mark.parametrize("argv", [["nope"], ["--repeats", "0"], ["--peers", "nowhere"], ["--external", "nothing"]])
def test_bad_options_are_refused(argv):
    with pytest.raises(SystemExit, match="2"):
        cli.parse(argv)


def test_a_side_keeps_the_callers_import_path(tmp_path, monkeypatch):
    (tmp_path / "elsewhere.py").write_text("from benchmarks.worker import serve\nserve([])")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    worker = Worker([sys.executable, "-P", "-m", "elsewhere"], tmp_path / "log")
    assert worker.ask("greet") == {"versions": {}}
    worker.close()
