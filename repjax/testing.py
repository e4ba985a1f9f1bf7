"""The contracts of policies and priors, as checks for user-defined subclasses."""

import contextlib
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree
from numpy.typing import NDArray

from ._config.builtin_detection import is_builtin
from ._config.parameters import as_arrays, get_parameter_values
from ._xla.keys import make_replicate_key
from .engines import rollout
from .engines.error_messages import explain_tracing_errors
from .engines.selection import find_task_engine_obstacle
from .envs import WCST, Arms, Arrivals, Parallel, Subspace
from .envs.multi_task import MultiTaskEnvironment
from .errors import ImpossibleError, InputError, RepjaxWarning, SimulationError
from .policies import LinTS, LinUCB
from .priors import Prior
from .protocols import Environment, Policy, Wrapper
from .protocols.binding import iter_components
from .protocols.declarations import find_defining_class, overrides
from .protocols.play_order import PlayOrder
from .protocols.policy import compute_recommendation, compute_should_stop, get_play_order
from .simulation import simulate
from .simulation.result_schema import check_diagnostics, get_axis_names
from .simulation.trace_cache import force_retrace

__all__ = ["check_policy", "check_prior"]

_SEED_COUNT = 32

_DEFAULT_SIZES = [(5, 2, 150), (3, 1, 150), (2, 1, 150), (4, 4, 150), (12, 3, 1000), (32, 4, 4000)]
"""The (d, r, N) of the default environments, in the order in which they are tried."""

_ROUNDING_ERROR_STD = 1e-14
"""The relative size of a perturbation that changes only the last digits of a float64."""


def check_policy(policy: Policy, env: Environment | None = None) -> None:
    """Check that a policy satisfies the contract of `repjax.protocols.Policy`.

    - It can be traced, and its state keeps its structure, shapes and dtypes.
    - It is pure: its behaviour depends only on its arguments.
    - Its actions are valid: each is one of the arms or a point of the unit ball, and its
      regret is finite.
    - For a phased policy, both engines give the same regret when the rewards have no noise.
    - `simulate` gives the regrets of `rollout` under a plain `jax.vmap`, up to rounding.

    Args:
        policy: The policy to check.
        env: The environment, whose state is checked too. It should be small, since it runs round
            by round. The default is the first that `policy` accepts among the unit ball and
            finite arms at several sizes, and card sorting, in the policy's order of play.

    Raises:
        AssertionError: If the contract is violated. The message names the cause.
        ImpossibleError: If `policy` rejects `env`, or every default environment.

    Examples:
        >>> import jax.numpy as jnp
        >>> import repjax
        >>> class FirstAxis(repjax.protocols.Policy):
        ...     def init(self, key):
        ...         return None
        ...
        ...     def act(self, state, observation, key):
        ...         return jnp.eye(self.problem.d)[0]
        >>> env = repjax.envs.Subspace(d=2, r=1, N=3, tau=2)
        >>> repjax.testing.check_policy(FirstAxis(), env)
    """
    if env is None:
        env = _find_default_env(policy)
    if get_play_order(policy) is PlayOrder.SEQUENCE and isinstance(env, MultiTaskEnvironment):
        # Each copy of the policy plays the inner environment, but always as its first task, so
        # the combination can fail even where this check passes.
        check_policy(policy, env.env)
        with _reraise_as_assertion(SimulationError), warnings.catch_warnings(action="ignore"):
            _compare_with_rollout(policy, env)
        return
    _check_methods(policy, env)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RepjaxWarning)
        _check_engines(policy, env)
        _compare_with_rollout(policy, env)


