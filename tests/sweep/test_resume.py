import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from agreement import assert_same_results
from custom import Delegating
from hypothesis import given
from hypothesis import strategies as st

import repjax
from repjax import InputError, RepjaxWarning, SimulationError, load, run_sweep
from repjax.planning import ContextualBandit, TabularMDP
from repjax.policies import RE, LinTS, LinUCB
from repjax.simulation import result_schema, run_chunks
from repjax.sweep.execute import local
from repjax.sweep.run import Sweep
from repjax.sweep.spec import read_spec
from repjax.sweep.store.lock import lock_directory
from repjax.sweep.store.result_chunks import find_best_cover, find_gaps

TOML = 'seeds = 32\npolicy = [{name = "re"}]\n[env]\nname = "subspace"\nd = 6\nr = 2\ntau = 20\n'


def make_spec(seeds=32, policy=({"name": "re"},), **env):
    env_values = {"name": "subspace", "d": 6, "r": 2, "N": [400, 900], "tau": 20}
    return {"seeds": seeds, "env": env_values | env, "policy": list(policy)}


def run_quietly(source, out=None):
    return run_sweep(source, out, progress=False)


def get_work_hashes(source):
    return set(Sweep(read_spec(source)).hashes.values())


@pytest.fixture
def computed(monkeypatch):
    """A log of each (N, tau, seeds) that is computed."""
    log = []

    def run_and_log(compiled, seeds, *arguments):
        log.extend((env.N, env.tau, seeds) for env in compiled.job.envs)
        return run_chunks(compiled, seeds, *arguments)

    monkeypatch.setattr("repjax.sweep.execute.local.run_chunks", run_and_log)
    return log


def test_more_seeds_and_longer_axes_compute_only_what_is_new(tmp_path, computed):
    first = run_quietly(make_spec(), tmp_path)
    computed.clear()
    xr.testing.assert_identical(run_quietly(make_spec(), tmp_path), first)
    assert not computed and not (tmp_path / "previous").exists()

    extended_spec = make_spec(80, [{"name": "re", "label": "renamed"}], N=[100, 900], tau=[10, 20])
    results = run_quietly(extended_spec, tmp_path)
    new_work = [(100, 10, range(80)), (100, 20, range(80)), (900, 10, range(80))]
    assert set(computed) == {*new_work, (900, 20, range(32, 80))}
    assert_same_results(results, run_quietly(extended_spec))
    xr.testing.assert_identical(load(tmp_path / "previous/results-1.nc"), first)

    computed.clear()
    assert_same_results(run_quietly(make_spec(), tmp_path), first)
    assert not computed


def test_a_chunk_with_more_seeds_than_requested_is_not_used(tmp_path):
    run_quietly(make_spec(48), tmp_path)
    assert_same_results(run_quietly(make_spec(32), tmp_path), run_quietly(make_spec(32)))


def test_the_work_hash_covers_every_input_of_a_result():
    variants = [
        make_spec(),
        make_spec(noise=2),
        make_spec(tau=21),
        make_spec(name="switching"),
        make_spec(policy=[{"name": "re", "explore_scale": 2}]),
        make_spec(policy=[{"name": "oracle"}]),
        *(
            make_spec() | options
            for options in ({"seed": 1}, {"dtype": "float64"}, {"engine": "rounds"})
        ),
    ]
    assert len(set().union(*map(get_work_hashes, variants))) == 2 * len(variants)
    assert get_work_hashes(
        make_spec(99, [RE()], N=[9e2, 4e2], noise=1) | {"engine": "tasks"}
    ) == get_work_hashes(make_spec())


@pytest.mark.slow
def test_an_edit_anywhere_in_the_package_changes_every_work_hash(tmp_path):
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(repjax.__file__).parent, tmp_path / "repjax", ignore=ignored)
    (tmp_path / "spec.toml").write_text(TOML)
    code = """
from repjax.sweep.run import Sweep, read_spec
print(*Sweep(read_spec("spec.toml")).hashes.values())
with open("repjax/protocols/pulls.py", "a") as file:
    file.write("ceil_product = lambda *factors, root=1: 60\\n")
print(*Sweep(read_spec("spec.toml")).hashes.values())
"""
    command = [sys.executable, "-c", code]
    original_hash, hash_before_reimport = subprocess.check_output(
        command, cwd=tmp_path, text=True
    ).split()
    hash_after_reimport, _ = subprocess.check_output(command, cwd=tmp_path, text=True).split()
    assert {original_hash} == get_work_hashes(tmp_path / "spec.toml")
    assert len({original_hash, hash_before_reimport, hash_after_reimport}) == 3


