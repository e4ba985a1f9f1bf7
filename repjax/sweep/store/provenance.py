"""The files from which a sweep can be reproduced: its spec, versions and source."""

import functools
import hashlib
import json
import platform
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import xarray as xr

from ..._config.parameters import get_parameter_values, get_parameters
from ..._config.paths import is_file, path_exists
from ...simulation.result_schema import get_versions
from ..plan import Plan
from ..sources import collect_provenance_sources, find_user_classes
from ..spec import Spec
from .files import open_atomic


def get_provenance_directory(output_directory: Path, layout: xr.Dataset) -> Path:
    return output_directory / "provenance" / layout.attrs["sweep_id"]


def record_provenance(output_directory: Path, spec: Spec, plan: Plan, layout: xr.Dataset) -> None:
    """The user's modules are stored in the same directory as the spec, so it runs from there."""
    directory = get_provenance_directory(output_directory, layout)
    if path_exists(directory / "versions.json"):
        return
    components = [*_list_distinct_components(plan), *spec.metrics]
    data_paths = {path for component in components for path in _iter_data_paths(component)}
    versions = get_versions() | {
        "python": platform.python_version(),
        "platform": platform.platform(),
        "packages": _read_package_versions(),
        "data_sha256": {path: _hash_file(path) for path in sorted(data_paths)},
    }
    files = collect_provenance_sources(find_user_classes(components))
    if spec.toml:
        files["spec.toml"] = spec.toml
    else:
        files["spec.json"] = spec.json_text.encode()
    files["versions.json"] = json.dumps(versions, indent=2).encode()
    for name, content in files.items():
        with open_atomic(directory / name) as file:
            file.write(content)


def _list_distinct_components(plan: Plan) -> list[Any]:
    """Return the policies and base environments of every job and candidate."""
    components: list[Any] = []
    for planned in plan.planned_jobs:
        for job in (planned.job, *(candidate.job for candidate in planned.candidates)):
            components.append(job.policy)
            components += [env._base_env for env in job.envs]
    return list({id(component): component for component in components}.values())


def _iter_data_paths(component: Any) -> Iterator[str]:
    parameters = get_parameters(component.__class__)
    for name, value in get_parameter_values(component).items():
        if parameters[name].is_data and isinstance(value, str) and is_file(Path(value)):
            yield value


@functools.cache
def _read_package_versions() -> dict[str, str]:
    """Cached, since it takes a third of a second and a process keeps the versions it imported."""
    headers = (package.metadata for package in metadata.distributions())
    named_headers = (header for header in headers if header and "Name" in header)
    return dict(sorted((header["Name"], header["Version"]) for header in named_headers))


def _hash_file(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
