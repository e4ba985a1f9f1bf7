"""Run a `vmap`ped function with every array's axes reversed, so that the seeds come last.

`vmap` puts the seeds first, so XLA vectorises along d, and every sum across d is a horizontal one.
With the seeds last, a vector holds 8 or 16 of them and every sum is vertical. JAX has no setting
for that: `in_axes=-1` and layout constraints change nothing inside a loop.

Values change only by rounding. A rule applies only if it handles every parameter of its equation.
Any other equation runs unchanged, between transposes, and a program with a value that cannot be
transposed runs untransformed. The result is for compiling for a CPU: rules of differentiation and
batching are dropped. `buffers.py` has the one kind of array that is not transposed.
"""

from .inspection import has_large_scatter
from .interpreter import move_seeds_last

__all__ = ["has_large_scatter", "move_seeds_last"]
