"""What an output directory keeps when another spec runs in it, or the file system fails."""

import errno
import os
import shutil
from pathlib import Path

import pytest

from repjax import load, report, run_sweep
from repjax.report import page
from repjax.report.figures import ReportFigure
from repjax.report.style import create_figure
from repjax.sweep.store.output_directory import save_results

SPEC = """
seeds = 32
policy = [{ name = "re" }]
env = { name = "subspace", d = 6, r = 2, N = 400, tau = 20, noise = %s }
"""


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    """Specs 1 and 2 have run in `out`, so `previous/` has results too. Spec 3 has not."""
    directory = tmp_path_factory.mktemp("template")
    for noise in (1, 2, 3):
        (directory / f"{noise}.toml").write_text(SPEC % noise)
    for noise in (1, 2):
        run_sweep(directory / f"{noise}.toml", directory / "out", progress=False)
    (directory / "out/report.html").write_text("report of spec 2")
    return directory


@pytest.fixture
def output_directory(template_directory, tmp_path):
    shutil.copytree(template_directory, tmp_path, dirs_exist_ok=True)
    return tmp_path / "out"


def inject_estale(monkeypatch, failing_path):
    """Make every query about `failing_path` fail, as a stale NFS handle does."""

    def wrap_query(query):
        def run_query(path=".", *arguments, **options):
            if not isinstance(path, int) and Path(os.fsdecode(path)).absolute() == failing_path:
                raise OSError(errno.ESTALE, os.strerror(errno.ESTALE), str(path))
            return query(path, *arguments, **options)

        return run_query

    for name in ("stat", "lstat", "listdir", "scandir"):
        monkeypatch.setattr(os, name, wrap_query(getattr(os, name)))


@pytest.mark.parametrize("name", ["results.nc", "plan.nc", "report.html", "previous", "pieces"])
def test_estale_stops_another_spec_and_changes_no_file(
    output_directory, name, run_cli, monkeypatch
):
    before = read_files(output_directory)
    with monkeypatch.context() as patch:
        inject_estale(patch, output_directory / name)
        process = run_cli("sweep", "3.toml", "--out", "out")
    assert process.returncode == 2
    assert f'{name}" cannot be read ({os.strerror(errno.ESTALE)})' in process.stderr
    assert read_files(output_directory) == before

    assert run_cli("sweep", "3.toml", "--out", "out").returncode == 0
    after = read_files(output_directory)
    assert after["previous/results-1.nc"] == before["previous/results-1.nc"]
    assert after["previous/results-2.nc"] == before["results.nc"]
    assert after["previous/report-2/report.html"] == before["report.html"]


def test_estale_at_the_end_of_a_sweep_changes_no_file(output_directory, monkeypatch):
    before = read_files(output_directory)
    results = load(output_directory)
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="cannot be read"):
        inject_estale(patch, output_directory / "results.nc")
        save_results(output_directory, results)
    assert read_files(output_directory) == before


@pytest.mark.parametrize("command", [("report", "out"), ("merge", "out", "--out", "merged")])
def test_estale_is_not_treated_as_missing_work(output_directory, command, run_cli, monkeypatch):
    name = "results.nc" if command[0] == "report" else "pieces"
    inject_estale(monkeypatch, output_directory / name)
    process = run_cli(*command)
    assert process.returncode == 2 and "cannot be read" in process.stderr


@pytest.mark.slow
def test_the_whole_report_of_club_is_archived_and_user_files_stay(tmp_path):
    env = {"name": "arms", "d": 4, "r": 4, "K": 10, "N": 100, "tau": 10, "clusters": 2}
    spec = {"seeds": 4, "env": env | {"arrivals": True, "noise": 0.1}, "policy": [{"name": "club"}]}
    output_directory = tmp_path / "out"
    results = run_sweep(spec, output_directory, progress=False)
    sweep_files = read_files(output_directory)
    report.write_report(results, output_directory)
    report_files = dict(read_files(output_directory).items() - sweep_files.items())
    assert {"figures/estimated_clusters.png", "figures/cluster_agreement.pdf"} <= set(report_files)
    user_files = {"figures/mine.png": b"figure", "notes.tex": b"notes"}
    for name, content in user_files.items():
        (output_directory / name).write_bytes(content)

    (tmp_path / "spec.toml").write_text(SPEC % 1)
    run_sweep(tmp_path / "spec.toml", output_directory, progress=False)
    assert read_files(output_directory / "previous/report-1") == report_files
    remaining_files = read_files(output_directory)
    assert not remaining_files.keys() & report_files.keys()
    assert user_files.items() <= remaining_files.items()


def test_a_report_cannot_write_a_file_that_would_not_be_archived(output_directory, monkeypatch):
    monkeypatch.setattr(
        page, "generate_figures", lambda *_: [ReportFigure("unlisted", "", create_figure("column"))]
    )
    before = read_files(output_directory)
    with pytest.raises(RuntimeError, match=r"figures/unlisted\.png"):
        report.write_report(load(output_directory), output_directory)
    assert read_files(output_directory) == before