def check_prior(prior: Prior, env: Environment | None = None) -> None:
    """Check that a prior satisfies the contract of `repjax.priors.Prior`.

    This runs `check_policy` on Thompson sampling under the prior, and on a lazy LinUCB unless the
    arms are fresh. It also checks that `step` gives the same result for several pulls at once as
    for one pull at a time, without which the engines would disagree.

    Args:
        prior: The prior to check.
        env: A small environment, with the same default as in `check_policy`.

    Raises:
        AssertionError: If the contract is violated. The message names the cause.
        ImpossibleError: If `prior` rejects `env`, or every default environment.
    """
    policy = LinTS(prior=prior)
    if env is None:
        env = _find_default_env(policy)
    check_policy(policy, env)
    if not env.problem.fresh:
        check_policy(LinUCB(prior=prior, lazy=0.5), env)
    if overrides(policy.prior, Prior, "step"):
        with jax.enable_x64(True):
            _check_batched_pulls(as_arrays(policy.bind(env.problem)))


def _check_batched_pulls(policy: LinTS) -> None:
    """Compare the next task's prior after one update with 3 pulls, and after 3 updates with 1."""
    problem = policy.problem
    key = make_replicate_key(0, 0)

    def compute_next_prior(state: PyTree) -> tuple[Array, Array]:
        next_state = policy.begin_task(policy.end_task(state, key), key)
        mean, root = policy.posterior(next_state)
        return mean, root @ root.T

    initial_state = policy.tell(policy.init(key), jnp.eye(problem.d, problem.r), key)
    initial_state = policy.begin_task(initial_state, key)
    action = jnp.full(problem.d, problem.d**-0.5)
    rewards = jnp.array([0.2, 0.3, 1.0]) * problem.norm_max

    batched_state = policy.step_held(initial_state, action, rewards.mean(), 3.0)
    sequential_state = initial_state
    for reward in rewards:
        sequential_state = policy.step(sequential_state, None, action, reward)

    prefix = "step gives different results for 3 pulls at once and one at a time: "
    with _reraise_as_assertion(AssertionError, prefix):
        chex.assert_trees_all_close(
            compute_next_prior(sequential_state), compute_next_prior(batched_state), atol=1e-9
        )


def _find_default_env(policy: Policy) -> Environment:
    """Return the first default environment to which `policy` can be bound."""
    errors = []
    for env in _iter_default_envs(get_play_order(policy)):
        try:
            with explain_tracing_errors(policy, env):
                policy.bind(env.problem)
            return env
        except ImpossibleError as error:
            errors.append(error)
    raise ImpossibleError(
        f"{type(policy).__name__} rejects every default environment. Pass one that it accepts as "
        f"`env`. The error for the first one was: {errors[0]}"
    )


def _iter_default_envs(play_order: PlayOrder) -> Iterator[Environment]:
    for d, r, N in _DEFAULT_SIZES:
        sizes: dict[str, Any] = {"d": d, "r": r, "N": N, "tau": 24, "noise": 0.3}
        for env in Subspace(**sizes), Arms(**sizes), Arms(**sizes, fresh=True):
            if play_order is PlayOrder.PARALLEL:
                yield Parallel(env)
            elif play_order is PlayOrder.ARRIVALS:
                yield Arrivals(replace(env, clusters=3))
            else:
                yield env
    if play_order is PlayOrder.SEQUENCE:
        yield WCST(rounds=60)


def _check_methods(policy: Policy, env: Environment) -> None:
    """Trace every method twice, which checks shapes and purity without compiling anything."""
    policy, env = as_arrays((policy.bind(env.problem), env))

    def trace_methods() -> Any:
        # The lambda is a new function on each call, so JAX cannot reuse a cached trace.
        make_jaxpr = eqx.filter_make_jaxpr(lambda *arguments: _call_each_method(*arguments))
        tracing_errors = TypeError, InputError, jax.errors.JAXIndexError
        with (
            _reraise_as_assertion(tracing_errors, "The policy cannot be traced: "),
            explain_tracing_errors(policy, env),
        ):
            jaxpr, *_ = make_jaxpr(policy, env, make_replicate_key(0, 0))
        return jaxpr

    first_jaxpr = trace_methods()
    second_jaxpr = trace_methods()
    has_same_text = _format_without_addresses(first_jaxpr) == _format_without_addresses(
        second_jaxpr
    )
    if not (has_same_text and eqx.tree_equal(first_jaxpr.consts, second_jaxpr.consts)):
        raise AssertionError(
            "The policy is not pure: two traces differ. Draw random numbers from the `key` "
            "argument, and keep every value that changes in the state."
        )


