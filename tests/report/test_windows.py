"""The windows over which the figure of regret per task averages."""

import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure

from repjax.envs import Subspace, Switching
from repjax.report import plot_regret_per_task
from repjax.report.curves import select_even_checkpoints
from repjax.simulation.result_schema import choose_checkpoints


def test_equal_exploration_blocks_have_equal_heights():
    task_count = 3200
    block_length = 6
    exploration_regret = 9.0
    task_regrets = np.ones(task_count)
    for cycle in range(1, 33):  # Cycle n explores in L tasks, and then transfers in nL.
        start = block_length * (cycle * (cycle + 1) // 2 - 1)
        task_regrets[start : start + block_length] = exploration_regret
    checkpoints = choose_checkpoints(Subspace(tau=task_count))
    curve = task_regrets.cumsum()[checkpoints - 1]
    results = xr.Dataset(
        {
            "regret": ("seed", curve[-1:]),
            "regret_curve": ("checkpoint", curve),
            "regret_paths": (("path", "checkpoint"), curve[None]),
        },
        {"task": ("checkpoint", checkpoints.astype(float))},
    )
    ax = plot_regret_per_task(results, ax=Figure().add_subplot())
    midpoints, heights = ax.lines[0].get_data()
    np.testing.assert_allclose(heights, task_regrets.reshape(80, 40).mean(axis=1))
    np.testing.assert_allclose(midpoints, np.arange(1, 3201).reshape(80, 40).mean(axis=1))
    assert set(heights[1:].round(9)) == {1, 1 + (exploration_regret - 1) * block_length / 40}
    assert ax.get_xlabel() == "task, in windows of 40"


@pytest.mark.parametrize("task_count", [1, 7, 100, 101, 120, 150, 333, 999, 12_345, 10**6])
def test_windows_cover_the_run_and_are_equally_wide(task_count):
    for env in Subspace(tau=task_count), Switching(tau=task_count, contexts=3):
        checkpoints = choose_checkpoints(env)
        widths = np.diff(checkpoints[select_even_checkpoints(checkpoints)], prepend=0)
        assert widths.sum() == env.total_tasks
        assert widths.max() <= 1.125 * widths.min()
        assert widths.size >= (env.total_tasks if env.total_tasks <= 100 else 10)
