"""Binding a policy, and every component that it contains, to a problem."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
from jaxtyping import Array, Float, PyTree

from .._config import registry
from .._config.parameters import Configured, as_arrays, get_parameters, to_python_scalar
from ..errors import ImpossibleError, InputError, format_value, prefix_errors
from .problem import Problem


class Binding(eqx.Module):
    problem: Problem
    setup: Any
    follows_parent: bool = eqx.field(default=False, static=True)
    """Whether the containing policy made this binding, and so replaces it when it is rebound."""


class Bindable(Configured):
    """A policy, a prior, a belief or a metric."""

    told: ClassVar[bool] = False
    _builtin_names: ClassVar[Mapping[str, str]]
    """The built-in classes of this kind, by the names that specs use."""
    _needs_clicks: ClassVar[bool] = False
    _detects_outliers: ClassVar[bool] = False
    """Whether it tests for tasks outside its subspace, which rounding errors can mimic."""
    _singular_values: ClassVar[Mapping[str, tuple[float, ...]]] = {}
    """For each parameter, the values at which one seed's derivative in it is not finite."""

    _binding: Binding | None = eqx.field(default=None, kw_only=True, repr=False)

    def __check_init__(self) -> None:
        # After `dataclasses.replace`, the setup is still that of the previous fields.
        if self._binding is not None:
            rebound = self.bind(jax.tree.map(to_python_scalar, self.problem))
            rebound._set_follows_parent(self._binding.follows_parent)
            vars(self).update(vars(rebound))

    def bind(self, problem: Problem) -> Self:
        """Return a copy that can play `problem`. `simulate` and `rollout` call this.

        It also binds the policies, priors and beliefs in its fields, except those on which you
        called `bind` yourself.

        Args:
            problem: What is known in advance, such as `env.problem`.

        Returns:
            A copy whose `problem` and `setup` are set.

        Raises:
            ImpossibleError: If it, or one of its components, rejects `problem`.
        """

        def bind_component(node: Any) -> Any:
            if not _is_bindable(node) or (node._binding and not node._binding.follows_parent):
                return node
            component = node.bind(self._get_component_problem(problem))
            component._set_follows_parent(True)
            return component

        bound = copy.copy(self)
        for name in self._get_components():
            vars(bound)[name] = jax.tree.map(
                bind_component, getattr(self, name), is_leaf=_is_bindable
            )
        try:
            setup = bound.prepare(problem)
        except InputError as error:  # It rejects this problem, but may accept another.
            raise ImpossibleError(*error.args).with_traceback(error.__traceback__) from None
        vars(bound)["_binding"] = as_arrays(Binding(problem, setup))
        return bound

    def prepare(self, problem: Problem) -> PyTree:
        """Validate the parameters against `problem`, and derive numbers before tracing.

        Args:
            problem: The problem, whose fields are Python numbers here.

        Returns:
            A pytree, which the other methods read as arrays from `self.setup`.

        Raises:
            InputError: To reject `problem`. A sweep then skips the cell.
        """
        return None

    @property
    def problem(self) -> Problem:
        """The problem that was passed to `bind`."""
        return _get_binding(self).problem

    @property
    def setup(self) -> Any:
        """The result of `prepare`, as arrays."""
        return _get_binding(self).setup

    def _find_discontinuity(self, is_isotropic: bool) -> str | None:
        """Name a step at which actions on the unit ball are discontinuous, and so bias a gradient.

        If the tasks' distribution `is_isotropic`, the biases may cancel.
        """
        return None

    def _relies_on_reward_scale(self, problem: Problem) -> bool:
        """Whether it would depart from its rule if `problem._reward_scale` were far too large."""
        return False

    def _get_component_problem(self, problem: Problem) -> Problem:
        """Return the problem to which the components in its fields are bound."""
        return problem

    def _get_components(self) -> dict[str, list["Bindable"]]:
        """Return the policies, priors and beliefs in each field that has any."""
        components = {}
        for field in fields(self):
            if field.name == "_binding" or field.metadata.get("static"):
                continue
            leaves = jax.tree.leaves(getattr(self, field.name), _is_bindable)
            if bindables := list(filter(_is_bindable, leaves)):
                components[field.name] = bindables
        return components

    def _set_follows_parent(self, follows_parent: bool) -> None:
        """Mutate the binding, which is safe only directly after `bind` has created it."""
        vars(_get_binding(self))["follows_parent"] = follows_parent

    def _with_arms(self, arms: Float[Array, "K d"] | None) -> Self:
        """Return a copy with one seed's fixed `arms`, also in the components that lack them."""
        problem = self.problem

        def insert_arms(node: Any) -> Any:
            if not isinstance(node, Problem):
                return node
            lacks_arms = node.arms is None and (node.d, node.K) == (problem.d, problem.K)
            return replace(node, arms=arms) if node is problem or lacks_arms else node

        return jax.tree.map(insert_arms, self, is_leaf=lambda node: isinstance(node, Problem))

    @classmethod
    def _from_setting(cls, parameter: str, value: Any) -> Any:
        """Validate the value of a field of this type. A name means that class's defaults."""
        if isinstance(value, str):
            with prefix_errors(f"{parameter}:"):
                value = registry.resolve_name(value, cls._builtin_names)
                if isinstance(value, type) and issubclass(value, Bindable):
                    value = value._from_defaults()
        if not cls._is_valid_value(value):
            example = next(iter(cls._builtin_names.values())).replace(":", ".")
            raise InputError(
                f"{parameter} = {format_value(value)} is not a {cls.__name__.lower()}. Pass an "
                f"instance, such as {example}(), or a name: {', '.join(cls._builtin_names)}."
            )
        return value

    @classmethod
    def _is_valid_value(cls, value: Any) -> bool:
        return isinstance(value, cls)

    @classmethod
    def _from_defaults(cls) -> Self:
        for name, parameter in get_parameters(cls).items():
            if parameter.is_required:
                raise InputError(f"needs a value for {name}. Write {cls.__name__}({name}=…).")
        return cls()


def _is_bindable(node: Any) -> bool:
    return isinstance(node, Bindable)


def _get_binding(component: Bindable) -> Binding:
    if component._binding is None:
        raise InputError(
            f"{type(component).__name__} has no problem yet. Call policy.bind(Problem(d, r, N))."
        )
    return component._binding


def iter_components(policy: Bindable) -> Iterator[Bindable]:
    """Yield `policy`, and then every component that it contains at any depth."""
    yield policy
    for components in policy._get_components().values():
        for component in components:
            yield from iter_components(component)


def format_told_components(policy: Bindable) -> str:
    """Name, for an error message, the components of `policy` that have `told` set."""
    told = (component for component in iter_components(policy) if component.told)
    return " with ".join(type(component).__name__ for component in told)
