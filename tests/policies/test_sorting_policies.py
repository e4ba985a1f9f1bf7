"""The card sorting policies, compared with NumPy references."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agreement import assert_mean, assert_same_distribution
from hypothesis import example, given
from hypothesis import strategies as st

from repjax import InputError, simulate
from repjax.envs import WCST
from repjax.errors import ImpossibleError
from repjax.policies import DQN, TabularQ, WCSTRep

PILES = np.eye(4)
KEY = jax.random.key(0)
WCST_REP = WCSTRep().bind(WCST().problem)

call_step = eqx.filter_jit(lambda policy, *arguments: policy.step(*arguments))
call_act = eqx.filter_jit(lambda policy, *arguments: policy.act(*arguments))
call_scores = eqx.filter_jit(lambda policy, *arguments: policy.scores(*arguments))


def encode_card(card):
    return PILES[list(card)].T


def sample_rounds(count):
    rng = np.random.default_rng(0)
    cards = rng.integers(2, size=(count, 3)) * 3  # Only 8 distinct cards, so they repeat.
    return [(tuple(card), rng.integers(4), np.array(rng.random())) for card in cards]


class ReferenceRegression:
    def __init__(self):
        self.rows = np.zeros((0, 3))
        self.rewards = np.zeros(0)

    def compute_estimate(self):
        center = np.full(3, 1 / 3)
        return center + np.linalg.pinv(self.rows) @ (self.rewards - self.rows @ center)

    def add_round(self, row, reward):
        self.rows = np.vstack([self.rows, row])
        self.rewards = np.append(self.rewards, reward)
        if not np.allclose(self.rows @ self.compute_estimate(), self.rewards):
            self.rows = self.rows[-1:]
            self.rewards = self.rewards[-1:]


def test_with_an_invertible_design_the_estimate_is_the_papers_formula():
    rng = np.random.default_rng(0)
    checked_count = 0
    for rule in 20 * [0, 1, 2]:
        state = WCST_REP.init(KEY)
        gram = np.zeros((3, 3))
        moment = np.zeros(3)
        for _ in range(8):
            A = encode_card(rng.integers(4, size=3))
            x = PILES[rng.integers(4)]
            y = np.array(x @ A[:, rule])
            state = call_step(WCST_REP, state, A, x, y)
            gram = gram + np.outer(A.T @ x, A.T @ x)
            moment = moment + A.T @ x * y
            if np.linalg.matrix_rank(gram) == 3:
                np.testing.assert_allclose(state.estimate, np.linalg.inv(gram) @ moment, atol=1e-5)
                checked_count += 1
    assert checked_count > 50


PILE_INDICES = st.integers(0, 3)
CARDS = st.tuples(PILE_INDICES, PILE_INDICES, PILE_INDICES)
RULES = st.integers(0, 2)


@given(st.lists(st.tuples(CARDS, PILE_INDICES, RULES), max_size=40))
@example([((0, 1, 2), 0, 0), ((0, 0, 1), 0, 0), ((0, 1, 2), 0, 1)])
def test_the_estimate_is_the_nearest_solution_since_the_last_contradiction(rounds):
    state = WCST_REP.init(KEY)
    reference = ReferenceRegression()
    for card, pile_index, rule in rounds:
        A = encode_card(card)
        reward = np.array(float(card[rule] == pile_index))
        state = call_step(WCST_REP, state, A, PILES[pile_index], reward)
        reference.add_round(A[pile_index], reward)
        np.testing.assert_allclose(state.estimate, reference.compute_estimate(), atol=1e-5)


@pytest.mark.slow
def test_wcst_reps_error_count_matches_a_numpy_simulation():
    rng = np.random.default_rng(0)

    def simulate_error_count():
        reference = ReferenceRegression()
        rule = rng.integers(3)
        error_count = 0
        for t in range(40):
            rule = rule if t % 5 else (rule + rng.integers(1, 3)) % 3
            A = encode_card(rng.integers(4, size=3))
            values = A @ reference.compute_estimate()
            row = A[rng.choice(np.flatnonzero(values > values.max() - 1e-9))]
            reference.add_round(row, row[rule])
            error_count += 1 - row[rule]
        return error_count

    run = simulate(WCSTRep(), WCST(rounds=40, period=5), seeds=1024)
    assert_same_distribution(run.regret, [simulate_error_count() for _ in range(400)])


@pytest.mark.slow
@pytest.mark.parametrize("policy_class", [TabularQ, DQN])
@pytest.mark.parametrize("epsilon", [0.1, 0.4])
def test_under_one_rule_a_q_learner_converges_to_the_optimal_epsilon_greedy_reward(
    policy_class, epsilon
):
    run = simulate(policy_class(epsilon=epsilon), WCST(rounds=2400, period=2400), seeds=16)
    error_count = run.regret_paths.swap_dims(checkpoint="task")
    reward = 1 - (error_count.sel(task=2400) - error_count.sel(task=2100)) / 300
    assert abs(reward.mean() - (1 - 0.75 * epsilon)) < 0.05
    assert_mean(reward, 1 - 0.75 * epsilon)


def test_tabular_q_matches_the_standard_update():
    policy = TabularQ(learning_rate=0.3, discount=0.8, initial=0.5).bind(WCST().problem)
    state = policy.init(KEY)
    table = np.full((4, 4, 4, 4), 0.5)
    rounds = sample_rounds(200)
    for (card, pile_index, reward), (next_card, *_) in itertools.pairwise(rounds):
        state = call_step(policy, state, encode_card(card), PILES[pile_index], reward)
        target = reward + 0.8 * table[next_card].max()
        table[card][pile_index] += 0.3 * (target - table[card][pile_index])
        scores = call_scores(policy, state, encode_card(next_card))
        np.testing.assert_allclose(scores, table[next_card], 1e-5)


def compute_activations(network, card):
    """Return each layer's input, and then the output values."""
    activations = [np.array(card) - 1.5]
    for weights, bias in network[:-1]:
        activations.append(np.maximum(weights @ activations[-1] + bias, 0))
    output_weights, output_bias = network[-1]
    return [*activations, output_weights @ activations[-1] + output_bias]


