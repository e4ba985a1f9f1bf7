"""Formatting of table entries, to the digits that their uncertainty supports."""

import math

from .scope import RELATIVE_ROUNDING_ERROR

_MIN_FIXED_POINT_MAGNITUDE = 1e-4
"""A smaller number is written with an exponent."""
_MAX_DECIMALS = 12


def format_mean_and_error(mean: float, error: float, sign: str = "") -> str:
    """Format both to the second significant digit of `error`. A negligible `error` is omitted.

    `sign` is "+" to show the sign of a positive `mean`.
    """
    if not error > RELATIVE_ROUNDING_ERROR * abs(mean):
        return f"{mean:{sign},.6g}"
    magnitude = max(abs(mean), error)
    mean_text = format_number(mean, error, magnitude, sign)
    return f"{mean_text} ± {format_number(error, error, magnitude)}"


def format_number(value: float, resolution: float, magnitude: float, sign: str = "") -> str:
    """Format `value` to the second significant digit of `resolution`, and at least to units.

    `magnitude` selects the notation, so that the numbers of one entry share it. Without a positive
    `resolution`, the precision is three significant digits of `magnitude`, or two decimals if more.
    """
    if not 0 < resolution < math.inf:
        resolution = min(magnitude / 10, 0.1) if magnitude > 0 else 0.1
    decimals = 1 - math.floor(math.log10(resolution))
    if not 0 < magnitude < _MIN_FIXED_POINT_MAGNITUDE or not math.isfinite(value):
        return f"{value:{sign},.{min(max(decimals, 0), _MAX_DECIMALS)}f}"
    if value == 0:
        return "0"
    mantissa_decimals = decimals + math.floor(math.log10(abs(value)))
    return f"{value:{sign}.{max(mantissa_decimals, 0)}e}"
