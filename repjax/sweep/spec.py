"""Reading and validating a sweep's spec."""

import dataclasses
import functools
import itertools
import json
import math
import os
import tomllib
import unicodedata
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._config import registry
from .._config.options import MAX_SEEDS, Options
from .._config.parameters import Configured, get_parameters
from ..errors import InputError, as_integer, check_keys, format_value, prefix_errors
from ..metrics.metric import Metric, Metrics, as_metrics
from ..protocols import Environment, Policy
from ..simulation.machine import require_memory
from ..simulation.result_schema import get_coordinate_name, to_spec_table
from .component_config import (
    ComponentConfig,
    NumericParameter,
    Table,
    collect_numeric_parameters,
    format_inline,
    format_label,
)
from .tables import (
    MAX_CELLS,
    check_required,
    check_size,
    drop_duplicates,
    expand_combinations,
    read_table,
    split_table,
)

MAX_SPEC_BYTES = 10**6
TUNE_SEEDS = 128
_PLAN_BYTES = 4000
"""The memory that planning retains for one policy in one cell."""

SpecSource = str | os.PathLike[str] | Mapping[str, Any]

_OPTION_NAMES = [field.name for field in dataclasses.fields(Options)]


class SweptPolicy(NamedTuple):
    """One position on the results' `policy` dimension."""

    name: str
    config: ComponentConfig
    varied: Table
    """Its value from each list in its table."""
    distinguishing: Table
    """The fixed values that distinguish it from other policies with its name."""
    candidates: tuple[Table, ...] = ()
    """For a tuned policy, every combination of the values in its table's lists."""
    tune_metric: str = "regret"
    """The variable whose mean tuning minimises."""

    @property
    def label_values(self) -> Table:
        return self.varied | self.distinguishing

    @property
    def label(self) -> str:
        return format_label(self.name, self.label_values)

    def get_numeric_parameters(self, varied: Table) -> dict[str, NumericParameter]:
        values = self.config.parameter_values | varied
        return collect_numeric_parameters(values, self.config.parameters)

    @property
    def untuned_values(self) -> dict[str, float]:
        """The values of its numeric parameters, except those that tuning chooses."""
        first, *others = map(self.get_numeric_parameters, self.candidates or [self.varied])
        return {
            name: parameter.value
            for name, parameter in first.items()
            if all(other.get(name) == parameter for other in others)
        }


class Spec(NamedTuple):
    options: Options
    env: ComponentConfig
    axes: dict[str, list[Table]]
    """For each axis, the environment parameters that each of its positions sets."""
    swept_policies: list[SweptPolicy]
    json_text: str
    """The spec as the results' attributes store it."""
    directory: Path
    """The base of relative paths and of the user's modules."""
    toml: bytes | None
    """The file's content, if the spec came from one."""
    tuning_options: Options
    """For the trials of candidates. Its `seed` differs, so that no replicate is shared."""
    metrics: Metrics

    @property
    def cell_count(self) -> int:
        """The number of environments times the number of policies."""
        return len(self.swept_policies) * math.prod(map(len, self.axes.values()))


def read_spec(source: SpecSource) -> Spec:
    if isinstance(source, Mapping):
        return _parse_spec(source, Path.cwd(), None)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"spec = {source!r} must be the path of a TOML file, or a dict.")
    path = Path(source)
    with prefix_errors(f"{path}:"):
        table, content = _read_toml(path)
        return _parse_spec(table, path.resolve().parent, content)


