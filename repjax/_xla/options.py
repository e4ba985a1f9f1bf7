"""XLA's compiler options for a chunk's program. None changes a result by more than rounding."""

import re
import warnings
from typing import Any

import jax

from ..errors import RepjaxWarning
from .products import is_on_cpu


def compile_lowered(
    lowered: jax.stages.Lowered, has_short_sums: bool, is_seeds_last: bool, updates_rows: bool
) -> jax.stages.Compiled:
    """Compile `lowered` with the options that suit the program and the device.

    Args:
        lowered: The program.
        has_short_sums: Whether no sum runs over rounds, and few kernels run in each step.
        is_seeds_last: Whether `move_seeds_last` has transformed the program.
        updates_rows: Whether each step reads and then writes a row of large arrays. By default XLA
            would copy the entire arrays, if it cannot prove that the read precedes the write.
    """
    options = _get_cpu_options(has_short_sums, is_seeds_last) if is_on_cpu() else {}
    if updates_rows:
        backend = "cpu" if is_on_cpu() else "gpu"
        options[f"xla_{backend}_copy_insertion_use_region_analysis"] = True
    return _compile_with_supported_options(lowered, options)


def _compile_with_supported_options(
    lowered: jax.stages.Lowered, options: dict[str, Any]
) -> jax.stages.Compiled:
    """If a newer XLA rejects an option, warn, and compile with the remaining options."""
    try:
        return lowered.compile(options)
    except jax.errors.JaxRuntimeError as error:
        rejected = [name for name in options if re.search(rf"\b{name}\b", str(error))]
        if not rejected:
            raise
    warnings.warn(
        f"JAX {jax.__version__} rejects the compiler option {', '.join(rejected)}, so this run may "
        "be slower. Its results are not affected. Upgrade repjax, or use an earlier JAX.",
        RepjaxWarning,
        stacklevel=2,
    )
    supported = {name: value for name, value in options.items() if name not in rejected}
    return _compile_with_supported_options(lowered, supported)


def _get_cpu_options(has_short_sums: bool, is_seeds_last: bool) -> dict[str, Any]:
    options: dict[str, Any] = {
        # By default sums go to a library too, which takes ten times as long over a short axis.
        "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    }
    # The other cores have chunks of their own, so dividing a kernel among cores only costs time.
    disabled_passes = ["cpu-parallel-task-assigner"]
    if has_short_sums or is_seeds_last:
        # This pass materialises the terms of any sum of over 32, and doubles its time.
        disabled_passes.append("tree_reduction_rewriter")
        options["xla_cpu_prefer_vector_width"] = 512
    return options | {"xla_disable_hlo_passes": ",".join(disabled_passes)}