def test_the_work_hash_covers_a_nested_policy():
    inner = [RE(), RE(explore_scale=2), LinTS(), LinUCB()]
    assert len(get_work_hashes(make_spec(policy=map(Delegating, inner), N=400))) == len(inner)


def test_a_data_file_is_hashed_by_its_contents(tmp_path):
    def hash_data_file(name, text):
        (tmp_path / name).write_text(text)
        return get_work_hashes(
            {"env": {"name": "dataset", "tasks": tmp_path / name}, "policy": [RE()]}
        )

    assert (
        hash_data_file("a.csv", "5,2\n3,4\n")
        == hash_data_file("b.csv", "5,2\n3,4\n")
        != hash_data_file("a.csv", "5,2\n3,5\n")
    )


def test_an_object_in_an_environment_is_hashed_by_its_arrays():
    def hash_rewards(rewards):
        env = {"name": ContextualBandit, "mdp": TabularMDP([[[1], [1]]], [rewards])}
        return get_work_hashes({"env": env, "policy": {"name": "linucb"}})

    assert hash_rewards([0, 1]) == hash_rewards([0, 1]) != hash_rewards([1, 0])


def test_user_modules_are_hashed_by_their_computation_and_their_source_is_stored(
    tmp_path, computed
):
    (tmp_path / "spec.toml").write_text(TOML.replace('"re"', '"edited:Signed"'))
    source = (
        "from edited_sign import SIGN\nfrom repjax.policies import RE\n"
        "class Signed(RE):\n    def estimate(self, task):\n        return SIGN * task.note\n"
    )

    def write_and_hash(text, sign):
        for name, content in (("edited", text), ("edited_sign", f"SIGN = {sign}")):
            (tmp_path / f"{name}.py").write_text(content)
        return get_work_hashes(tmp_path / "spec.toml")

    negated_hashes = write_and_hash(source, -1)
    commented_hashes = write_and_hash(source + "# edited", 1)
    expected_hashes = write_and_hash(source, 1)
    assert negated_hashes != commented_hashes == expected_hashes
    results = run_quietly(tmp_path / "spec.toml", tmp_path / "out")
    provenance_directory = tmp_path / "out/provenance" / results.attrs["sweep_id"]
    assert (
        json.loads((provenance_directory / "versions.json").read_text())["packages"]["numpy"]
        == np.__version__
    )
    for name in ("edited", "edited_sign"):
        (tmp_path / f"{name}.py").unlink()
        del sys.modules[name]
    assert get_work_hashes(provenance_directory / "spec.toml") == expected_hashes


def test_a_local_class_is_hashed_by_its_computation():
    def hash_policy(offset):
        class Shifted(RE):
            def estimate(self, task):
                return task.note + offset

        return get_work_hashes(make_spec(policy=[Shifted()]))

    assert hash_policy(1.0) == hash_policy(1.0) != hash_policy(2.0)


@pytest.mark.parametrize("damage", ["cut", "flip", "swap"])
def test_a_damaged_chunk_is_detected_and_recomputed(tmp_path, computed, damage):
    expected = run_quietly(make_spec(), tmp_path)
    chunk_file, other_file = sorted((tmp_path / "pieces").iterdir())
    content = chunk_file.read_bytes()
    flipped = content[:2000] + bytes([content[2000] ^ 1]) + content[2001:]
    chunk_file.write_bytes(
        {"cut": content[:-99], "flip": flipped, "swap": other_file.read_bytes()}[damage]
    )
    (tmp_path / "results.nc").write_bytes(b"also damaged")
    computed.clear()
    with pytest.warns(RepjaxWarning, match=f"{chunk_file.name}.* is damaged"):
        xr.testing.assert_identical(run_quietly(make_spec(), tmp_path), expected)
    assert len(computed) == 1


