"""The command line. Commands import what they need, so that `--help` does not wait for JAX."""

import gc
import json
import os
import sys
import warnings
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from . import __version__
from ._config import registry
from ._config.paths import is_directory
from .errors import (
    PYTHON_HINT_PREFIX,
    InputError,
    SimulationError,
    as_choice,
    as_number,
    format_value,
)
from .sweep.execute.signals import exit_on_signal

if TYPE_CHECKING:
    import xarray as xr

app = typer.Typer(
    help="Representation learning in sequential linear bandits, simulated in JAX.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

DirectoryArgument = Annotated[
    Path, typer.Argument(metavar="DIR", help="A sweep's output directory.")
]
WorkersOption = Annotated[
    int | None, typer.Option(metavar="N", help="Run on N Dask workers on this machine.")
]
SchedulerOption = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Run on a Dask cluster that is running.")
]
DryRunOption = Annotated[
    bool, typer.Option("--dry-run", help="Only print the cells, and the time, memory and disk.")
]
CacheOption = Annotated[
    bool, typer.Option(help="Keep compiled programs for later runs, in the user's cache directory.")
]
BoundOption = Annotated[
    str | None, typer.Option(metavar="FORMULA", help='A bound to test, such as "tau*d*sqrt(N)".')
]
WhereOption = Annotated[
    str | None, typer.Option(metavar="CONDITION", help='The cells that count, such as "d > 6".')
]
LogsOption = Annotated[
    str, typer.Option(metavar="n", help="How many powers of a logarithm the bound may hide.")
]
QuantileOption = Annotated[
    str | None, typer.Option(metavar="q", help="Test this quantile, and not the mean.")
]
MetricOption = Annotated[
    str, typer.Option(metavar="NAME", help="The metric or diagnostic to analyse.")
]


def _make_list_option(flag: str, description: str) -> Any:
    return typer.Option(flag, metavar="LIST", help=f"{description}, separated by commas.")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"repjax {__version__}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Options that precede a command."""


@app.command()
def scaling(
    d: Annotated[str, _make_list_option("--d", "Dimensions")] = "12,24,48",
    r: Annotated[str, _make_list_option("--r", "Ranks")] = "2,3,6",
    N: Annotated[str, _make_list_option("--N", "Rounds in a task")] = "1e4,1e5,1e6",
    tau: Annotated[str, _make_list_option("--tau", "Numbers of tasks")] = "100,400,1600",
    policy: Annotated[
        str, _make_list_option("--policy", "Names or module:Class")
    ] = "seqrepl,re,oracle",
    seeds: Annotated[str, typer.Option(metavar="n", help="Replicates.")] = "1024",
    seed: Annotated[str, typer.Option(metavar="n", help="Picks the random numbers.")] = "0",
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write.")] = Path(
        "runs/scaling"
    ),
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
    dry_run: DryRunOption = False,
    cache: CacheOption = True,
    bound: BoundOption = None,
    where: WhereOption = None,
    logs: LogsOption = "2",
    quantile: QuantileOption = None,
    metric: MetricOption = "regret",
) -> None:
    """Sweep d, r, N and tau, fit the regret bound, and write the report."""
    axis_texts = {"d": d, "r": r, "N": N, "tau": tau}
    axes = {
        name: [_parse_number(name, item) for item in text.split(",")]
        for name, text in axis_texts.items()
    }
    policy_names = dict.fromkeys(map(str.strip, policy.split(",")))
    spec: dict[str, Any] = {
        "seeds": _parse_number("seeds", seeds),
        "seed": _parse_number("seed", seed),
        "env": {"name": "subspace", **axes},
        "policy": [{"name": name} for name in policy_names],
    }
    if metric in registry.METRICS:
        spec["metrics"] = [metric]
    elif metric != "regret":
        from .sweep.plan import list_recorded_names
        from .sweep.spec import read_spec

        as_choice("--metric", metric, [*list_recorded_names(read_spec(spec)), *registry.METRICS])
    fit_options = _parse_fit_options(bound, where, logs, quantile)
    if quantile is not None:
        from .analysis.bootstrap import validate_quantile

        validate_quantile(fit_options["quantile"], int(_parse_number("seeds", seeds)))
    if bound is not None or where is not None:
        _check_bound(spec, bound, where)
    results = _run_sweep_command(spec, out, workers, scheduler, dry_run, cache)
    if results is not None:
        from .report.scope import THEOREM_TEST_ATTRIBUTE

        results.attrs[THEOREM_TEST_ATTRIBUTE] = True
        _write_and_print_report(results, out, metric, **fit_options)


