"""Deep Q-learning, with a replay buffer and a target network."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._config.parameters import contains_tracer
from ..errors import ImpossibleError, format_value
from ..linalg import matmul
from ..protocols import param, when
from .sorting import Card, Pile, QLearner

_MAX_FUSED_WEIGHTS = 128
"""Up to this many weights, a fused sum is faster than a matrix product call for each seed."""


class Layer(NamedTuple):
    weights: Float[Array, "outputs inputs"]
    bias: Float[Array, " outputs"]


class ReplayBuffer(NamedTuple):
    """A ring buffer of the latest rounds. A round's next card is in the following slot."""

    inputs: Float[Array, "buffer 3"]
    pile_indices: Int[Array, " buffer"]
    rewards: Float[Array, " buffer"]


class State(NamedTuple):
    network: list[Layer]
    target_network: list[Layer]
    optimizer_state: optax.OptState
    replay: ReplayBuffer
    round_count: Int[Array, ""]
    key: PRNGKeyArray


class DQN(QLearner):
    """ε-greedy deep Q-learning: a ReLU network takes one Adam step a round on replayed rounds.

    Raises:
        ImpossibleError: If `buffer` is 1 and `discount` is positive. From `bind`, if the
            environment is not card sorting.
    """

    learning_rate: float = param(0.01, doc="Adam's step size", low=0, high=1e3)
    hidden: tuple[int, ...] = param(
        (12,), doc="widths of the hidden layers", low=1, high=4096, static=True
    )
    buffer: int = param(256, doc="replay buffer size, in rounds", low=1, high=10**6, static=True)
    batch: int = param(16, doc="rounds replayed in each step", low=1, high=4096, static=True)
    target_period: int = param(50, doc="rounds between copies to the target network", low=1)

    def __check_init__(self) -> None:
        if self.buffer == 1 and not contains_tracer(self.discount) and self.discount > 0:
            raise ImpossibleError(
                "buffer = 1 cannot hold the next card, which discount = "
                f"{format_value(self.discount)} needs. Use buffer >= 2, or discount = 0."
            )

    def init(self, key: PRNGKeyArray) -> State:
        layer_sizes = list(itertools.pairwise((3, *self.hidden, 4)))
        replay_key, *layer_keys = jax.random.split(key, 1 + len(layer_sizes))
        network = [
            _init_layer(layer_key, input_size, output_size)
            for layer_key, (input_size, output_size) in zip(layer_keys, layer_sizes, strict=True)
        ]
        replay = ReplayBuffer(
            inputs=jnp.zeros((self.buffer, 3)),
            pile_indices=jnp.zeros(self.buffer, "int32"),
            rewards=jnp.zeros(self.buffer),
        )
        return State(
            network=network,
            target_network=network,
            optimizer_state=optax.adam(self.learning_rate).init(network),
            replay=replay,
            round_count=jnp.int32(0),
            key=replay_key,
        )

    def scores(self, state: State, card: Card) -> Float[Array, " 4"]:
        return _apply_network(state.network, _encode_card(card)[None])[0]

    def step(
        self, state: State, observation: Card, action: Pile, reward: Float[Array, ""]
    ) -> State:
        newest_slot = state.round_count % self.buffer
        round_count = state.round_count + 1
        entry = ReplayBuffer(_encode_card(observation), jnp.argmax(action).astype("int32"), reward)
        replay = jax.tree.map(
            lambda buffer, value: buffer.at[newest_slot].set(value), state.replay, entry
        )
        key = jax.random.fold_in(state.key, round_count)
        filled_count = jnp.minimum(round_count, self.buffer)
        slots = jax.random.randint(key, (self.batch,), 0, filled_count, "int32")

        def add_next_values(rewards: Float[Array, " batch"]) -> Float[Array, " batch"]:
            next_inputs = replay.inputs[(slots + 1) % self.buffer]
            next_values = _apply_network(state.target_network, next_inputs).max(axis=1)
            return rewards + self.discount * next_values

        targets = when(self.discount > 0, add_next_values, replay.rewards[slots])
        # The newest round has no next card yet, which matters only with a discount.
        is_valid = (slots != newest_slot) | (self.discount == 0)

        def compute_loss(network: list[Layer]) -> Float[Array, ""]:
            values = _apply_network(network, replay.inputs[slots])
            played_values = jnp.sum(values * jax.nn.one_hot(replay.pile_indices[slots], 4), axis=1)
            return jnp.mean(jnp.where(is_valid, optax.l2_loss(played_values, targets), 0))

        optimizer = optax.adam(self.learning_rate)
        gradients = jax.grad(compute_loss)(state.network)
        updates, optimizer_state = optimizer.update(gradients, state.optimizer_state)
        network = optax.apply_updates(state.network, updates)
        is_copy_due = round_count % self.target_period == 0
        target_network = jax.tree.map(
            lambda new, old: jnp.where(is_copy_due, new, old), network, state.target_network
        )
        return State(network, target_network, optimizer_state, replay, round_count, state.key)


def _init_layer(key: PRNGKeyArray, input_size: int, output_size: int) -> Layer:
    weights = jax.random.uniform(key, (output_size, input_size), minval=-1) / input_size**0.5
    return Layer(weights, bias=jnp.zeros(output_size))


def _encode_card(card: Card) -> Float[Array, " 3"]:
    """Return the shape, number and colour as values from 1 to 4, minus their mean."""
    return jnp.sum(card.T * jnp.arange(1.0, 5.0), axis=1) - 2.5


def _apply_network(
    network: list[Layer], inputs: Float[Array, "batch 3"]
) -> Float[Array, "batch 4"]:
    *hidden_layers, output_layer = network
    for layer in hidden_layers:
        inputs = jax.nn.relu(_apply_layer(layer, inputs))
    return _apply_layer(output_layer, inputs)


def _apply_layer(
    layer: Layer, inputs: Float[Array, "batch inputs"]
) -> Float[Array, "batch outputs"]:
    if layer.weights.size > _MAX_FUSED_WEIGHTS:
        return matmul(inputs, layer.weights.T) + layer.bias
    return jnp.sum(inputs[:, :, None] * layer.weights.T, axis=1) + layer.bias
