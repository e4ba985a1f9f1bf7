"""When a run is retraced, and the key under which its programs and results are reused."""

import re
import secrets
import sys
from collections.abc import Hashable
from inspect import isfunction
from pathlib import Path
from typing import Any, NamedTuple

import equinox as eqx
import jax

from .._config import registry
from .._config.builtin_detection import is_builtin
from .._xla.hashing import OpaqueError, hash_jaxpr, hash_repr
from ..errors import SimulationError
from . import disk_cache
from .program_cache import PROGRAM_CACHE
from .seed_program import ChunkProgressCallback, ProgramInputs, SeedProgram

_EXTERNAL_CALL_PATTERN = re.compile(
    r"custom_call @(?!lapack_|blas_|cu|hip|magma|mhlo\.|[A-Z])|jax\.const\b"
)
"""A call to code that is not XLA's or its libraries', or a constant that is not in the text."""

_trace_context = jax.make_user_context(None)
"""Under a new value, JAX retraces loop bodies and jitted functions, without clearing any cache."""


def force_retrace() -> Any:
    """Return a context in which JAX reuses no earlier trace."""
    return _trace_context(object())


class Trace(NamedTuple):
    cache_key: str
    """A hash of what the program computes."""
    state_bytes: int = 0
    prefers_batch_minor: bool = False
    is_reusable: bool = True
    """If not, the run calls code outside JAX, and `cache_key` is random."""
    has_custom_rules: bool = False
    """If so, `cache_key` covers those rules only for arguments that all seeds share."""
    diagnostic_names: tuple[str, ...] | None = None
    """With those of the metrics. None if tracing failed."""
    program: SeedProgram | None = None
    """None after unpickling, as on a worker, and if tracing failed."""

    def __reduce__(self) -> Any:
        return Trace, tuple(self._replace(program=None))  # A jaxpr cannot be pickled.

    def get_program(
        self, inputs: ProgramInputs, on_progress: ChunkProgressCallback | None = None
    ) -> SeedProgram:
        """Return the program that `cache_key` hashes. If it must be retraced, verify the key."""
        if self.program is not None and on_progress is None:
            return self.program
        with force_retrace():
            retraced = _trace_inputs(inputs)
            is_same = retraced.cache_key == self.cache_key or not self.is_reusable
            if retraced.program is not None and is_same:
                if on_progress is None:
                    return retraced.program
                return SeedProgram.from_inputs(inputs, on_progress)
        if self.program is not None:
            return self.program  # It reports no progress, but it is what the key hashes.
        raise SimulationError(
            f"{type(inputs.policy).__name__} on {type(inputs.env).__name__} computes something "
            "else here than where the sweep began. Give every worker the files, environment "
            "variables and JAX settings that its code reads, or pass those values as fields."
        )


class TraceCache:
    """The traces of one call of `simulate`, `trace` or `run_sweep`, by the layout of the inputs.

    A user's code may read anything, so each call retraces it. Unpatched built-ins are traced once.
    """

    def __init__(self) -> None:
        self.patch_detector = PROGRAM_CACHE.patch_detector.get_current()
        PROGRAM_CACHE.patch_detector = self.patch_detector
        self._traces: dict[Hashable, Trace] = {}
        self._call_token = object()

    def get_trace(self, inputs: ProgramInputs) -> Trace:
        leaves, structure = jax.tree.flatten(inputs)
        layout = structure, *(jax.typeof(leaf) if eqx.is_array(leaf) else leaf for leaf in leaves)
        if layout not in self._traces:
            try:
                self._traces[layout] = self._find_or_trace(inputs, layout)
            except Exception as error:  # Compiling retraces it, and raises the error there.
                self._traces[layout] = Trace(hash_repr((type(inputs.policy), str(error))))
        return self._traces[layout]

    def _find_or_trace(self, inputs: ProgramInputs, layout: Hashable) -> Trace:
        if self.patch_detector.has_user_code or not has_only_builtins(inputs):
            with _trace_context(self._call_token):
                return _trace_inputs(inputs)
        generation = self.patch_detector.generation
        cache_key = layout, generation, disk_cache.describe_jax_settings()
        if cache_key not in PROGRAM_CACHE.builtin_traces:
            with _trace_context(generation):
                PROGRAM_CACHE.builtin_traces[cache_key] = _load_or_trace(inputs, layout)
        return PROGRAM_CACHE.builtin_traces[cache_key]


def has_only_builtins(tree: Any) -> bool:
    """Whether a pytree has no class and no function of the user's, at any depth."""
    leaves, structure = jax.tree.flatten(tree)
    definitions: set[Any] = {
        leaf if isfunction(leaf) else type(leaf) for leaf in leaves if not eqx.is_array(leaf)
    }
    pending: list[Any] = [structure]
    while pending:
        node = pending.pop()
        if node_data := node.node_data():
            definitions.add(node_data[0])
        pending += node.children()
    definitions -= {tuple, list, dict, str, bool, int, float, type(None)}
    return all(is_builtin(x) or _is_equinox_placeholder(x) for x in definitions)


def _is_equinox_placeholder(definition: Any) -> bool:
    """Equinox has a pytree node, which is not a Module, for a field that is not set."""
    is_plain_class = isinstance(definition, type) and not issubclass(definition, eqx.Module)
    return is_plain_class and definition.__module__.startswith("equinox.")


def _trace_inputs(inputs: ProgramInputs) -> Trace:
    program = SeedProgram.from_inputs(inputs)
    has_custom_rules = False
    try:
        text = hash_jaxpr(program.jaxpr)
    except OpaqueError:  # Lowering is slower, but it applies every custom rule.
        has_custom_rules = True
        text = program.lower_chunk(inputs, 2, platform="cpu", keep_unused=True).as_text()
    has_mutable_constant = any(isinstance(x, jax.Ref) for x in program.jaxpr.consts)
    is_reusable = not (_EXTERNAL_CALL_PATTERN.search(text) or has_mutable_constant)
    return Trace(
        hash_repr((text, program.result_structure)) if is_reusable else secrets.token_hex(),
        state_bytes=program.state_bytes,
        prefers_batch_minor=program.is_faster_batch_minor(inputs),
        is_reusable=is_reusable,
        has_custom_rules=has_custom_rules,
        diagnostic_names=program.diagnostic_names,
        program=program,
    )


def _load_or_trace(inputs: ProgramInputs, layout: Hashable) -> Trace:
    """A command that has imported no code of the user's runs only our source, so it may load."""
    script = getattr(sys.modules["__main__"], "__file__", None) or ""
    is_command_line = Path(script.removesuffix("__main__.py")).stem == "repjax"
    if not is_command_line or registry.imported_user_names:
        return _trace_inputs(inputs)
    return disk_cache.load_or_compute(repr(layout), lambda: _trace_inputs(inputs))
