"""Loop-invariant code motion, which splits a loop's body by what each equation depends on.

XLA runs a loop's body as a list of small kernels, and hoists almost nothing out of it. Much of a
round could be hoisted: random numbers, which depend only on the round's index, and functions of
loop invariants. Here the first are computed for a block of rounds at once, and the second once.
"""

from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core
from jaxtyping import Array, Int

from .loops import bounded_while_loop
from .rows import put_row, take_row

BLOCK_BYTES = 2**14
"""The maximum that one seed precomputes for a block, so that a chunk's block stays in the cache."""

type StepFunction = Callable[[Any, Array], tuple[Any, Any]]


class HoistedLoop(NamedTuple):
    block_size: int
    """The maximum number of steps in one call of `run`."""
    run: Callable[[Any, Int[Array, ""], Callable[[Array, Any], Array]], tuple[Any, Any]]
    """`run(carry, first_index, cond_fn)` takes steps while `cond_fn(step_count, carry)` is true.

    It returns the final carry and the stacked outputs, padded with zeros to a full block.
    """


class _Stage(IntEnum):
    """When a variable is computed. An equation has the latest stage of its operands."""

    INVARIANT = 0
    """Once, before the loop."""
    PER_BLOCK = 1
    """For all steps of a block at once, since it varies only with the index."""
    PER_STEP = 2
    """In sequence, since it depends on a part of the carry that changes, or has an effect."""


class _BlockState(NamedTuple):
    step_count: Int[Array, ""]
    varying_leaves: list[Any]
    output_buffers: list[Array]


