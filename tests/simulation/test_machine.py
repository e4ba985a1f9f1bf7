import pytest

import repjax
from repjax.simulation import machine


@pytest.mark.parametrize(
    ("cgroup_text", "limit_path"),
    [
        ("4:memory:/docker/1f\n3:cpu,cpuacct:/docker/1f\n", "memory/memory.limit_in_bytes"),
        ("4:memory:/slurm/job/step\n0::/\n", "memory/slurm/job/memory.limit_in_bytes"),
        ("0::/\n", "memory.max"),
        ("0::/slurm/job/step\n", "slurm/job/memory.max"),
    ],
)
def test_a_memory_limit_is_found_in_either_version_of_cgroups_and_at_any_level(
    tmp_path, cgroup_text, limit_path
):
    files = {"sys/fs/cgroup/memory.max": "max\n", f"sys/fs/cgroup/{limit_path}": "2000000000\n"}
    for name, text in (files | {"proc/self/cgroup": cgroup_text}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(machine._read_cgroup_limits(tmp_path)) == [2 * 10**9]


@pytest.mark.slow
def test_a_program_that_exceeds_free_memory_is_rejected_before_it_runs(monkeypatch):
    monkeypatch.setattr(machine, "get_free_memory", lambda: 6e9)
    env = repjax.envs.Parallel(repjax.envs.Arms(d=200, r=200, K=5, N=100, tau=2))
    with pytest.raises(repjax.InputError, match=r"MLinGreedy at d = 200 would need.*Lower d, r"):
        repjax.simulate(repjax.policies.MLinGreedy(), env, seeds=1)