def _format_without_addresses(jaxpr: Any) -> str:
    return re.sub(r" at 0x\w+", "", str(jaxpr))


def _call_each_method(policy: Policy, env: Any, key: PRNGKeyArray) -> PyTree:
    """Play a task of one round, check the layout of every result, and return the policy's."""
    initial_env_state = env.init(key)
    context_state = env.begin_context(initial_env_state, jnp.int32(0), key)
    task_state = env.begin_task(context_state, jnp.int32(0), key)
    if isinstance(env, MultiTaskEnvironment):
        # `begin_task` adds an axis of tasks, so its result is the reference layout.
        shared_state = context_state
        env_states = {"init": task_state}
    else:
        shared_state = task_state
        env_states = {
            "init": initial_env_state,
            "begin_context": context_state,
            "begin_task": task_state,
        }

    policy = policy._with_arms(env._get_fixed_arms(shared_state))
    state = _to_arrays(policy.init(key))
    states = {"init": state}
    if policy.told and (basis := env.basis(shared_state)) is not None:
        states["tell"] = state = _to_arrays(policy.tell(state, basis, key))
        if (task_prior := env.task_prior(shared_state)) is not None:
            states["tell_prior"] = state = _to_arrays(policy.tell_prior(state, *task_prior))
    states["begin_task"] = state = _to_arrays(policy.begin_task(state, key))

    action = policy.act(state, env.observe(task_state), key)
    expected_shape = "[tau, d]" if isinstance(env, Parallel) else "[d]"
    chex.assert_shape(
        action, policy._action_shape, custom_message=f"act must return {expected_shape}"
    )
    env_states["step"], reward, _ = env.step(task_state, action, key)
    states["step"] = state = _to_arrays(policy.step(state, env.observe(task_state), action, reward))
    decisions = []
    if policy._get_capabilities().can_stop:
        decisions.append(compute_should_stop(policy, state))
    if _has_user_recommend(policy):
        decisions.append(compute_recommendation(policy, state, env.observe(task_state)))
    states["end_task"] = state = _to_arrays(policy.end_task(state, key))

    _check_layouts(states, "the state's")
    env_states = {method: _to_arrays(env_state) for method, env_state in env_states.items()}
    _check_layouts(env_states, "the environment's")

    diagnostics = policy.diagnostics(state)
    scalar_names = {name for name, value in diagnostics.items() if jnp.ndim(value) == 0}
    with _reraise_as_assertion(InputError):
        check_diagnostics(scalar_names, get_axis_names(type(env._base_env)))
    return states, action, decisions, diagnostics


def _has_user_recommend(policy: Policy) -> bool:
    """An inherited `recommend` need not fit a subclass's state or observation, until it is used."""
    policies = (x for x in iter_components(policy) if isinstance(x, Policy))
    is_defined = any(not is_builtin(find_defining_class(type(x), "recommend")) for x in policies)
    return is_defined and policy._get_capabilities().can_recommend


@contextlib.contextmanager
def _reraise_as_assertion(
    error_types: type[Exception] | tuple[type[Exception], ...], prefix: str = ""
) -> Iterator[None]:
    try:
        yield
    except error_types as error:
        raise AssertionError(f"{prefix}{error}") from error


def _to_arrays(state: PyTree) -> PyTree:
    return jax.tree.map(jnp.asarray, state)


