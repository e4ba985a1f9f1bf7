"""Explanations for a policy or an environment that cannot be traced, or whose regret is NaN."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax

from ..errors import InputError
from ..metrics import Metric
from ..protocols import Environment, Policy
from ..protocols.binding import iter_components

_CONCRETIZATION_PATTERN = re.compile(
    r"concrete|scalar index|static start|slice entries must be static"
    r"|unhashable type: '\w*Tracer|Tracer\.__format__|Tracer doesn't define",
    re.IGNORECASE,
)
"""The word "tracer" alone proves nothing, since any message about an array's type has it."""
_NONE_OPERAND_PATTERN = re.compile(r"NoneType|\bNone (is|as|was)\b|[Gg]ot \(?None")


@contextmanager
def explain_tracing_errors(policy: Policy | Metric, env: Environment) -> Iterator[None]:
    """Convert the errors of common mistakes in traced code into an InputError with the fix."""
    subject = f"{type(policy).__name__} or {type(env).__name__}"
    try:
        yield
    except InputError:
        raise
    except NotImplementedError as error:
        if "threefry2x32" not in str(error):
            raise
        raise InputError(
            f"{subject} calls a sampler, such as jax.random.poisson, that takes only JAX's own "
            "keys. Convert the key first: "
            "key = jax.random.wrap_key_data(jax.random.bits(key, (2,), 'uint32'))"
        ) from error
    except (TypeError, IndexError, AttributeError, ValueError) as error:
        first_line = str(error).partition("\n")[0].rstrip(".")
        if _NONE_OPERAND_PATTERN.search(first_line) and env.problem.K is None:
            raise InputError(
                f"{subject} computes with None ({first_line}). {type(env).__name__} is the unit "
                "ball, which has no arms, so its observation is None. If the policy needs arms, "
                "pass an environment that has them, as in "
                "check_policy(policy, repjax.envs.Arms(d=5, N=150))."
            ) from error
        is_jax_error = isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError)
        if not (is_jax_error or _CONCRETIZATION_PATTERN.search(str(error))):
            raise
        raise InputError(
            f"{subject} uses a traced number as a Python value ({first_line}). N is traced, as are "
            "the noise, the norms, `setup` and numeric fields, so none can set a shape or be the "
            "condition of an `if`; problem.d, r and K can. Instead of an array of N rounds, keep "
            "running sums, or a buffer whose length is a field declared with param(static=True). "
            "Branch with jnp.where or repjax.protocols.when."
        ) from error


@contextmanager
def explain_metric_errors(metric: Metric, outcome: Any, env: Environment) -> Iterator[None]:
    """The same for a metric, which may also read a field that `outcome` lacks in `env`."""
    try:
        with explain_tracing_errors(metric, env):
            yield
    except (TypeError, AttributeError, ValueError) as error:
        first_line = str(error.__cause__ or error).partition("\n")[0].rstrip(".")
        missing = [name for name, x in zip(outcome._fields, outcome, strict=True) if x is None]
        if not (missing and _NONE_OPERAND_PATTERN.search(first_line)):
            raise
        raise InputError(
            f"{type(metric).__name__} computes with None ({first_line}). In "
            f"{type(env._base_env).__name__}, an outcome has no {' and no '.join(missing)}. Use "
            "its other fields, or another environment."
        ) from error


def describe_nan_causes(policy: Policy, env: Environment) -> str:
    """List the likely causes of a regret that is not finite."""
    causes = (
        "Look for a NaN in the policy or the environment, an action outside the unit ball or the "
        "arms, or a count of pulls that is negative or not an integer."
    )
    _, *components = iter_components(policy)
    told_names = dict.fromkeys(type(x).__name__ for x in components if x.told)
    if told_names:
        causes += (
            f" {' and '.join(told_names)} must be told the truth after each `init`: call `tell` on "
            "the inner policy, as a repjax.protocols.Wrapper does when a context begins."
        )
    has_fixed_arms = env.problem.K is not None and not env.problem.fresh
    if has_fixed_arms and not env._base_env._get_capabilities().validates_actions:
        causes += (
            f" If the arms of {type(env._base_env).__name__} change during a run, declare that "
            "with Problem(fresh=True)."
        )
    return causes
