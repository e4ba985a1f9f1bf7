"""A point estimate with its bootstrap interval, and how it is formatted."""

import math
from typing import NamedTuple

import numpy as np

from .bootstrap import FloatArray, compute_percentile_interval


class Estimate(NamedTuple):
    """A point estimate with its 95 % bootstrap interval, which is NaN if there was only one seed.

    Args:
        value: The point estimate.
        low: The lower endpoint of the interval.
        high: The upper endpoint of the interval.

    Examples:
        >>> from repjax.analysis import Estimate
        >>> print(Estimate(2.52, 2.5, 2.54))
        2.520 [2.500, 2.540]
    """

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        """Show three decimals, or as many more as are needed to distinguish the endpoints."""
        return self._format_decimals(max_decimals=99)

    def _format_as_exponent(self) -> str:
        """An exponent has no unit, so its fifth decimal is rounding noise at any magnitude."""
        if any(abs(number) >= 0.005 for number in self):
            return self._format_decimals(max_decimals=4)
        return "0.00"

    def _format_decimals(self, max_decimals: int) -> str:
        width = self.high - self.low
        magnitude = abs(self.value)
        if width > 1e-12:
            decimals = max(3, -math.floor(math.log10(width)))
        elif 1e-12 < magnitude < 5e-4:
            decimals = 2 - math.floor(math.log10(magnitude))
        else:
            decimals = 3
        decimals = min(decimals, max_decimals)
        value, low, high = (f"{number:z.{decimals}f}" for number in self)
        return value if math.isnan(width) else f"{value} [{low}, {high}]"


def make_estimates(statistics: FloatArray) -> list[Estimate]:
    """Return an estimate for each column of `statistics` [1 + resamples, columns].

    The first row has the point estimates, and the other rows their bootstrap samples.
    """
    values = statistics[0]
    samples = statistics[1:]
    lows, highs = (
        compute_percentile_interval(samples) if len(samples) else np.full((2, values.size), np.nan)
    )
    return [
        Estimate(float(value), float(low), float(high))
        for value, low, high in zip(values, lows, highs, strict=True)
    ]