def _check_layouts(states_by_method: Mapping[str, PyTree], owner: str) -> None:
    """Check that each method returns the structure, shapes and dtypes that `init` does."""
    initial_state = states_by_method["init"]
    for method, state in states_by_method.items():
        if not _has_same_layout(initial_state, state):
            raise AssertionError(
                f"{method} changes {owner} structure, shapes or dtypes: "
                f"from {eqx.tree_pformat(initial_state)} to {eqx.tree_pformat(state)}."
            )


def _has_same_layout(initial_state: PyTree, state: PyTree) -> bool:
    def is_compatible(initial_leaf: Array, leaf: Array) -> bool:
        # A Python number is weakly typed, and may be promoted to the other leaf's dtype.
        strongly_typed = [x for x in (initial_leaf, leaf) if not jax.typeof(x).weak_type]
        keeps_dtype = all(x.dtype == jnp.result_type(initial_leaf, leaf) for x in strongly_typed)
        return initial_leaf.shape == leaf.shape and keeps_dtype

    structures = {jax.tree.structure(state), jax.tree.structure(initial_state)}
    return len(structures) == 1 and jax.tree.all(jax.tree.map(is_compatible, initial_state, state))


def _check_engines(policy: Policy, env: Environment) -> None:
    """Run each engine that applies, and compare the two for a phased policy."""
    if find_task_engine_obstacle(policy, env):
        _simulate_regret_paths(policy, env, "rounds")
        return
    if not policy._get_capabilities().has_phases:  # Each engine gives it different PRNG keys.
        for engine in ("tasks", "rounds"):
            _simulate_regret_paths(policy, env, engine)
        return

    # The rewards lose their noise, but the policy is bound to the original problem.
    problem = env.problem
    env_class = _create_subclass(env, problem=property(lambda _: problem))
    parameters = get_parameter_values(env)
    _simulate_regret_paths(policy, env_class(**parameters), "tasks")
    noiseless_env = env_class(**parameters | {"noise": 0.0})
    task_paths = _simulate_regret_paths(policy, noiseless_env, "tasks")
    round_paths = _simulate_regret_paths(policy, noiseless_env, "rounds")
    if not np.allclose(task_paths, round_paths, rtol=1e-5, atol=1e-5):
        raise AssertionError(
            "The engines disagree without noise. Most often `holds` returns more tasks than can "
            "be played from one memory, or `stale` becomes true during those tasks."
        )


def _simulate_regret_paths(policy: Policy, env: Environment, engine: str) -> NDArray[np.float64]:
    """Return the regret paths, or raise AssertionError with the cause if one is not finite."""
    simulate_in = partial(simulate, policy, seeds=_SEED_COUNT, engine=engine, dtype="float64")
    checked_env = _with_action_validation(env, is_enabled=True) if engine == "rounds" else env
    try:
        return simulate_in(checked_env).regret_paths.values
    except SimulationError:
        with _reraise_as_assertion(SimulationError):  # The regret may be NaN for another reason.
            simulate_in(_with_action_validation(env, is_enabled=False))
    requirement = "in the unit ball" if env.problem.K is None else "one of the arms"
    raise AssertionError(
        f"{type(policy).__name__} plays an action that is not {requirement}, so its regret in "
        f"{type(env).__name__} is undefined. Make `act` return a valid action."
    )


def _with_action_validation(env: Environment, is_enabled: bool) -> Environment:
    """Return a copy of `env` for which the engine validates each action if `is_enabled`."""
    if isinstance(env, MultiTaskEnvironment):
        return type(env)(_with_action_validation(env.env, is_enabled))
    # The engine validates actions unless the environment declares that it does so itself.
    env_class = _create_subclass(env, _validates_actions=not is_enabled)
    env_copy: Environment = object.__new__(env_class)
    vars(env_copy).update(vars(env))
    return env_copy


def _create_subclass(env: Environment, **members: Any) -> Any:
    """Return a subclass of the class of `env` with the same name, which error messages show."""
    return type(type(env).__name__, (type(env),), members)


