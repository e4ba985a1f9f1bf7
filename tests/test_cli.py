import json
import re
import subprocess
import sys

import pytest

from repjax import load
from repjax._config import registry


@pytest.mark.slow
def test_scaling_passes_seqrepl_and_fails_re_on_real_runs(run_cli, tmp_path):
    flags = "--d 12,24,48 --r 2,6 --N 1e4,1e6 --tau 100,400,1600 --seeds 64 --policy seqrepl,re"
    process = run_cli("scaling", *flags.split(), "--logs", "3")
    assert process.returncode == 0, process.stderr
    assert process.stdout.startswith("The mean regret of seqrepl is consistent")
    assert "100%" in process.stderr
    assert "regret of re is inconsistent with d√(τrN) + τr√N" in process.stdout
    assert process.stdout.endswith("The report is runs/scaling/report.html\n")
    fits = json.loads((tmp_path / "runs/scaling/fit.json").read_text())
    assert [fit["verdict"] for fit in fits.values()] == ["consistent", "inconsistent"]
    assert (fits["re"]["logs"], fits["re"]["loose_along"]) == (3, ["r"])
    assert fits["seqrepl"]["exponents"]["first"]["d"]["value"] == pytest.approx(1, abs=0.15)
    assert set(fits["seqrepl"]["constants"]["first"]) == {"value", "low", "high"}


@pytest.mark.slow
def test_scaling_tests_the_papers_bound_without_seqrepl(run_cli):
    process = run_cli(
        "scaling", *["--d", 6, "--r", 2, "--N", "400,1e4", "--seeds", 32, "--policy", "re"]
    )
    assert "inconclusive about d√(τrN) + τr√N" in process.stdout


@pytest.mark.slow
def test_sweep_report_and_export_work_together(run_cli, tmp_path):
    (tmp_path / "spec.toml").write_text(
        'seeds = 8\n[env]\nname = "subspace"\nd = 3\nr = [1, 4]\nnoise = [0.5, 1]\ntau = 5\n'
        '[[policy]]\nname = "re"\n'
    )
    process = run_cli("sweep", "spec.toml", "--out", "a")
    assert process.returncode == 0 and "warning: Skipped 2 of the cells" in process.stderr
    mean = load(tmp_path / "a").regret.sel(r=1, noise=1).mean().item()
    assert f"{mean:,.0f} ± " in process.stdout and "skipped" in process.stdout
    assert run_cli("report", "a").returncode == 0
    page = (tmp_path / "a/report.html").read_text(encoding="utf-8")
    assert "bound" not in page and "theorem" not in page + process.stdout
    process = run_cli("report", "a", "--out", "spec.toml/b")
    assert process.returncode == 2
    assert "cannot be written to" in process.stderr
    assert "--out" in process.stderr
    process = run_cli(
        "report", "a", "--out", "b", "--bound", "d*noise", "--where", "r<9", "--width", "4"
    )
    assert "re is inconclusive about dσ" in process.stdout and (tmp_path / "b/report.html").exists()
    assert run_cli("export", "a", "a.csv").returncode == 0
    assert len((tmp_path / "a.csv").read_text().splitlines()) == 1 + 4 * 8


@pytest.mark.slow
def test_simple_regret_of_re_follows_its_falling_bound(run_cli, tmp_path):
    # The mean is about (d − 1)/(2√N) while d ≪ √N. Here d/√N ≤ 0.04, and (d − 1)/d ≥ 0.93.
    (tmp_path / "spec.toml").write_text(
        'seeds = 256\nmetrics = ["simple_regret"]\n'
        '[env]\nname = "subspace"\nd = [16, 32, 64]\nr = 2\nN = [4e6, 4e7, 4e8]\ntau = 10\n'
        '[[policy]]\nname = "re"\n'
    )
    assert "simple_regret" in run_cli("sweep", "spec.toml", "--out", "a").stdout
    results = load(tmp_path / "a")
    ratios = results.simple_regret.mean("seed") / ((results.d - 1) / (2 * results.N**0.5))
    assert abs(ratios - 1).max() < 0.05
    for bound, verdict in (("d/sqrt(N)", "consistent"), ("d/N", "inconsistent")):
        process = run_cli("report", "a", "--metric", "simple_regret", "--bound", bound)
        assert process.stdout.startswith(f"The mean simple_regret of re is {verdict} with")
        assert json.loads((tmp_path / "a/fit.json").read_text())["re"]["verdict"] == verdict


