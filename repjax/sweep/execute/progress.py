"""The progress bar."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress as rich_progress
from rich.console import Console

from ..plan import format_cell_name
from ..spec import Spec
from ..units import COMPILE_SECONDS, ProgressCallback, WorkUnit


@contextmanager
def open_progress_bar(
    spec: Spec, units: list[WorkUnit], is_visible: bool
) -> Iterator[ProgressCallback]:
    uncompiled_shapes = {unit.job.shape_key for unit in units}
    run_seconds = sum(unit.estimated_seconds for unit in units)
    total_seconds = run_seconds + COMPILE_SECONDS * len(uncompiled_shapes)
    bar = rich_progress.Progress(
        rich_progress.BarColumn(bar_width=24),
        rich_progress.TaskProgressColumn(),
        rich_progress.TimeElapsedColumn(),
        "elapsed,",
        rich_progress.TimeRemainingColumn(),
        "left",
        rich_progress.TextColumn("{task.description}", markup=False),
        console=Console(stderr=True),
        disable=not (is_visible and units),
        refresh_per_second=2,
        speed_estimate_period=float("inf"),
    )
    task = bar.add_task("starting", total=total_seconds)

    def on_progress(unit: WorkUnit, seed_count: float) -> None:
        seconds = unit.estimated_seconds * seed_count / len(unit.seeds)
        if uncompiled_shapes and (shape := unit.job.shape_key) in uncompiled_shapes:
            uncompiled_shapes.remove(shape)
            seconds += COMPILE_SECONDS
        cell_name = format_cell_name(spec, unit.cell_indices[-1])
        bar.update(task, advance=seconds, description=cell_name)

    with bar:
        yield on_progress
        bar.update(task, completed=total_seconds, description="done")