class _Perturbed(Wrapper):
    """Adds relative errors to the observed arms, or on the unit ball to the actions."""

    relative_std: float = 0.0

    def act(self, state: PyTree, observation: PyTree, key: PRNGKeyArray) -> Array:
        def perturb_leaf(leaf: Any) -> Any:
            if not eqx.is_inexact_array(leaf):
                return leaf
            errors = jax.random.normal(jax.random.fold_in(key, 1), leaf.shape)
            return leaf * (1 + self.relative_std * errors)

        perturbed_observation = jax.tree.map(perturb_leaf, observation)
        action = super().act(state, perturbed_observation, key)
        if self.problem.K is None and not self.problem.cards:
            return perturb_leaf(action)

        # Map an action that is a perturbed arm back to the original arm.
        leaves = jax.tree.leaves(observation)
        perturbed_leaves = jax.tree.leaves(perturbed_observation)
        for arms, perturbed_arms in zip(leaves, perturbed_leaves, strict=True):
            if jnp.shape(arms)[-2:] == (self.problem.K, self.problem.d):
                distances = jnp.abs(perturbed_arms - action[..., None, :]).sum(axis=-1)
                index = distances.argmin(axis=-1)
                return jnp.take_along_axis(arms, index[..., None, None], axis=-2).squeeze(-2)
        return action


def _count_mismatches(actual: NDArray[np.float64], expected: NDArray[np.float64]) -> int:
    is_close = np.isclose(actual, expected, rtol=1e-6, atol=1e-9 * np.abs(expected).max())
    return int(np.sum(~is_close))


def _run_under_vmap(policy: Policy, env: Environment) -> NDArray[np.float64]:
    """Return the float64 regrets of the first replicates, from `rollout` alone."""

    def compute_regret(replicate: Any) -> Array:
        return rollout(policy, env, make_replicate_key(0, replicate)).regret

    replicates = np.arange(_SEED_COUNT, dtype="uint32")
    with jax.enable_x64(True), force_retrace():
        return np.asarray(jax.jit(jax.vmap(compute_regret))(replicates))


def _count_rounding_sensitive_seeds(policy: Policy, env: Environment) -> int:
    """Count the seeds whose regret changes if the last digits of the arms or actions do."""
    exact = _run_under_vmap(_Perturbed(policy, relative_std=0.0), env)
    perturbed = _run_under_vmap(_Perturbed(policy, relative_std=_ROUNDING_ERROR_STD), env)
    return _count_mismatches(np.where(np.isnan(perturbed), exact, perturbed), exact)


def _compare_with_rollout(policy: Policy, env: Environment) -> None:
    """Check the program that `simulate` rewrites for speed against the unmodified one.

    Where scores tie, rounding decides the action, and two correct programs differ seed by seed.
    So mismatches are allowed in proportion to the seeds that are sensitive to rounding.
    """
    simulated = simulate(policy, env, seeds=_SEED_COUNT, dtype="float64").regret.values
    expected = _run_under_vmap(policy, env)
    mismatch_count = _count_mismatches(simulated, expected)
    if mismatch_count == 0:
        return
    max_mismatch_count = 4 * (_count_rounding_sensitive_seeds(policy, env) + 1)
    differences = simulated - expected
    standard_error = differences.std(ddof=1) / differences.size**0.5
    is_unbiased = abs(differences.mean()) <= 5 * standard_error
    if mismatch_count > max_mismatch_count or not is_unbiased:
        raise AssertionError(
            f"simulate and rollout give {type(policy).__name__} different regrets in "
            f"{mismatch_count} of {differences.size} seeds, with means {simulated.mean():.6g} and "
            f"{expected.mean():.6g}. Look for a custom batching rule, or for ties that rounding "
            "decides, which repjax.decisions.best_arm breaks at random. Otherwise this is a bug "
            "in repjax: use rollout for this policy, and report it."
        )