@app.command()
def sweep(
    spec: Annotated[Path, typer.Argument(metavar="SPEC.toml", help="What to run.")],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where to store work and results.nc.")
    ] = None,
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
    shard: Annotated[
        str | None, typer.Option(metavar="i/n", help="Run one of n parts, for `repjax merge`.")
    ] = None,
    dry_run: DryRunOption = False,
    cache: CacheOption = True,
) -> None:
    """Run or resume a sweep, and print each cell's mean regret and metrics ± standard error."""
    results = _run_sweep_command(spec, out, workers, scheduler, dry_run, cache, shard)
    if results is not None:
        _print_results(results)


@app.command()
def merge(
    shards: Annotated[
        list[Path], typer.Argument(metavar="DIR...", help="The shards' output directories.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write results.nc.")],
) -> None:
    """Join a sweep's shards, and print each cell's mean regret and metrics ± standard error."""
    with exit_on_signal(out):
        from .sweep.store.merge import merge_shards

        results = merge_shards(shards, out)
    _print_results(results)


@app.command()
def report(
    directory: DirectoryArgument,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where to write, if not in that directory.")
    ] = None,
    bound: BoundOption = None,
    where: WhereOption = None,
    width: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Of all figures: column, page, or inches.")
    ] = None,
    logs: LogsOption = "2",
    quantile: QuantileOption = None,
    metric: MetricOption = "regret",
) -> None:
    """Write report.html, the figures, table.tex and, where a fit applies, its files."""
    from .sweep.store.output_directory import load

    figure_width = _parse_number("width", width) if width and width[0].isdigit() else width
    output_directory = out or (directory if is_directory(directory) else directory.parent)
    results = load(directory)
    fit_options = _parse_fit_options(bound, where, logs, quantile)
    _write_and_print_report(results, output_directory, metric, width=figure_width, **fit_options)


@app.command()
def export(
    directory: DirectoryArgument,
    file: Annotated[Path, typer.Argument(metavar="FILE.csv", help="What to write.")],
) -> None:
    """Write one row for each policy, cell and seed."""
    from .report.export import export_csv
    from .sweep.store.output_directory import load

    export_csv(load(directory), file)


@app.command("list")
def list_components() -> None:
    """Show the policies, priors, beliefs, environments and metrics, with their parameters."""
    sections = {
        "Policies": registry.POLICIES,
        "Priors": registry.PRIORS,
        "Beliefs": registry.BELIEFS,
        "Environments": registry.ENVIRONMENTS,
        "Metrics": registry.METRICS,
    }
    for title, registered in sections.items():
        print(title)
        for name in registered:
            _print_component(name, registry.resolve_name(name, registered))
        print()


def _print_component(component_name: str, component_class: Any) -> None:
    from .sweep.component_config import PLAY_ORDER_PARAMETERS, get_table_parameters

    print(f"\n  {component_name}: {component_class.__doc__.splitlines()[0]}")
    for name, parameter in get_table_parameters(component_class).items():
        if name in PLAY_ORDER_PARAMETERS and component_name in ("switching", "wcst"):
            continue
        has_default = not parameter.is_required and parameter.default is not None
        assignment = f"{name} = {format_value(parameter.default)}" if has_default else name
        print(f"    {assignment:26}{parameter.doc}")


