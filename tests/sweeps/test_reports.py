import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import jaxrl_value as jv
from jaxrl_value.reports import statistics
from tests.support import loop_world

SCORES = st.lists(st.integers(-9, 9), min_size=1, max_size=12).map(lambda values: np.array(values, float))


@given(SCORES)
def test_iqm_equals_scipys_trimmed_mean(scores):
    assert statistics.iqm(scores) == pytest.approx(stats.trim_mean(scores, 0.25))


@given(SCORES, SCORES)
def test_improvement_counts_the_pairs(x, y):
    wins = np.mean((x[:, None] > y) + 0.5 * (x[:, None] == y))
    assert statistics.improvement([x], [y])[0] == pytest.approx(wins)


def test_intervals_cover_the_truth_and_are_stratified():
    rng = np.random.default_rng(0)
    intervals = [statistics.iqm_interval(rng.normal(size=30)) for _ in range(100)]
    assert 88 <= sum(low < 0 < high for _, low, high in intervals) <= 99
    assert statistics.iqm_interval(np.zeros(4), np.ones(4)) == (0.5, 0.5, 0.5)
    assert np.isnan(statistics.iqm_interval(np.ones(1))[1:]).all()


def test_curves_and_thresholds():
    curves = np.array([[np.nan, 1, np.nan, 5], [2, 3, 3, 3]])
    assert_allclose(statistics.band(curves)[0], [np.nan, 2, 2, 4])
    assert statistics.first_reached(curves, np.array([10, 20, 30, 40]), 4).tolist() == [40, np.inf]


@pytest.fixture(scope="module")
def report():
    envs = jv.make_env("FrozenLake-v1", is_slippery=False), loop_world(name="=1+1 $x^$")
    agents = jv.QLearning(name="idle", learning_rate=0.0), jv.QLearning(epsilon=jv.Linear(1, 0, 0.5))
    grid = {"gamma": [0.9, 0.99]}
    return jv.Report(*(jv.train(a.replace(total_steps=20_000), e, 4, grid) for e in envs for a in agents))


def test_several_agents_and_envs_in_one_report(report):
    lake = report.summary(threshold=0.9).query("env == 'FrozenLake-v1'")
    assert lake["iqm"].tolist() == [0, 0, 1, 1] and lake["reached"].tolist() == [0, 0, 4, 4]
    assert np.isinf(lake["steps_to_threshold"][:2]).all() and (lake["steps_to_threshold"][2:] < 12_000).all()
    assert_allclose(lake["final_epsilon"], [0.1, 0.1, 0, 0], atol=1e-6)
    assert report.aggregate()["envs"].tolist() == [2] * 4
    assert report.improvement()["probability"].tolist() == [0.5, 0.75, 0.75]  # the second world is a tie


def test_written_files_keep_names_as_text(report, tmp_path):
    names = {path.name for path in report.write(tmp_path) if path.stat().st_size}
    assert {"curves.png", "comparison.png", "sensitivity-1.png", "metrics.csv", "improvement.csv"} <= names
    assert set(pd.read_csv(tmp_path / "summary.csv")["env"]) == {"FrozenLake-v1", "'=1+1 $x^$"}
    assert len(report.plot().axes[0].lines) == 4


def test_the_summary_shows_an_epsilon_that_never_fell():
    env = jv.make_env("TwoCell", max_steps=2)
    table = jv.train(jv.QLearning(epsilon=jv.PerEpisode(1, 0.997), total_steps=1000), env).summary()
    assert table["final_epsilon"][0] == pytest.approx(0.22, abs=0.005)


def test_agents_are_compared_only_under_equal_env_options():
    env, agents = jv.make_env("TwoCell"), (jv.QLearning(learning_rate=0.0, name="idle"), jv.QLearning())
    report = jv.Report(*(jv.train(a.replace(total_steps=2000), env, 2, {"env.max_steps": [4, 40]}) for a in agents))
    assert report.aggregate()[["agent", "envs", "iqm"]].values.tolist() == [["idle", 2, 0], ["QLearning", 2, 1]]
    assert report.improvement()["probability"].tolist() == [1]
    assert [panel.get_title() for panel in report.plot().axes] == ["TwoCell max_steps=4", "TwoCell max_steps=40"]
    assert len(report.plot_sensitivity().axes) == 1


def test_the_interval_of_an_improvement_is_scipys():
    x, y = np.random.default_rng(0).integers(9, size=(2, 30)) + np.array([[1], [0]])
    wanted = stats.bootstrap(
        (x, y), lambda x, y: stats.mannwhitneyu(x, y)[0] / 900, n_resamples=1500, method="percentile", rng=0
    )
    assert_allclose(statistics.improvement([x], [y])[1:], wanted.confidence_interval, atol=0.02)


def test_exact_returns_are_those_of_the_solver():
    env = jv.make_env("RandomMDP", num_states=7, max_steps=5)
    runs = jv.train(jv.QLearning(total_steps=30), env, 6, {"gamma": [0.5, 0.9]})
    wanted = [env.mdp.start @ jv.evaluate_policy(env.mdp, run.policy(range(7)), 1, horizon=5).v for run in runs]
    assert len(set(wanted)) > 3
    assert_allclose(runs.scores["score"], wanted)


@pytest.mark.parametrize("field, count", [("gamma", 1), ("gamma", 10), ("gamma", 100), ("env.p", 30)])
def test_figures_stay_readable(field, count):
    grid = {field: np.linspace(0.1, 0.9, count).round(3), "initial_value": [0.0]}
    report = jv.Report(jv.train(jv.QLearning(total_steps=50), jv.make_env("Forest", max_steps=5), 1, grid))
    for figure in report.plot(), report.plot_sensitivity("initial_value"):
        figure.draw_without_rendering()
        legend, whole = figure.legends[0].get_window_extent(), figure.bbox
        assert len(figure.axes) == 1 and legend.width < whole.width / 3 and legend.height < whole.height
        assert figure.legends[0].texts[-1].get_text().endswith("others") == (count > 10)
    figure = report.plot_comparison()
    figure.draw_without_rendering()
    rows = [text.get_window_extent() for text in figure.axes[0].get_yticklabels()]
    assert len(rows) == count and not any(a.overlaps(b) for a, b in itertools.pairwise(rows))