def hoist_loop_invariants(
    step: StepFunction, carry: Any, max_block_size: int
) -> tuple[HoistedLoop, Any]:
    """Split `step(carry, index) -> (carry, output)` into stages.

    Returns:
        The loop, and the initial carry with its weak types promoted.
    """
    jaxpr, output_types, carry = _trace_step(step, carry)
    initial_leaves, carry_structure = jax.tree.flatten(carry)
    *carry_invars, index_variable = jaxpr.invars
    carry_outvars = jaxpr.outvars[: len(initial_leaves)]
    output_variables = jaxpr.outvars[len(initial_leaves) :]
    varying_indices = [
        index
        for index, (invar, outvar) in enumerate(zip(carry_invars, carry_outvars, strict=True))
        if invar is not outvar
    ]
    varying_invars = [carry_invars[index] for index in varying_indices]
    step_outvars = [*(carry_outvars[index] for index in varying_indices), *output_variables]
    stages, equations = _assign_stages(jaxpr, index_variable, varying_invars)

    def evaluate_stage(stage: _Stage, inputs: dict[Any, Any], outvars: list[Any]) -> list[Any]:
        stage_jaxpr = jaxpr.replace(
            constvars=[], invars=list(inputs), outvars=outvars, eqns=equations[stage]
        )
        return core.jaxpr_as_fun(stage_jaxpr)(*inputs.values())

    def find_live_variables(stage: _Stage) -> list[Any]:
        """Return the variables of `stage` that a subsequent stage reads or the step returns."""
        read_atoms = [
            atom
            for stage_equations in equations[stage + 1 :]
            for equation in stage_equations
            for atom in equation.invars
        ]
        variables = _list_unique_variables([*read_atoms, *step_outvars])
        return [
            variable for variable in variables if stages.get(variable, _Stage.INVARIANT) == stage
        ]

    initial_values = dict(
        zip([*jaxpr.constvars, *carry_invars], [*jaxpr.consts, *initial_leaves], strict=True)
    )
    invariant_variables = find_live_variables(_Stage.INVARIANT)
    invariant_values = evaluate_stage(_Stage.INVARIANT, initial_values, invariant_variables)
    invariants = dict(zip(invariant_variables, invariant_values, strict=True))

    block_variables = find_live_variables(_Stage.PER_BLOCK)
    bytes_per_step = sum(
        variable.aval.size * variable.aval.dtype.itemsize for variable in block_variables
    )
    block_size = max(min(max_block_size, BLOCK_BYTES // max(bytes_per_step, 1)), 1)

    def precompute_step(index: Array) -> list[Any]:
        inputs = invariants | {index_variable: index}
        return evaluate_stage(_Stage.PER_BLOCK, inputs, block_variables)

    def run_block(
        carry: Any, first_index: Array, cond_fn: Callable[[Array, Any], Array]
    ) -> tuple[Any, Any]:
        leaves = jax.tree.leaves(carry)
        indices = first_index + jnp.arange(block_size, dtype="int32")
        precomputed = jax.vmap(precompute_step)(indices)

        def rebuild_carry(state: _BlockState) -> Any:
            updates = dict(zip(varying_indices, state.varying_leaves, strict=True))
            updated_leaves = [updates.get(index, leaf) for index, leaf in enumerate(leaves)]
            return jax.tree.unflatten(carry_structure, updated_leaves)

        def should_continue(state: _BlockState) -> Array:
            return cond_fn(state.step_count, rebuild_carry(state))

        def run_step(state: _BlockState) -> _BlockState:
            rows = [take_row(buffer, state.step_count) for buffer in precomputed]
            inputs = (
                invariants
                | dict(zip(block_variables, rows, strict=True))
                | dict(zip(varying_invars, state.varying_leaves, strict=True))
            )
            results = evaluate_stage(_Stage.PER_STEP, inputs, step_outvars)
            outputs = results[len(varying_indices) :]
            return _BlockState(
                step_count=state.step_count + 1,
                varying_leaves=results[: len(varying_indices)],
                output_buffers=[
                    put_row(buffer, output, state.step_count)
                    for buffer, output in zip(state.output_buffers, outputs, strict=True)
                ],
            )

        leaf_types, output_structure = jax.tree.flatten(output_types)
        empty_buffers = [jnp.zeros((block_size, *leaf.shape), leaf.dtype) for leaf in leaf_types]
        varying_leaves = [leaves[index] for index in varying_indices]
        initial_state = _BlockState(jnp.int32(0), varying_leaves, empty_buffers)
        state = bounded_while_loop(should_continue, run_step, initial_state, block_size)
        return rebuild_carry(state), jax.tree.unflatten(output_structure, state.output_buffers)

    return HoistedLoop(block_size, run_block), carry


def _trace_step(step: StepFunction, carry: Any) -> tuple[Any, Any, Any]:
    """Return the jaxpr, the output's types and the carry. Retrace if the carry is promoted."""
    for _ in range(2):
        jaxpr, result_types = jax.make_jaxpr(step, return_shape=True)(carry, jnp.int32(0))
        carry_types, output_types = result_types
        promoted_carry = _promote_weak_types(carry, carry_types)
        if promoted_carry is carry:
            break
        carry = promoted_carry
    return jaxpr, output_types, carry


def _assign_stages(
    jaxpr: Any, index_variable: Any, varying_invars: list[Any]
) -> tuple[dict[Any, _Stage], list[list[Any]]]:
    """Return each variable's stage, which defaults to INVARIANT, and each stage's equations."""
    stages = {index_variable: _Stage.PER_BLOCK} | dict.fromkeys(varying_invars, _Stage.PER_STEP)
    equations: list[list[Any]] = [[] for _ in _Stage]
    for equation in jaxpr.eqns:
        operands = _list_unique_variables(equation.invars)
        operand_stages = (stages.get(operand, _Stage.INVARIANT) for operand in operands)
        if equation.effects:
            stage = _Stage.PER_STEP
        else:
            stage = max(operand_stages, default=_Stage.INVARIANT)
        equations[stage].append(equation)
        stages |= dict.fromkeys(equation.outvars, stage)
    return stages, equations


def _list_unique_variables(atoms: Iterable[Any]) -> list[Any]:
    return list(dict.fromkeys(atom for atom in atoms if not isinstance(atom, core.Literal)))


def _promote_weak_types(carry: Any, result_types: Any) -> Any:
    """As JAX's own loops do, give a Python number the dtype that the body gives it.

    Return the same object if no leaf changes.
    """

    def promote_leaf(old: Any, new: Any) -> Any:
        needs_promotion = jax.typeof(old).weak_type and jax.typeof(old).dtype != new.dtype
        return jnp.asarray(old, jnp.result_type(old, new.dtype)) if needs_promotion else old

    old_structure: Any = jax.tree.structure(carry)
    new_structure = jax.tree.structure(result_types)
    if old_structure != new_structure:
        raise TypeError(
            f"A round changes the structure of the state, from {old_structure} to {new_structure}."
        )
    promoted_carry = jax.tree.map(promote_leaf, carry, result_types)
    leaf_pairs = zip(jax.tree.leaves(carry), jax.tree.leaves(promoted_carry), strict=True)
    return carry if all(old is new for old, new in leaf_pairs) else promoted_carry