@pytest.mark.parametrize("error", [OSError(errno.EIO, "Input/output error"), MemoryError()])
def test_a_transient_error_is_raised_and_changes_no_intact_chunk(tmp_path, monkeypatch, error):
    def read_or_raise(path, read=Path.read_bytes):
        if path.suffix == ".npz":
            raise error
        return read(path)

    run_quietly(make_spec(), tmp_path)
    before = sorted(tmp_path.rglob("*"))
    monkeypatch.setattr(Path, "read_bytes", read_or_raise)
    with pytest.raises((InputError, MemoryError), match=r"cannot be read \(Input|^$"):
        run_quietly(make_spec(), tmp_path)
    assert sorted(tmp_path.rglob("*")) == before


def test_a_report_is_archived_with_its_results(tmp_path):
    def write_report_files():
        (tmp_path / "figures").mkdir(exist_ok=True)
        for name in ("report.html", "fit.json", "figures/curves.pdf", "figures/mine.pdf"):
            (tmp_path / name).write_text(name)

    def list_file_names(directory):
        return {path.name for path in directory.rglob("*.*") if path.suffix != ".npz"}

    run_quietly(make_spec(), tmp_path)
    write_report_files()
    run_quietly(make_spec(), tmp_path)
    assert (tmp_path / "report.html").exists()
    run_quietly(make_spec(noise=2), tmp_path)
    assert list_file_names(tmp_path / "previous") == {
        "results-1.nc",
        "report.html",
        "fit.json",
        "curves.pdf",
    }
    assert list_file_names(tmp_path / "figures") == {"mine.pdf"}
    assert not (tmp_path / "fit.json").exists()
    (tmp_path / "results.nc").unlink()  # As if the report were of an unfinished sweep.
    write_report_files()
    run_quietly(make_spec(noise=2), tmp_path)
    assert (tmp_path / "previous/report-2/report.html").exists()


@pytest.mark.parametrize("guard", ["exit_on_signal('out')", "contextlib.nullcontext()"])
def test_without_flock_a_signal_still_releases_the_lock(tmp_path, guard):
    code = f"""
import contextlib, filelock, os, signal
from repjax.sweep.execute.signals import exit_on_signal
from repjax.sweep.store.lock import lock_directory
filelock.FileLock = filelock.SoftFileLock
with {guard}, lock_directory("out"):
    assert os.path.exists("out/.lock")
    signal.raise_signal(signal.SIGTERM)
"""
    process = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert process.returncode in (143, -15) and not (tmp_path / "out/.lock").exists()


def test_a_full_disk_is_reported_and_loses_no_stored_work(tmp_path, monkeypatch, computed, run_cli):
    monkeypatch.setattr(local, "SAVE_INTERVAL_SECONDS", 0)
    fsync = os.fsync

    def sync_until_full(file):
        if len(list(tmp_path.glob("pieces/*.npz"))) == 3:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(file)

    with monkeypatch.context() as patch, pytest.raises(InputError, match="No space left"):
        patch.setattr(os, "fsync", sync_until_full)
        run_quietly(make_spec(64), tmp_path)
    process = run_cli("report", tmp_path)
    assert process.returncode == 0 and "lacks 1 of its 2 cells" in process.stderr
    assert "Not finished yet" in (tmp_path / "report.html").read_text(encoding="utf-8")
    computed.clear()
    results = run_quietly(make_spec(64), tmp_path)
    assert computed == [(900, 20, range(32, 64))]
    assert_same_results(results, run_quietly(make_spec(64)))


def test_a_locked_directory_is_rejected(tmp_path):
    with (
        lock_directory(tmp_path),
        pytest.raises(InputError, match=r"in use by another .* delete .*\.lock"),
    ):
        run_quietly(make_spec(), tmp_path)
    assert run_quietly(make_spec(), tmp_path).regret.notnull().all()


class Failing(RE):
    def prepare(self, problem):
        return super().prepare(problem) * (1 + 0 / (problem.N - 900))

    def estimate(self, task):
        return {6: task.note}[self.problem.d]


def test_a_policy_that_raises_in_some_cells_runs_in_the_others(tmp_path):
    with pytest.raises(SimulationError, match="Failed in 3 of the cells") as failure:
        run_quietly(make_spec(policy=[{"name": Failing}], d=[5, 6]), tmp_path)
    assert "ZeroDivisionError" in str(failure.value) and "KeyError: 5 (" in str(failure.value)
    results = load(tmp_path).squeeze("policy")
    assert results.regret.notnull().all("seed").values.tolist() == [[False, False], [True, False]]
    assert "test_resume.py, line" in results.reason.values[0, 0]


