"""The base of LinUCB, LinTS and E2D: each task starts from a prior, and a belief learns in it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .._config.parameters import contains_tracer
from ..beliefs import Belief
from ..decisions import select_greedy_action
from ..errors import InputError, format_value
from ..linalg import get_machine_epsilon
from ..posterior import Gaussian, compute_width
from ..priors import Prior
from ..priors.given_basis import Basis, check_eps, tilt_to_distance
from ..priors.regulariser import Regulariser, ToldRegulariser
from ..protocols import Policy, Problem, param
from ..protocols.component import is_noise_floored
from ..protocols.held import Hold, select_unless_idle
from ..protocols.observation import as_arms
from ..protocols.policy import reject_card_sorting

Observation = Float[Array, "K d"] | None


class State(NamedTuple):
    belief: Any
    """The belief's state, in this task."""
    memory: Any
    """The prior's state."""
    rounds: Float[Array, ""]
    prior_root: Float[Array, "d k"]
    """The root of the covariance that the prior proposed for this task."""
    hold: Hold | None = None
    squared_widths: Any = None
    """LinUCB's cache of the fixed arms' squared widths [K]."""


class RegressionPolicy(Policy):
    """A subclass defines `act`, which chooses an action from `posterior`."""

    lam: float = param(
        None, doc="λ, to start from V = λI instead of the isotropic prior", low=1e-8, high=1e24
    )
    in_subspace: bool = param(
        False, doc="whether it receives the true basis, and learns inside it", static=True
    )
    eps: float = param(0.0, doc="error ‖B̂ᵀB⊥‖_F of the basis that it receives", low=0)
    prior: Prior | None = param(None, doc="prior that learns across tasks", kw_only=True)
    belief: Belief = param("exact", doc="belief that learns within a task", kw_only=True)

    def __check_init__(self) -> None:
        if self.prior is None:
            return
        parameters = {"lam": self.lam, "in_subspace": self.in_subspace}
        if not contains_tracer(self.eps):
            parameters["eps"] = self.eps
        for name, value in parameters.items():
            if contains_tracer(value) or value:
                raise InputError(
                    f"{name} = {format_value(value)} and prior both set a task's initial belief. "
                    "Remove one."
                )

    def prepare(self, problem: Problem) -> None:
        reject_card_sorting(self, problem)
        if not (self.in_subspace or contains_tracer(self.eps) or self.eps == 0):
            raise InputError(
                f"eps = {format_value(self.eps)} has no effect. Set in_subspace = true too."
            )
        check_eps(self.eps, problem)

    def _relies_on_reward_scale(self, problem: Problem) -> bool:
        if self.lam is None:
            return is_noise_floored(problem)
        # σ's lower bound cancels from V = λI + Σxxᵀ, but the first update must keep some digits.
        return (
            not contains_tracer(self.lam)
            and problem.arm_norm * get_machine_epsilon() > 1e-3 * self.lam**0.5
        )

    @property
    def told(self) -> bool:  # type: ignore[override]
        """Whether it receives the true basis, because of `in_subspace` or of its prior."""
        return self.in_subspace if self.prior is None else self.prior.told

    def init(self, key: PRNGKeyArray) -> State:
        return self._init_task_state(jax.tree.map(jnp.asarray, self._prior.init(key)), key)

    def tell(self, state: State, basis: Basis, key: PRNGKeyArray) -> State:
        basis = tilt_to_distance(key, basis, self.eps, self.problem) if self.in_subspace else basis
        root = basis * (self.problem.norm_max / basis.shape[1] ** 0.5)
        memory = self._prior.tell(state.memory, jnp.zeros(self.problem.d), root)
        if self.in_subspace:
            return self._init_task_state(memory, key)
        return state._replace(memory=memory)

    def tell_prior(self, state: State, mean: Float[Array, " d"], root: Basis) -> State:
        if self.prior is None:
            return state
        return state._replace(memory=self.prior.tell(state.memory, mean, root))

    def begin_task(self, state: State, key: PRNGKeyArray) -> State:
        return self._init_task_state(state.memory, key)

    def step(self, state: State, observation: Observation, action: Array, reward: Array) -> State:
        action = jnp.asarray(action, float)
        belief = self.belief.step(state.belief, action, reward)
        return self._update_state(state, belief, action, reward, 1.0)

    def step_held(self, state: State, action: Array, reward: Array, pulls: Any) -> State:
        belief = self.belief._call_step_held(state.belief, action, reward, pulls)
        if not self.belief._is_exact:
            belief = select_unless_idle(pulls, belief, state.belief)
        return self._update_state(state, belief, action, reward, pulls)

    def recommend(self, state: State, observation: Observation) -> Float[Array, " d"]:
        mean, _ = self.posterior(state)
        return select_greedy_action(mean, as_arms(self, observation))

    def end_task(self, state: State, key: PRNGKeyArray) -> State:
        posterior = Gaussian.init(*self.posterior(state))
        return state._replace(memory=self._prior.learn(state.memory, posterior))

    def diagnostics(self, state: State) -> dict[str, Array]:
        return self._prior.diagnostics(state.memory)

    def posterior(self, state: State) -> tuple[Float[Array, " d"], Float[Array, "d k"]]:
        """Read the belief about the current task's θ.

        Args:
            state: The current state.

        Returns:
            The mean θ̂ [d], and a matrix R [d, k] such that RRᵀ is the covariance σ²V⁻¹.

        Raises:
            InputError: If the belief's `read` returns other shapes.
        """
        return self.belief._validate_gaussian("read", self.belief.read(state.belief))

    def _compute_width(self, state: State, x: Float[Array, "*arms d"]) -> Float[Array, "*arms"]:
        """Return ‖x‖ in the norm of V⁻¹."""
        _, root = self.posterior(state)
        return compute_width(root, x) / self.belief.noise

    def _init_task_state(self, memory: Any, key: PRNGKeyArray) -> State:
        mean, root = self._prior._validate_gaussian("propose", self._prior.propose(memory, key))
        belief = jax.tree.map(jnp.asarray, self.belief.start(mean, root))
        return State(belief, memory, rounds=jnp.zeros(()), prior_root=root)

    def _update_state(
        self, state: State, belief: Any, action: Array, reward: Array, pulls: Any
    ) -> State:
        """Store `belief`, which already includes `reward`, and pass the reward to the prior."""
        memory = state.memory
        if self.prior is not None:  # The default ones have no `step`, and are slow to construct.
            memory = select_unless_idle(
                pulls, self.prior.step(memory, action, reward, pulls), memory
            )
        return state._replace(belief=belief, memory=memory, rounds=state.rounds + pulls)

    @property
    def _prior(self) -> Prior:
        if self.prior is not None:
            return self.prior
        prior_class = ToldRegulariser if self.in_subspace else Regulariser
        return prior_class(self.lam).bind(self.problem)
