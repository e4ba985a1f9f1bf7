"""An undirected graph that supports edge removal, stored as an adjacency matrix of packed bits."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int, PRNGKeyArray, UInt32

from .._xla.eager import jit_if_eager
from .._xla.rows import take_row

NodeMask = Bool[Array, " n"]


class _SearchCarry(NamedTuple):
    """The nodes that a breadth-first search has visited after its last two steps."""

    visited: NodeMask
    previously_visited: NodeMask


class _SamplingCarry(NamedTuple):
    next_key: PRNGKeyArray
    graph: "Graph"


class Graph(NamedTuple):
    adjacency_bits: UInt32[Array, "n/32 n"]
    """Column j has a set bit for each neighbour of node j, with 32 bits in a word."""

    @classmethod
    def sample_connected(
        cls, key: PRNGKeyArray, node_count: int, edge_probability: float
    ) -> "Graph":
        """Sample an Erdős–Rényi graph conditional on being connected, by rejection."""
        nodes = jnp.arange(node_count, dtype="int32")

        def sample_graph(key: PRNGKeyArray) -> _SamplingCarry:
            def sample_edge(i: Array, j: Array) -> Bool[Array, ""]:
                node_key = jax.random.fold_in(key, jnp.minimum(i, j))
                edge_key = jax.random.fold_in(node_key, jnp.maximum(i, j))
                return jax.random.uniform(edge_key) < edge_probability

            def sample_column(j: Array) -> UInt32[Array, " n/32"]:
                return _pack_bits(jax.vmap(sample_edge, (0, None))(nodes, j))

            columns = lax.map(sample_column, nodes)
            return _SamplingCarry(jax.random.fold_in(key, node_count), cls(columns.T))

        def is_disconnected(carry: _SamplingCarry) -> Bool[Array, ""]:
            return ~carry.graph.find_component(nodes[0]).all()

        if edge_probability >= 1:
            return cls(jnp.tile(_pack_bits(nodes >= 0)[:, None], node_count))
        return lax.while_loop(
            is_disconnected, lambda carry: sample_graph(carry.next_key), sample_graph(key)
        ).graph

    def get_neighbours(self, node: Int[Array, ""]) -> NodeMask:
        words = take_row(self.adjacency_bits, node // 32)
        return (words >> jnp.uint32(node % 32)) & 1 == 1

    def remove_edges(self, node: Int[Array, ""], other_nodes: NodeMask) -> "Graph":
        """Return the graph without the edges between `node` and `other_nodes`."""
        is_node = jnp.arange(other_nodes.size, dtype="int32") == node
        row_bits = jnp.where(other_nodes, _pack_bits(is_node)[:, None], 0)
        column_bits = jnp.where(is_node, _pack_bits(other_nodes)[:, None], 0)
        return Graph(self.adjacency_bits & ~(row_bits | column_bits))

    @jit_if_eager()
    def find_component(self, node: Int[Array, ""], targets: NodeMask | bool = True) -> NodeMask:
        """Return the connected component of `node`, or a subset that contains all `targets`."""

        def should_continue(carry: _SearchCarry) -> Bool[Array, ""]:
            has_grown = jnp.any(carry.visited != carry.previously_visited)
            return has_grown & jnp.any(targets & ~carry.visited)

        def visit_neighbours(carry: _SearchCarry) -> _SearchCarry:
            edges_to_visited = self.adjacency_bits & _pack_bits(carry.visited)[:, None]
            return _SearchCarry(carry.visited | (edges_to_visited.max(axis=0) > 0), carry.visited)

        is_node = jnp.arange(self.adjacency_bits.shape[1], dtype="int32") == node
        initial_carry = _SearchCarry(is_node | self.get_neighbours(node), is_node)
        return lax.while_loop(should_continue, visit_neighbours, initial_carry).visited


def _pack_bits(mask: NodeMask) -> UInt32[Array, " n/32"]:
    bits = jnp.pad(mask, (0, -mask.size % 32)).reshape(-1, 32).astype("uint32")
    return jnp.sum(bits << jnp.arange(32, dtype="uint32"), axis=1, dtype="uint32")