def test_work_from_another_stream_version_is_kept_and_not_used(
    tmp_path, monkeypatch, computed, run_cli
):
    for name in ("old", "new"):
        run_quietly(make_spec(), tmp_path / name)
    newer_versions = result_schema.get_versions() | {"stream_version": 99}
    monkeypatch.setattr(result_schema, "get_versions", lambda *_: newer_versions)
    computed.clear()
    with pytest.warns(RepjaxWarning, match="stream version 4, not 99"):
        assert run_quietly(make_spec(), tmp_path / "new").attrs["stream_version"] == 99
    assert len(computed) == 2 and len(list(tmp_path.glob("new/pieces/*"))) == 4
    process = run_cli("merge", "old", "new", "--out", "both")
    assert process.returncode == 2 and "stream version 99, not 4" in process.stderr


def test_a_directory_in_a_newer_format_is_rejected_and_unchanged(tmp_path):
    run_quietly(make_spec(), tmp_path)
    plan = xr.load_dataset(tmp_path / "plan.nc").assign_attrs(format_version=7)
    plan.to_netcdf(tmp_path / "plan.nc")
    with pytest.raises(InputError, match="format version 7"):
        run_quietly(make_spec(N=100), tmp_path)
    assert load(tmp_path).N.size == 2


def test_an_unfinished_directory_in_format_1_still_opens():
    with pytest.warns(RepjaxWarning, match="lacks 1 of its 2 cells"):
        results = load(Path(__file__).parents[1] / "data/format-1-unfinished")
    finished = load(Path(__file__).parents[1] / "data/format-1.nc")
    for name, values in finished.sel(N=50).data_vars.items():
        if values.dtype.kind == "f":
            np.testing.assert_allclose(results[name].sel(N=50), values, 1e-4, 1e-4, err_msg=name)
    assert results.regret.sel(N=60).isnull().all()


def test_a_dry_run_lists_pending_work_and_writes_nothing(tmp_path, run_cli, computed):
    (tmp_path / "spec.toml").write_text(
        TOML + "N = [400, 900]\nnoise_kind = ['gaussian', 'uniform']"
    )
    run_quietly(make_spec(N=400), "out")
    computed.clear()
    before = sorted(tmp_path.rglob("*"))
    process = run_cli("sweep", "spec.toml", "--out", "out", "--dry-run")
    rows = [line.split()[-3:-1] for line in process.stdout.splitlines()[1:5]]
    assert rows == [["tasks", "0"], ["rounds", "32"], ["tasks", "32"], ["rounds", "32"]]
    assert all(word in process.stdout for word in ("3 are to run", "Time:", "Memory:", "Disk:"))
    assert not computed and sorted(tmp_path.rglob("*")) == before


def test_three_merged_shards_equal_one_run(tmp_path, run_cli, computed):
    (tmp_path / "spec.toml").write_text(TOML.replace("32", "700") + "N = [400, 900]")
    for i in (1, 2, 3):
        assert run_cli("sweep", "spec.toml", "--shard", f"{i}/3", "--out", i).returncode == 0
    assert sum(len(seeds) for *_, seeds in computed) == 2 * 700 and len(computed) == 4
    process = run_cli("merge", 1, 2, "--out", "all")
    assert process.returncode == 1 and "lacks 1 of its cells" in process.stderr
    assert run_cli("merge", "all", 3, "--out", "all").returncode == 0
    assert_same_results(load("all"), run_quietly("spec.toml"), rtol=1e-5)
    run_quietly(make_spec(), "other")
    assert "differ in their spec" in run_cli("merge", 1, "other", "--out", "x").stderr


@given(st.lists(st.builds(range, st.integers(0, 9), st.integers(0, 9)), max_size=6))
def test_the_best_cover_and_its_gaps_contain_each_seed_once(ranges):
    cover = find_best_cover(ranges)
    assert sorted(seed for seeds in cover + find_gaps(cover, range(10)) for seed in seeds) == list(
        range(10)
    )
    subsets = [
        [seed for i, seeds in enumerate(ranges) if mask >> i & 1 for seed in seeds]
        for mask in range(2 ** len(ranges))
    ]
    assert sum(map(len, cover)) == max(len(seed) for seed in subsets if len(seed) == len(set(seed)))