def _read_toml(path: Path) -> tuple[Table, bytes]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_SPEC_BYTES + 1)
        if len(content) > MAX_SPEC_BYTES:
            raise InputError("is larger than 1 MB, the limit for a spec. Split the sweep.")
        return tomllib.loads(content.decode("utf-8-sig")), content
    except OSError as error:
        raise InputError(f"cannot be read ({error.strerror}). Give a TOML file's path.") from error
    except UnicodeDecodeError as error:
        raise InputError("is not UTF-8 text. Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"is not valid TOML: {error}.") from error


def _parse_spec(spec: Mapping[str, Any], directory: Path, toml: bytes | None) -> Spec:
    with prefix_errors("the top level"):
        check_keys(spec, [*_OPTION_NAMES, "tune_seeds", "metrics", "env", "cell", "policy"])
    options = Options(**{name: spec[name] for name in _OPTION_NAMES if name in spec})
    tune_seeds = spec.get("tune_seeds", min(options.seeds, TUNE_SEEDS))
    tune_seeds = as_integer("tune_seeds", tune_seeds, 1, MAX_SEEDS)
    tuning_options = dataclasses.replace(options, seeds=tune_seeds, seed=options.seed ^ 2**31)

    metrics = _parse_metrics(spec.get("metrics", []), directory)
    env, axes = _parse_env(spec, directory)
    env_count = math.prod(map(len, axes.values()))
    check_size("cells", env_count)

    swept_policies: list[SweptPolicy] = []
    for number, table in enumerate(_get_tables(spec, "policy"), start=1):
        with prefix_errors(f"[[policy]] {number}"):
            swept_policies += _parse_policy(table, directory)
        check_size("policies", len(swept_policies))
    swept_policies = _disambiguate_labels(swept_policies)
    _check_labels([policy.label for policy in swept_policies])

    candidate_count = sum(len(policy.candidates) or 1 for policy in swept_policies)
    subject = f"Planning {candidate_count:,} policies in {env_count:,} cells"
    require_memory(_PLAN_BYTES * env_count * candidate_count, subject, "Split the sweep.")
    json_text = json.dumps(spec, default=_to_json_value)
    return Spec(
        options, env, axes, swept_policies, json_text, directory, toml, tuning_options, metrics
    )


def _parse_metrics(entries: Any, directory: Path) -> Metrics:
    """Return the metrics for a list of names, tables and objects, or for one of those."""
    metrics = []
    for entry in entries if isinstance(entries, list | tuple) else [entries]:
        with prefix_errors("metrics:"):
            config, varied = read_table(entry, Metric, directory, extra_names=["name"])
            for name, values in varied.items():
                raise InputError(f"{name} = {format_value(values)} is a list. Give it one value.")
            check_required(config, varied)
            metrics.append(config.build(directory, varied))
    return as_metrics(metrics)


def _get_tables(spec: Mapping[str, Any], name: str) -> list[Any]:
    """Return the array of tables `name`. A single table counts as an array of one."""
    tables = spec.get(name, [])
    if not isinstance(tables, list | tuple):
        tables = [tables]
    for table in tables:
        if not (isinstance(table, Mapping) or (name == "policy" and isinstance(table, Policy))):
            raise InputError(
                f"{name} = {format_value(table)} must be a table. Write it as [[{name}]]."
            )
    return list(tables)


def _parse_env(
    spec: Mapping[str, Any], directory: Path
) -> tuple[ComponentConfig, dict[str, list[Table]]]:
    """Return the environment and its axes, from the [env] and [[cell]] tables."""
    if not isinstance(spec.get("env"), Mapping | Environment):
        raise InputError('one [env] table is needed. Add it, with name = "subspace".')
    with prefix_errors("[env]"):
        env, varied = read_table(spec["env"], Environment, directory, extra_names=["name"])
    axes = {
        get_coordinate_name(name): [{name: value} for value in _sort_if_numeric(values)]
        for name, values in varied.items()
    }
    cells = []
    for number, table in enumerate(_get_tables(spec, "cell"), start=1):
        with prefix_errors(f"[[cell]] {number}"):
            cells.append(_parse_cell(table, env, varied))
    for cell in cells or [{}]:
        with prefix_errors("[env]"):
            check_required(env, varied | cell)
    if cells:
        axes["cell"] = drop_duplicates(cells)
    return env, axes


def _parse_cell(table: Mapping[str, Any], env: ComponentConfig, env_axes: Table) -> Table:
    fixed, varied = split_table(table, env.component_class, extra_names=[])
    for name in varied:
        raise InputError(f"{name} = {format_value(table[name])} is a list. Give a cell one value.")
    for name in fixed.keys() & env_axes.keys():
        raise InputError(f"sets {name}, which is an axis in [env]. Remove one of the two.")
    return dict(sorted(fixed.items()))


def _parse_policy(table: Mapping[str, Any] | Policy, directory: Path) -> list[SweptPolicy]:
    entries = {} if isinstance(table, Policy) else table
    config, varied = read_table(
        table, Policy, directory, extra_names=["name", "label", "tune", "tune_metric"]
    )
    check_required(config, varied)
    name = entries.get("name")
    if not isinstance(name, str):
        name = registry.get_registered_name(config.component_class)
    label = entries.get("label", name)
    if not (isinstance(label, str) and label.strip() and _is_one_line(label)):
        raise InputError(f"label = {label!r} must be a line of text in quotes.")
    tune = entries.get("tune", False)
    if not isinstance(tune, bool):
        raise InputError(f"tune = {format_value(tune)} must be true or false.")
    if tune and not varied:
        raise InputError("tune = true has nothing to choose from. Give a key a list of values.")
    tune_metric = entries.get("tune_metric", "regret")
    if not isinstance(tune_metric, str):
        raise InputError(f"tune_metric = {format_value(tune_metric)} must be one name in quotes.")
    if "tune_metric" in entries and not tune:
        raise InputError(
            f"tune_metric = {format_value(tune_metric)} has no effect. Set tune = true too."
        )
    combinations = expand_combinations(varied)
    if tune:
        return [SweptPolicy(label, config, {}, {}, tuple(combinations), tune_metric)]
    return [SweptPolicy(label, config, values, {}) for values in combinations]


def _is_one_line(text: str) -> bool:
    """Unlike `str.isprintable`, this accepts every kind of space."""
    return not {"Cc", "Cs", "Zl", "Zp"} & set(map(unicodedata.category, text))


def _disambiguate_labels(swept_policies: list[SweptPolicy]) -> list[SweptPolicy]:
    """Where policies of one class share a label, add the fixed values in which they differ."""
    fixed_tables = defaultdict(list)
    tune_metrics = defaultdict(set)
    for policy in swept_policies:
        fixed_tables[policy.label, policy.config.component_class].append(policy.config.fixed)
        if policy.candidates:
            tune_metrics[policy.label].add(policy.tune_metric)
    untuned_labels = {policy.label for policy in swept_policies if not policy.candidates}

    @functools.cache
    def has_several_values(label: str, policy_class: type, name: str) -> bool:
        default = get_parameters(policy_class)[name].default
        texts = {
            format_inline(fixed.get(name, default)) for fixed in fixed_tables[label, policy_class]
        }
        return len(texts) > 1

    def find_distinguishing_values(policy: SweptPolicy) -> Table:
        values = {
            name: value
            for name, value in policy.config.fixed.items()
            if has_several_values(policy.label, policy.config.component_class, name)
        }
        if policy.candidates and policy.label in untuned_labels:
            values["tune"] = True
        if policy.candidates and len(tune_metrics[policy.label]) > 1:
            values["tune_metric"] = policy.tune_metric
        return values

    return [
        policy._replace(distinguishing=find_distinguishing_values(policy))
        for policy in swept_policies
    ]


def _check_labels(labels: list[str]) -> None:
    if not labels:
        raise InputError('a [[policy]] table is needed. Add one, with name = "seqrepl".')
    for first, second in itertools.pairwise(sorted(labels)):
        if first == second:
            raise InputError(
                f"two policies are labelled {format_value(first)}. Give one another label."
            )


def _sort_if_numeric(values: list[Any]) -> list[Any]:
    return sorted(values) if all(isinstance(value, int | float) for value in values) else values


def _to_json_value(value: Any) -> Any:
    """Convert an object in a dict spec that `json` cannot serialize."""
    if isinstance(value, Configured):
        return to_spec_table(value)
    if isinstance(value, type):
        return registry.get_registered_name(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.ndarray | np.generic | range) and np.size(value) <= MAX_CELLS:
        return np.asarray(value).tolist()
    return dict(value) if isinstance(value, Mapping) else repr(value)
