"""Compile programs for an H100, which needs no GPU, and count launches and host reads.

It needs JAX's CUDA plugin, which is about 4 GB:

    pip install "jax[cuda13]"
    JAX_PLATFORMS=cpu python experiments/benchmarks/gpu_programs.py [--tree] [WORKLOAD ...]

Nothing runs, so the counts are not timings. They are read from XLA's dump of its thunks, the
commands that its runtime executes. That dump and the compile-only device are private interfaces.
"""

import argparse
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import jax
from jax._src import xla_bridge
from measuring import measure_seconds
from throughput import WORKLOADS

from repjax.simulation import Options, create_job
from repjax.simulation.seed_program import SeedProgram, list_arrays

H100_DESCRIPTION = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 minor: 0 }
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  device_memory_size: 84978434048
  memory_bandwidth: 3352320000000
  l2_cache_size: 52428800
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
}
"""
DEFAULT_WORKLOADS = "lints20", "linucb", "w1", "w2"
_THUNK_PATTERN = re.compile(r"( *)(?:(\d+): (k\w+)|(body|\w*branch\w*):)")
_LAUNCH_KINDS = {
    "kKernel",
    "kCustomKernel",
    "kCustomCall",
    "kCopy",
    "kSort",
    "kGemm",
    "kCublasLtMatmul",
}

type BranchChooser = Callable[..., Counter[str]]


@dataclass
class Thunk:
    kind: str
    """Such as "kWhile", or the label of a part of its parent, such as "body"."""
    indent: int = -1
    instruction: str = ""
    """Its line in the optimised HLO."""
    children: list["Thunk"] = field(default_factory=list)

    @property
    def trip_count(self) -> int | None:
        match = re.search(r'known_trip_count":\{"n":"(\d+)', self.instruction)
        return int(match[1]) if match else None

    @property
    def scope(self) -> str:
        match = re.search(r'op_name="([^"]*)"', self.instruction)
        return match[1] if match else ""

    def walk(self) -> Iterator["Thunk"]:
        yield self
        for child in self.children:
            yield from child.walk()


def count_step(loop: Thunk, choose_branch: BranchChooser) -> Counter[str]:
    """Count the launches and host reads in one step of `loop`."""
    counts = Counter[str]()
    for child in loop.children:
        is_condition = child.kind != "body"
        if not (is_condition and loop.trip_count):  # The host does not run a counted condition.
            counts += count_thunk(child, choose_branch)
    return counts + Counter(host_reads=int(loop.trip_count is None))


def count_thunk(thunk: Thunk, choose_branch: BranchChooser, in_graph: bool = False) -> Counter[str]:
    """Count one execution, in which every loop without a trip count takes no step."""
    if thunk.kind == "kWhile" and thunk.trip_count:
        step_counts = count_step(thunk, choose_branch)
        return Counter({name: count * thunk.trip_count for name, count in step_counts.items()})
    if thunk.kind == "kWhile":
        return Counter(launches=len(thunk.children) - 1, host_reads=1)
    in_graph = in_graph or thunk.kind == "kCommandBuffer"
    child_counts = [count_thunk(child, choose_branch, in_graph) for child in thunk.children]
    if thunk.kind == "kConditional":
        is_loop_step = thunk.scope.endswith("conditional_step/cond")
        branch_counts = (max if is_loop_step else choose_branch)(child_counts, key=Counter.total)
        # In a graph, one more kernel selects the branch.
        return branch_counts + (Counter(launches=1) if in_graph else Counter(host_reads=1))
    if thunk.kind in _LAUNCH_KINDS:
        return Counter(launches=1)
    return sum(child_counts, Counter[str]())


def create_h100_sharding() -> jax.sharding.Sharding:
    jax.devices()  # This discovers the plugin.
    if "cuda" not in xla_bridge._topology_factories:
        sys.exit('JAX has no CUDA plugin. Run: pip install "jax[cuda13]"')
    create_topology = xla_bridge._topology_factories["cuda"]
    topology = create_topology("h100", target_config=H100_DESCRIPTION, topology="1x1x1")
    return jax.sharding.make_single_device_sharding(topology._make_compile_only_devices()[0])


def lower_workload(name: str, seed_count: int) -> jax.stages.Lowered:
    policy, env, *_ = WORKLOADS[name]
    inputs = create_job(policy, [env], Options(seed_count)).build_inputs()
    sharding = create_h100_sharding()

    def describe_array(array: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

    arguments = list_arrays(inputs), jax.ShapeDtypeStruct((seed_count,), "uint32")
    run_chunk = SeedProgram.from_inputs(inputs).vectorise()
    return jax.jit(run_chunk).lower(*jax.tree.map(describe_array, arguments))


def read_thunks(dump_directory: Path) -> Thunk:
    def read_dump(suffix: str) -> str:
        (path,) = dump_directory.glob(f"*run_chunk*{suffix}.txt")
        return path.read_text()

    lines = re.findall(r"%([\w.-]+) = (.*)", read_dump("gpu_after_optimizations"))
    instructions = dict(lines)
    pairs = re.findall(r'annotation: "(.*)"\s+thunk_id: (\d+)', read_dump("thunk_metadata"))
    names = {int(thunk_id): name for name, thunk_id in pairs}
    root = Thunk("program")
    ancestors = [root]
    sequence = read_dump("thunk_sequence_after_thunk_passes")
    for spaces, thunk_id, kind, label in _THUNK_PATTERN.findall(sequence):
        indent = len(spaces)
        while ancestors[-1].indent >= indent:
            ancestors.pop()
        instruction = instructions.get(names.get(int(thunk_id or -1), ""), "")
        thunk = Thunk(kind or label, indent, instruction)
        ancestors[-1].children.append(thunk)
        ancestors.append(thunk)
    return root


def print_tree(thunk: Thunk, depth: int = 1) -> None:
    """Print each loop, graph and branch, with the number of kernels directly inside it."""
    kernel_count = sum(child.kind in _LAUNCH_KINDS for child in thunk.children)
    label = f"loop of {thunk.trip_count} steps" if thunk.trip_count else thunk.kind
    print(f"{'  ' * depth}{label}: {kernel_count}")
    for child in thunk.children:
        if child.children:
            print_tree(child, depth + 1)


def is_loop_in_scope(thunk: Thunk, scope: str) -> bool:
    return thunk.kind == "kWhile" and bool(re.search(rf"\b{scope}\)*/while$", thunk.scope))


def measure_workload(name: str, seed_count: int, show_tree: bool) -> None:
    lowered = lower_workload(name, seed_count)
    with tempfile.TemporaryDirectory() as directory:
        seconds = measure_seconds(partial(lowered.compile, {"xla_dump_to": directory}))
        program = read_thunks(Path(directory))
    # The engines name these scopes.
    is_round_engine = any(is_loop_in_scope(thunk, "rounds") for thunk in program.walk())
    unit, scope = ("round", "rounds") if is_round_engine else ("tile", "tasks")
    (loop,) = (thunk for thunk in program.walk() if is_loop_in_scope(thunk, scope))
    min_counts = count_step(loop, min)
    max_counts = count_step(loop, max)
    print(
        f"| `{name}` | {unit} | {min_counts['launches']} to {max_counts['launches']} "
        f"| {max_counts['host_reads']} | {seconds:.0f} |"
    )
    if show_tree:
        print_tree(program)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", choices=list(WORKLOADS))
    parser.add_argument("--seeds", type=int, default=4096)
    parser.add_argument("--tree", action="store_true", help="also print each program's structure")
    arguments = parser.parse_args()
    print(f"JAX {jax.__version__}, {arguments.seeds} seeds")
    print("| Workload | Step | Launches | Host reads | Compiling (s) |")
    for name in arguments.workloads or DEFAULT_WORKLOADS:
        measure_workload(name, arguments.seeds, arguments.tree)


if __name__ == "__main__":
    main()
