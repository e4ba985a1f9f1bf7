"""Gridworlds, from text layouts."""

from collections.abc import Sequence
from itertools import product

import numpy as np
from jax.typing import ArrayLike

from ..errors import InputError, format_value
from .inputs import as_scalar
from .mdp import TabularMDP

_MOVES = ((0, -1), (0, 1), (-1, 0), (1, 0))
_LEGEND = '"." (floor), "#" (wall), "S" (start), "G" (goal), "K" (key) and "D" (door)'


def gridworld(
    layout: str | Sequence[str] = ("S...", "....", "....", "...G"), *, slip: ArrayLike = 0.0
) -> TabularMDP:
    """Build the MDP of an agent that moves on a grid.

    Actions 0 to 3 move left, right, up and down. The initial state is uniform over the cells S.
    Walls # and the boundary block a move, and so does a door D until the agent has visited a key K.
    A goal G is absorbing, with reward 1 for each step on it. Differentiable in `slip`.

    Args:
        layout: The rows of the grid, as a list of strings or as one whitespace-separated string.
            An empty cell is ".".
        slip: The probability that a uniformly random action replaces the chosen one, a scalar.
            May be traced.

    Returns:
        An MDP with 4 actions and rows·columns states, or twice as many if the layout has a key. The
        state is row·columns + column, plus rows·columns once the agent has the key.

    Raises:
        InputError: If `slip` is outside [0, 1], or `layout` has rows of unequal length, an unknown
            character, no S, no G, or a D without a K.
    """
    cells = _parse_layout(layout)
    slip = as_scalar("slip", slip, 0, 1)
    row_count, column_count = cells.shape
    layer_count = 1 + int(np.any(cells == "K"))
    state_shape = (layer_count, row_count, column_count)
    transitions = np.zeros((*state_shape, len(_MOVES), *state_shape))
    for (has_key, row, column), action in product(np.ndindex(state_shape), range(len(_MOVES))):
        row_offset, column_offset = _MOVES[action]
        next_cell = (row + row_offset, column + column_offset)
        obstacles = ["#"] if has_key else ["#", "D"]
        is_inside = 0 <= next_cell[0] < row_count and 0 <= next_cell[1] < column_count
        if not is_inside or cells[next_cell] in obstacles or cells[row, column] in ("G", "#"):
            next_cell = (row, column)
        next_has_key = int(has_key or cells[next_cell] == "K")
        transitions[has_key, row, column, action, next_has_key, *next_cell] = 1
    S = layer_count * cells.size
    P = transitions.reshape(S, len(_MOVES), S)
    cell_types = np.tile(cells.ravel(), layer_count)
    is_start = (cell_types == "S") & (np.arange(S) < cells.size)
    return TabularMDP(
        P=(1 - slip) * P + slip * P.mean(axis=1, keepdims=True),
        R=np.repeat(cell_types[:, None] == "G", len(_MOVES), axis=1),
        start=is_start / is_start.sum(),
    )


def key_and_door(*, slip: ArrayLike = 0.0) -> TabularMDP:
    """Build a `gridworld` whose goal is behind a door. Its key needs a detour and has no reward.

        ..S#.G
        ...D..
        ...#..
        K..#..

    Differentiable in `slip`.

    Args:
        slip: The probability that a uniformly random action replaces the chosen one, a scalar.
            May be traced.

    Returns:
        An MDP with 48 states and 4 actions.

    Raises:
        InputError: If `slip` is outside [0, 1].
    """
    return gridworld(("..S#.G", "...D..", "...#..", "K..#.."), slip=slip)


def _parse_layout(layout: str | Sequence[str]) -> np.ndarray:
    rows = layout.split() if isinstance(layout, str) else layout
    if not isinstance(rows, list | tuple) or not all(isinstance(row, str) for row in rows):
        raise InputError(
            f'layout = {format_value(layout)} must be rows of text, such as ["S.", ".G"].'
        )
    for row_index, row in enumerate(rows):
        if len(row) != len(rows[0]):
            raise InputError(
                f"layout has {len(row)} cells in row {row_index}, but {len(rows[0])} in row 0. "
                "Make them equal."
            )
        if unknown_cells := sorted(set(row) - set(".#SGKD")):
            raise InputError(
                f"layout has {format_value(unknown_cells[0])} in row {row_index}. Use {_LEGEND}."
            )
    text = "".join(rows)
    required_cells = "SGK" if "D" in text else "SG"
    for required_cell in required_cells:
        if required_cell not in text:
            raise InputError(
                f"layout has no {format_value(required_cell)}. Add one; the cells are {_LEGEND}."
            )
    return np.array([list(row) for row in rows])
