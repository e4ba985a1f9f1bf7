"""One pass through every dependency. `.ci/smoke` runs it on other releases of them."""

import json

import numpy as np
import pandas as pd
import pytest
from agreement import assert_mean
from test_streams import STREAMS_FILE, compute_regrets

import repjax
from repjax.analysis import expected_regret

pytestmark = [pytest.mark.slow, pytest.mark.optimised]


@pytest.mark.parametrize("name", ["adarepl", "linucb", "dqn"])
def test_a_seed_gives_the_stored_numbers(name):
    expected = json.loads(STREAMS_FILE.read_text())[name]
    np.testing.assert_allclose(compute_regrets(name), expected, rtol=1e-3)


def test_a_table_becomes_a_stored_sweep_a_report_and_a_csv(run_cli, tmp_path, monkeypatch):
    monkeypatch.setenv("REPJAX_CACHE", str(tmp_path / "cache"))
    tasks = np.random.default_rng(0).normal(size=(400, 3))
    tasks /= np.linalg.norm(tasks, axis=1, keepdims=True)
    pd.DataFrame(tasks, columns=list("xyz")).to_csv("tasks.csv", sep=";", decimal=",")
    (tmp_path / "spec.toml").write_text(
        'seeds = 16\npolicy = [{name = "re"}]\n[env]\nname = "dataset"\ntasks = "tasks.csv"\n'
        'order = "resample"\nN = [1e4, 1e6]\ntau = [20, 40]\n'
    )
    for command in ("sweep spec.toml --out a --workers 1", "report a", "export a a.csv", "list"):
        process = run_cli(*command.split())
        assert process.returncode == 0, process.stderr
    assert_mean(repjax.load("a").regret.sel(N=1e4, tau=40), 40 * expected_regret(3, 1e4))
    assert len(pd.read_csv("a.csv")) == 4 * 16 and (tmp_path / "a/figures/scaling.pdf").exists()
    assert "0 of 4 cells to compute" in run_cli("sweep", "spec.toml", "--out", "a").stderr
    (program,) = [file for file in (tmp_path / "cache").iterdir() if file.stat().st_size > 1000]
    stored = program.read_bytes(), program.stat().st_ino
    assert run_cli("sweep", "spec.toml", "--out", "b", "--workers", "1").returncode == 0
    assert (program.read_bytes(), program.stat().st_ino) == stored
    np.testing.assert_array_equal(repjax.load("b").regret, repjax.load("a").regret)


def test_ratings_from_a_file_equal_those_from_a_frame(tmp_path):
    rng = np.random.default_rng(0)
    user, item = np.nonzero(rng.random((90, 60)) < 0.5)
    frame = pd.DataFrame({"user": user, "item": item, "rating": rng.integers(1, 6, user.size)})
    (tmp_path / "r.dat").write_text(frame.to_csv(index=False, header=False).replace(",", "::"))
    from_file = repjax.envs.Ratings(ratings=tmp_path / "r.dat", columns=[1, 2, 3])
    np.testing.assert_equal(from_file.features, repjax.envs.Ratings(ratings=frame).features)


def test_planning_sums_a_geometric_series():
    solution = repjax.planning.value_iteration(repjax.planning.TabularMDP([[[1]]], [[2]]), 0.9)
    assert solution.converged and solution.values[0] == pytest.approx(20)
