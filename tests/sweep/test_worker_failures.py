"""Sweeps whose Dask workers exit. Each runs as a script, so that a hang is a timeout."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest

from repjax import load

pytestmark = pytest.mark.slow

TIMEOUT_SECONDS = 300
SWEEP_SOURCE = """
import dataclasses, multiprocessing, os, time
from pathlib import Path

def get_worker_exit_count():
    return len(list(Path().glob("exit-*")))

if __name__ == "__mp_main__" and get_worker_exit_count():
    {on_restart}

import repjax
from repjax.policies import RE
from repjax.protocols import param

class Offset(RE):
    value: float = param(0.0, low=0)

class Exiting(RE):
    exit_count: int = param(0, static=True)
    shift: float = 0.0

    def estimate(self, task):
        if multiprocessing.parent_process() and get_worker_exit_count() < self.exit_count:
            Path(f"exit-{{os.getpid()}}").touch()
            os._exit(1)
        return task.note + dataclasses.replace(self, shift=0.1).shift + Offset(value=1).value

def run_sweep(exit_count, output_directory, **options):
    env = dict(name="subspace", d=4, r=2, N=100, tau=4)
    spec = dict(seeds=4, env=env, policy=[Exiting(exit_count=exit_count)])
    repjax.run_sweep(spec, output_directory, progress=False, **options)

if __name__ == "__main__":
    {main}
"""


def run_script(directory, source, **variables):
    script = directory / "script.py"
    script.write_text(source)
    command = [sys.executable, str(script)]
    options = {"cwd": directory, "env": os.environ | variables, "start_new_session": True}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            stderr = process.communicate(timeout=TIMEOUT_SECONDS)[1]
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return process.returncode, stderr


def run_sweep_script(directory, main, on_restart="pass"):
    return run_script(directory, SWEEP_SOURCE.format(main=main, on_restart=on_restart))


def test_a_sweep_gives_the_local_result_after_its_only_worker_exits(tmp_path):
    main = "run_sweep(1, 'remote', workers=1); run_sweep(1, 'local')"
    exit_code, stderr = run_sweep_script(tmp_path, main)
    assert exit_code == 0 and "Traceback" not in stderr, stderr
    assert len(list(tmp_path.glob("exit-*"))) == 1
    expected_regret = load(tmp_path / "local").regret
    np.testing.assert_allclose(load(tmp_path / "remote").regret, expected_regret, rtol=1e-5)


def test_a_cell_that_always_kills_the_only_worker_fails(tmp_path):
    exit_code, stderr = run_sweep_script(tmp_path, "run_sweep(99, 'out', workers=1)")
    assert exit_code == 1 and "Failed in 1 of the cells" in stderr, stderr
    assert "Every worker that ran it died" in load(tmp_path / "out").reason.item()
    assert len(list(tmp_path.glob("exit-*"))) == 4


def test_a_sweep_raises_if_no_replacement_worker_starts(tmp_path):
    main = "run_sweep(1, 'out', workers=1)"
    exit_code, stderr = run_sweep_script(tmp_path, main, on_restart="os._exit(1)")
    assert exit_code == 1 and "the replacements failed to start" in stderr, stderr


def test_the_error_for_a_script_without_a_main_guard_suggests_one(tmp_path):
    source = (
        "import repjax\n"
        "spec = dict(seeds=4, env=dict(name='subspace'), policy=[dict(name='re')])\n"
        "repjax.run_sweep(spec, workers=1, progress=False)"
    )
    exit_code, stderr = run_script(tmp_path, source)
    assert exit_code == 1 and 'under `if __name__ == "__main__":`' in stderr.splitlines()[-1], (
        stderr
    )


RESTART_SOURCE = """
import json, os, time
from pathlib import Path

if __name__ == "__mp_main__":
    os.environ["INDEX_AT_IMPORT"] = os.environ["WORKER_INDEX"]
    if Path("killed").exists():
        time.sleep(1)

if __name__ == "__main__":
    import distributed
    from repjax.sweep.execute import local_cluster

    def describe_workers(client):
        describe = lambda dask_worker: (
            dask_worker.name, os.environ["INDEX_AT_IMPORT"], os.getpid()
        )
        return sorted(client.run(describe).values())

    local_cluster.get_worker_variables = lambda index, _: {"WORKER_INDEX": str(index)}
    with local_cluster.start_local_workers(3) as workers:
        with distributed.Client(workers.scheduler_address) as client:
            before = describe_workers(client)
            addresses = set(client.nthreads())
            Path("killed").touch()
            for _, _, pid in before[:2]:
                os.kill(pid, 9)
            while len(client.nthreads().keys() - addresses) < 2:
                time.sleep(0.05)
            Path("workers.json").write_text(json.dumps([before, describe_workers(client)]))
"""


def test_replacements_slower_than_the_lost_worker_timeout_keep_their_variables(tmp_path):
    timeout_variable = {"DASK_DISTRIBUTED__DEPLOY__LOST_WORKER_TIMEOUT": "100ms"}
    exit_code, stderr = run_script(tmp_path, RESTART_SOURCE, **timeout_variable)
    assert exit_code == 0, stderr
    before, after = json.loads((tmp_path / "workers.json").read_text())
    for workers in (before, after):
        assert [worker[:2] for worker in workers] == [[0, "0"], [1, "1"], [2, "2"]]
    assert [old != new for old, new in zip(before, after, strict=True)] == [True, True, False]