def compute_gradients(network, card, pile_index, target):
    *activations, values = compute_activations(network, card)
    error = PILES[pile_index] * (values - target)
    gradients = []
    for (weights, _), activation in zip(network[::-1], activations[::-1], strict=True):
        gradients.insert(0, (np.outer(error, activation), error))
        error = weights.T @ error * (activation > 0)
    return gradients


@pytest.mark.slow
@pytest.mark.parametrize(("discount", "hidden"), [(0.0, (12,)), (0.7, (40, 5))])
def test_dqn_is_adam_on_replayed_rounds_against_a_target_network(x64, discount, hidden):
    policy = DQN(hidden=hidden, discount=discount, buffer=5, batch=3, target_period=4)
    policy = policy.bind(WCST().problem)
    state = policy.init(KEY)
    assert [layer.bias.size for layer in state.network] == [*hidden, 4]
    target = network = [tuple(map(np.asarray, layer)) for layer in state.network]
    first_moment = second_moment = jax.tree.map(np.zeros_like, network)
    rounds = sample_rounds(30)
    for t, (card, pile_index, reward) in enumerate(rounds, start=1):
        state = call_step(policy, state, encode_card(card), PILES[pile_index], reward)
        slots = jax.random.randint(jax.random.fold_in(state.key, t), (3,), 0, min(t, 5), "int32")
        gradient = jax.tree.map(np.zeros_like, network)
        for i in [t - 1 - (t - 1 - slot) % 5 for slot in slots.tolist()]:
            if discount and i == t - 1:
                continue
            replayed_card, replayed_pile, replayed_reward = rounds[i]
            target_value = replayed_reward
            if discount:
                next_card, *_ = rounds[i + 1]
                next_values = compute_activations(target, next_card)[-1]
                target_value = replayed_reward + discount * next_values.max()
            term = compute_gradients(network, replayed_card, replayed_pile, target_value)
            gradient = jax.tree.map(lambda total, term: total + term / 3, gradient, term)
        first_moment = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first_moment, gradient)
        second_moment = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g**2, second_moment, gradient)

        def apply_adam_update(w, m, v, t=t):
            return w - 0.01 * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)

        network = jax.tree.map(apply_adam_update, network, first_moment, second_moment)
        target = target if t % 4 else network
        expected = compute_activations(network, (1, 3, 0))[-1]
        np.testing.assert_allclose(
            call_scores(policy, state, encode_card((1, 3, 0))), expected, atol=1e-7
        )


@pytest.mark.slow
def test_each_seed_has_its_own_3_12_4_network():
    first, second = jax.jit(jax.vmap(DQN().init))(jax.random.split(KEY, 2)).network
    assert (first.weights.shape, second.weights.shape) == ((2, 12, 3), (2, 4, 12))
    assert (first.weights[0] != first.weights[1]).all()


@pytest.mark.slow
@pytest.mark.parametrize("policy", [WCSTRep(), TabularQ(epsilon=1), DQN(epsilon=1)], ids=type)
def test_a_nan_reward_propagates_to_the_next_action(policy):
    policy = policy.bind(WCST().problem)
    state = call_step(policy, policy.init(KEY), encode_card((0, 1, 2)), PILES[3], np.array(np.nan))
    assert jnp.isnan(call_act(policy, state, encode_card((3, 3, 1)), KEY)).all()


def test_invalid_dqn_parameters_are_rejected():
    with pytest.raises(ImpossibleError, match="buffer = 1 cannot hold the next card"):
        DQN(buffer=1, discount=0.5)
    with pytest.raises(InputError, match="hidden = 0 is too small"):
        DQN(hidden=[8, 0])
