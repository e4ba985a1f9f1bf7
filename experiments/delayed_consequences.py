"""What opening the combination lock costs a Q-learner, which must explore, and a planner.

Each seed has its own random code. The ε-greedy learner starts from Q = 0 and breaks ties at random.
A greedy one that starts from Q = 1 shows how much of the cost is due to the exploration strategy.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from _plots import save_figure
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray
from matplotlib.figure import Figure

from repjax._xla.keys import make_replicate_key
from repjax.planning import TabularMDP, backward_induction, combination_lock
from repjax.report.style import Z_SCORE_95, add_legend, get_color, get_marker, prepare_axes

HORIZONS = np.arange(2, 15, 2)
SEED_COUNT = 256
MAX_EPISODES = 10**6


class Learner(NamedTuple):
    epsilon: float
    initial_q: float


class TrainingCarry(NamedTuple):
    episode_count: Int[Array, ""] | int
    q: Float[Array, "H+1 S A"]
    is_opened: Bool[Array, ""] | bool


LEARNERS = {"ε-greedy Q-learning": Learner(0.1, 0.0), "optimistic Q-learning": Learner(0.0, 1.0)}


def run_episode(
    mdp: TabularMDP, epsilon: float, q: Float[Array, "H+1 S A"], key: PRNGKeyArray
) -> tuple[Float[Array, "H+1 S A"], Bool[Array, ""]]:
    """Return Q after one episode, and whether the episode had a reward.

    The lock is deterministic, so the learning rate is 1.
    """

    def step(state: Array, inputs: tuple[Array, ...]) -> tuple[Array, tuple[Array, Array]]:
        P, R, stage_q, next_stage_q, uniforms = inputs
        is_candidate = (stage_q[state] == stage_q[state].max()) | (uniforms[0] < epsilon)
        action = jnp.argmax(jnp.where(is_candidate, uniforms[1:], -1))
        next_state = jnp.argmax(P[state, action])
        target = R[state, action] + next_stage_q[next_state].max()
        return next_state, (stage_q.at[state, action].set(target), R[state, action])

    uniforms = jax.random.uniform(key, (len(mdp.R), 1 + q.shape[-1]))
    initial_state = jnp.argmax(mdp.start)
    inputs = mdp.P, mdp.R, q[:-1], q[1:], uniforms
    _, (updated_q, rewards) = lax.scan(step, initial_state, inputs)
    return q.at[:-1].set(updated_q), rewards.sum() > 0


def sample_lock(horizon: int, key: PRNGKeyArray) -> TabularMDP:
    return combination_lock(horizon, jax.random.randint(key, (horizon,), 0, 2))


@partial(jax.jit, static_argnames="horizon")
@partial(jnp.vectorize, excluded={0, 1})
def count_episodes_to_open(
    horizon: int, learner: Learner, seed: Int[Array, ""]
) -> Float[Array, ""]:
    """Count episodes up to and including the first with a reward; NaN after MAX_EPISODES."""
    code_key, key = jax.random.split(make_replicate_key(horizon, seed))
    mdp = sample_lock(horizon, code_key)

    def should_continue(carry: TrainingCarry) -> Bool[Array, ""]:
        return (carry.episode_count < MAX_EPISODES) & ~carry.is_opened

    def train_episode(carry: TrainingCarry) -> TrainingCarry:
        episode_count = carry.episode_count + 1
        episode_key = jax.random.fold_in(key, carry.episode_count)
        q, is_opened = run_episode(mdp, learner.epsilon, carry.q, episode_key)
        return TrainingCarry(episode_count, q, is_opened)

    q = jnp.zeros((horizon + 1, *mdp.R.shape[1:])).at[:-1].set(learner.initial_q)
    carry = lax.while_loop(should_continue, train_episode, TrainingCarry(0, q, False))
    return jnp.where(carry.is_opened, carry.episode_count, jnp.nan)


def count_planning_operations(horizon: int) -> int:
    """Count backward induction's multiply-adds: one for each next state of each entry of Q."""
    mdp = sample_lock(horizon, jax.random.key(horizon))
    plan = backward_induction(mdp)
    if plan.expected_return != 1:
        raise SystemExit(f"The plan for H = {horizon} does not open the lock.")
    return plan.q.size * len(mdp.start)


def main() -> None:
    figure = Figure(figsize=(8.4, 3.4), layout="constrained")
    left, right = map(prepare_axes, figure.subplots(1, 2))
    for learner_index, (name, learner) in enumerate(LEARNERS.items()):
        episode_counts = np.array(
            [count_episodes_to_open(int(H), learner, np.arange(SEED_COUNT)) for H in HORIZONS]
        )
        if np.isnan(episode_counts).any():
            raise SystemExit(f"{name} did not open every lock in {MAX_EPISODES} episodes.")
        means = episode_counts.mean(axis=1)
        standard_errors = episode_counts.std(axis=1, ddof=1) / np.sqrt(SEED_COUNT)
        line_style = {
            "color": get_color(learner_index),
            "marker": get_marker(learner_index),
            "markersize": 4,
            "label": name,
        }
        left.errorbar(HORIZONS, means, Z_SCORE_95 * standard_errors, **line_style)
        right.errorbar(
            HORIZONS, HORIZONS * means, Z_SCORE_95 * HORIZONS * standard_errors, **line_style
        )
        print(name)
        for H, mean, standard_error in zip(HORIZONS, means, standard_errors, strict=True):
            print(f"  H = {H:2}: {mean:,.1f} ± {standard_error:,.1f} episodes of {H} updates")
    operation_counts = [count_planning_operations(int(H)) for H in HORIZONS]
    print("backward induction, multiply-adds:", *operation_counts)
    left.plot(HORIZONS, 2.0**HORIZONS, "k:", label="$2^H$", zorder=3)
    right.plot(
        HORIZONS,
        operation_counts,
        color=get_color(2),
        marker=get_marker(2),
        label="backward induction",
    )
    for ax, label in (
        (left, "episodes until the lock first opens"),
        (right, "Q updates, or multiply-adds"),
    ):
        ax.set(xlabel="horizon H", ylabel=label, yscale="log")
        add_legend(ax)
    save_figure(figure, "delayed_consequences")


if __name__ == "__main__":
    main()