def _run_sweep_command(
    source: Any,
    out: Path | None,
    workers: int | None,
    scheduler: str | None,
    dry_run: bool,
    cache: bool,
    shard: str | None = None,
) -> "xr.Dataset | None":
    """Return the results, or None for a dry run or a shard."""
    if workers is not None or scheduler is not None:  # The workers need the GPU's memory.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        # After a signal, multiprocessing would report the workers' locks as leaked.
        os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")
    with nullcontext() if dry_run or out is None else exit_on_signal(out):
        from .simulation.disk_cache import cache_programs
        from .sweep.spec import read_spec

        spec = read_spec(source)
        cache_programs(cache)

        from .sweep.dry_run import format_dry_run
        from .sweep.run import create_executor, run_shard, run_unsharded
        from .sweep.units import Shard

        selected_shard = Shard() if shard is None else Shard.from_text(shard)
        if dry_run:
            print(format_dry_run(spec, out, selected_shard))
        elif out is None:
            raise InputError("--out is missing. Name the directory for the results: --out runs/a")
        elif shard is None:
            executor = create_executor(workers, scheduler)
            results = run_unsharded(spec, out, executor, show_progress=True)
            _print_omitted_columns(results)
            return results
        else:
            run_shard(spec, out, create_executor(workers, scheduler), selected_shard)
            print(
                f'Shard {shard} is in "{out}". Join the shards with: repjax merge DIR... --out DIR'
            )
    return None


def _print_omitted_columns(results: "xr.Dataset") -> None:
    omitted_columns = {}
    for readings in json.loads(results.attrs.get("data_read", "[]")):
        for name, reading in readings.items():
            if "left_out" in reading:
                omitted_columns[name] = reading["left_out"]
    for name, columns in omitted_columns.items():
        message = f"Left out of {name}, as they name its rows: {format_value(columns)}"
        print(message, file=sys.stderr)


def _parse_number(flag: str, text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise InputError(
            f'--{flag} has "{text}", which is not a number. Write numbers such as 100 or 1e4.'
        ) from None


def _parse_fit_options(bound: Any, where: Any, logs: str, quantile: str | None) -> dict[str, Any]:
    log_power = as_number("--logs", _parse_number("logs", logs), 0)
    level = None if quantile is None else _parse_number("quantile", quantile)
    return {"bound": bound, "where": where, "logs": log_power, "quantile": level}


def _check_bound(source: Any, bound: str | None, where: str | None) -> None:
    """Reject an invalid bound before anything runs."""
    from .analysis.bounds import Bound
    from .sweep.spec import read_spec

    parsed_bound = Bound.from_text(bound, where)
    spec = read_spec(source)
    env_names = spec.env.parameters
    policy_names = [name for policy in spec.swept_policies for name in policy.config.parameters]
    prefixed_names = [f"policy_{name}" for name in policy_names if name in env_names]
    parsed_bound.check_names([*env_names, *policy_names, *prefixed_names])


def _write_and_print_report(
    results: "xr.Dataset", directory: Path, metric: str, **options: Any
) -> None:
    from .report import write_report

    fits = write_report(results, directory, metric=metric, **options)
    for fit in fits.values():
        print(fit._format_summary(), end="\n\n")
    if not fits:
        _print_results(results, metric)
    print(f"The report is {directory / 'report.html'}")


def _print_results(results: "xr.Dataset", metric: str = "regret") -> None:
    from .report.terminal import format_results

    print(format_results(results, metric))


def _exit_with_error(exit_code: int, message: object) -> NoReturn:
    print(f"error: {str(message).partition(PYTHON_HINT_PREFIX)[0].rstrip()}", file=sys.stderr)
    sys.exit(exit_code)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):  # An encoding without τ must not stop a sweep.
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
    # Tracing creates millions of long-lived objects, and would record each operation's traceback.
    gc.set_threshold(100_000, 50, 50)
    os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
    try:
        app(prog_name="repjax")
    except InputError as error:
        _exit_with_error(2, error)
    except SimulationError as error:
        _exit_with_error(1, error)
    except MemoryError:
        _exit_with_error(
            2, "The memory ran out. Use fewer seeds or cells; finished work is stored."
        )
    except OSError as error:
        cause = f'"{error.filename}": {error.strerror}' if error.filename else error
        _exit_with_error(2, f"{cause}. Check the path, its permissions and the free space.")
    except SystemExit as exit_request:
        if exit_request.code == 130:  # Interrupted: do not wait for chunks that are still running.
            print("Stopped.", file=sys.stderr, flush=True)
            os._exit(130)
        raise
    finally:
        gc.freeze()  # Collecting them as Python exits would take a second.