@pytest.mark.slow
def test_scaling_measures_the_built_in_metric_that_it_fits(run_cli, tmp_path):
    flags = "--d 6 --r 2 --N 1e4,1e6 --tau 10 --seeds 64 --policy re --metric simple_regret"
    assert "A verdict needs a bound" in run_cli("scaling", *flags.split()).stdout
    fit = json.loads((tmp_path / "runs/scaling/fit.json").read_text())["re"]
    assert fit["power_law"]["N"]["value"] == pytest.approx(-0.5, abs=0.04)


def test_report_rejects_a_metric_that_the_spec_did_not_request(run_cli, small_sweep):
    process = run_cli("report", small_sweep, "--out", "a", "--metric", "simple_regret")
    assert process.returncode == 2
    assert 'metrics = ["simple_regret"]' in process.stderr


def test_list_shows_every_name_with_its_defaults():
    command = [sys.executable, "-X", "utf8", "-m", "repjax", "list"]
    listing = subprocess.check_output(command, encoding="utf-8")
    names = registry.POLICIES | registry.ENVIRONMENTS | registry.METRICS
    assert all(f"  {name}: " in listing for name in names)
    assert "c1 = 2" in listing and "N = 10000" in listing


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("scaling --N 2.5", "N = 2.5 must be an integer"),
        ("scaling --d 12,x", '--d has "x"'),
        ("scaling --bound tua*N", 'Did you mean "tau"'),
        ("scaling --where d=3", "cannot be read"),
        ("scaling --logs nan", "--logs = nan must be a finite number"),
        ("scaling --tua 3", "--tau"),
        ("scaling --policy seqrpl", 'Did you mean "seqrepl"'),
        ("scaling --out broken.toml/a", "cannot be written to"),
        ("sweep missing.toml --out a", "missing.toml: cannot be read"),
        ("sweep broken.toml --out a", "line 1"),
        ("sweep good.toml", "--out is missing"),
        ("sweep good.toml --out a --shard 4/3", '--shard is "4/3"'),
        ("sweep good.toml --out a --workers 0", "workers = 0 is too small"),
        ("sweep good.toml --out a --workers 2 --scheduler x", "Keep one"),
        ("sweep good.toml --out a --scheduler nonsense://", "cannot be reached"),
        ("sweep saved.toml --out a", 'Did you mean "tau"'),
        ("sweep negative.toml --out a", "c1 = -1 is too"),
        ("merge nowhere --out a", "does not exist"),
        ("report nowhere", "does not exist"),
    ],
)
def test_invalid_input_exits_with_2_and_no_traceback(run_cli, tmp_path, arguments, message):
    (tmp_path / "broken.toml").write_text("seeds = = 1")
    (tmp_path / "good.toml").write_text('env = {name = "subspace"}\npolicy = [{name = "re"}]')
    (tmp_path / "saved.toml").write_bytes(
        '\ufeff[env]\r\nname = "subspace"\r\nTau = 3\r\n'.encode()
    )
    negative = 'env = {name = "arms"}\npolicy = [{name = "seqrepl", c1 = [1, -1]}]'
    (tmp_path / "negative.toml").write_text(negative)
    process = run_cli(*arguments.split())
    assert (process.returncode, process.stdout) == (2, "") and message in process.stderr


def test_help_needs_no_jax():
    command = [sys.executable, "-X", "importtime", "-m", "repjax", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Usage" in process.stdout
    assert "| typer" in process.stderr and not re.search(r"\| +jax\b", process.stderr)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
@pytest.mark.parametrize(
    ("top_level", "env", "policy", "message"),
    [
        ("seeds = 1e8", "", "", "seeds = 100000000"),
        ("", "d = 4097", "", "d = 4097"),
        ("", "N = 1e13", "", "N = 10000000000000"),
        ("", "tau = 1e8", "", "tau = 100000000"),
        ("", "d = {0}\nN = {0}", "", "cells are too many"),
        ("", "N = {0}", "c1 = {0}", "GB of memory"),
        ("#" * 10**6, "", "", "larger than 1 MB"),
    ],
    ids=range(7),
)
def test_input_past_the_limits_is_rejected_under_a_memory_limit(
    tmp_path, top_level, env, policy, message
):
    text = f'{top_level}\n[env]\nname = "subspace"\n{env}\n[[policy]]\nname = "seqrepl"\n{policy}'
    (tmp_path / "spec.toml").write_text(text.format(list(range(1, 2001))))
    command = f"ulimit -v 2000000; exec '{sys.executable}' -m repjax sweep spec.toml --out a"
    process = subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 2
    assert message in process.stderr
    assert "Traceback" not in process.stderr


def test_scaling_rejects_an_unknown_metric_before_it_runs(run_cli, tmp_path):
    completed = run_cli("scaling", "--policy", "re", "--metric", "truncated_task")
    assert completed.returncode == 2 and 'Did you mean "truncated_tasks"' in completed.stderr
    assert not (tmp_path / "runs").exists()
