import gc
import os
import subprocess
import sys
import warnings
import zlib
from contextlib import ExitStack

import jax
import matplotlib
import pytest
from compiling import compile_quickly, set_jax_cache, skip_optimiser, suspend_jax_cache
from hypothesis import settings

import repjax
from repjax.cli import main
from repjax.simulation import disk_cache

matplotlib.use("Agg")
os.environ["REPJAX_CACHE"] = "off"
gc.set_threshold(50_000, 20, 20)
jax.config.update("jax_traceback_in_locations_limit", 0)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--shard", default="1/1", help="run shard I of N of the test functions, as I/N"
    )


def pytest_configure(config):
    """Share compiled programs among the workers, and with later runs."""
    if hasattr(config, "cache"):
        set_jax_cache(str(config.cache.mkdir("jax")))


def pytest_collection_modifyitems(config, items):
    shard_number, shard_count = map(int, config.getoption("--shard").split("/"))
    if not 1 <= shard_number <= shard_count:
        raise pytest.UsageError(
            f"--shard is {shard_number}/{shard_count}. Use I/N with 1 <= I <= N."
        )

    def is_in_shard(item):
        # All cases of one function are in one shard, since they share compiled programs.
        function_id = item.nodeid.partition("[")[0]
        return zlib.crc32(function_id.encode()) % shard_count == shard_number - 1

    items[:] = filter(is_in_shard, items)


@pytest.fixture(autouse=True)
def compiler_settings(request):
    """Skip XLA's optimiser unless marked `optimised`. Quick tests also skip the seeds-last pass.

    A test marked `optimised` runs the same machine code as a user.
    """
    gc.freeze()  # JAX's caches hold millions of objects, which the collector would keep visiting.
    markers = {marker.name for marker in request.node.iter_markers()}
    with ExitStack() as stack:
        if markers & {"slow", "uncached"}:
            stack.enter_context(suspend_jax_cache())
        if "optimised" not in markers:
            stack.enter_context(skip_optimiser() if "slow" in markers else compile_quickly())
        yield


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsys):
    """A function that runs the CLI in an empty directory. It catches only SystemExit."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(disk_cache, "_selected_directory", [])

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["repjax", *map(str, arguments)])
        with warnings.catch_warnings(action="default"), pytest.raises(SystemExit) as exit_info:
            main()
        return subprocess.CompletedProcess(arguments, exit_info.value.code, *capsys.readouterr())

    return run_command


@pytest.fixture(scope="session")
def small_sweep(tmp_path_factory):
    """The output directory of a sweep with one shape, labels to escape and an impossible cell."""
    output_directory = tmp_path_factory.mktemp("sweep")
    spec = {
        "seeds": 32,
        "env": {"name": "subspace", "d": [1, 6], "r": 2, "N": [1e4, 400], "tau": [20, 40, 160]},
        "policy": [
            {"name": "seqrepl", "c1": [1, 2]},
            {"name": "re", "label": "<b>x</b> $a_$ ../x"},
            {"name": "re", "label": "=1+1"},
        ],
    }
    with (
        compile_quickly(),
        pytest.warns(repjax.RepjaxWarning, match="r = 2 is larger than d = 1"),
    ):
        repjax.run_sweep(spec, output_directory, progress=False)
    return output_directory
