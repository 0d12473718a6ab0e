"""The fused MLP of the benchmarks, as far as it goes without a GPU."""

import json

import jax
import pytest

import jaxrl_value as jv
from benchmarks.fused_mlp import __main__ as cli
from benchmarks.lineup import OURS


@pytest.mark.skipif(not cli.is_supported(jax.__version__), reason="Pallas's interpreter is too old")
def test_the_kernels_match_the_plain_form_in_the_interpreter():
    from benchmarks.fused_mlp.check import Case, verdict

    with jax.default_device(jax.devices("cpu")[0]):
        assert verdict(Case(2, 70, 5, jv.MLP((9,), layer_norm=True), 3), interpret=True)["matches"]


@pytest.mark.parametrize(
    "matches, rate, score, objection",
    [(True, 3, 500, None), (False, 3, 500, "differ"), (True, 1.5, 500, "no quicker"), (True, 3, 9, "did not learn")],
)
def test_the_command_passes_only_kernels_that_match_learn_and_win(
    monkeypatch, tmp_path, capsys, matches, rate, score, objection
):
    def measure(workload, commands, logs):
        sides = {name: {"rate": 1 if name == "plain" else 2, "scores": [500], "versions": {}} for name in commands}
        return sides | {"fused": sides[OURS] | {"rate": rate, "scores": [score]}}, {}

    monkeypatch.setattr(cli, "describe_machine", lambda: {"jax": "0.11.2", "platform": "gpu"})
    monkeypatch.setattr(cli, "check", lambda interpret: [{"case": "any", "matches": matches}])
    monkeypatch.setattr(cli, "measure", measure)
    assert cli.main(["--out", str(tmp_path)]) == bool(objection)
    assert (objection or "match and win") in capsys.readouterr().out.splitlines()[-1]
    saved = json.loads((tmp_path / "results.json").read_text())["workloads"]
    assert [result["ratios"]["fused over plain"] for result in saved.values()] == [rate] * 3
