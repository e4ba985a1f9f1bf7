"""From a policy, an environment and many seeds to labelled results.

`create_job` describes the work, `compile_job` plans its chunks and compiles them, and `run_chunks`
executes them. `simulate` is those three in order.
"""

from .._config.options import Options
from .compilation import CompiledJob, compile_job
from .execution import run_chunks
from .job import JobSpec, create_job
from .run import simulate

__all__ = [
    "CompiledJob",
    "JobSpec",
    "Options",
    "compile_job",
    "create_job",
    "run_chunks",
    "simulate",
]
