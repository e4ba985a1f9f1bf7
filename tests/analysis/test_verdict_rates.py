"""How often each verdict is given, over a fixed set of regrets. `pytest -s` prints the rates."""

import itertools

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from repjax.analysis.bootstrap import resample_statistic
from repjax.analysis.bounds import Bound
from repjax.analysis.grid import make_grid
from repjax.analysis.power_laws import fit_constants
from repjax.analysis.verdict import compute_verdict

TWO_TERM_GRID = {"d": [12, 24, 48], "r": [2, 3, 6], "N": [1e4, 1e5, 1e6], "tau": [100, 400, 1600]}
GRIDS = [
    ("N", {"N": [1e4, 1e5, 1e6]}),
    ("N", {"N": np.logspace(4, 12, 5)}),
    ("N", {"N": [1e4, 2e4, 4e4]}),
    ("N", {"N": [1e4, 1e6], "tau": [10, 40, 160]}),
    ("d", {"d": [2, 4, 8]}),
    ("d", {"d": [12, 24, 48]}),
    ("noise", {"noise": [1e-3, 1e-2, 1e-1]}),
    *((axis, TWO_TERM_GRID) for axis in TWO_TERM_GRID),
]
"""The axis along which regret departs from the bound, and the grid."""
SAMPLING = {"none": (0.0, 1, 1), "0.35 %": (0.02, 32, 2), "1.9 %": (0.3, 256, 2)}
"""By a cell's standard error: the relative std of a seed, the seed count and the repeat count."""


def generate_factors(x):
    """Yield the kind of each factor by which regret departs from the bound, and its values."""
    relative = x / x.min()
    yield "exact", 1 + 0 * x
    for k in (0.5, 1, 2):
        yield "logarithm", np.log(x) ** k
    for c, a in itertools.product((0.1, 0.5, 0.9), (0.5, 1, 2)):
        yield "lower-order term", 1 - c * relative**-a
    for p in (0.02, 0.04):
        yield "small power", x**p
    for p in (0.07, 0.1, 0.2, 0.5, 1):
        yield "power", x**p
    for p in (0.1, 0.5):
        yield "power times a decaying factor", x**p * np.log(x)
        yield "power times a decaying factor", x**p * (1 - 0.1 / relative)


def compute_results_verdict(results, formula):
    """Return the verdict and the sides of `fit_scaling`, without its slow fit of free exponents."""
    bound = Bound.from_text(formula, None)
    grid = make_grid(results, bound)
    samples = resample_statistic(grid.observations, 100, 0)
    regrets = np.vstack([grid.observations.mean(axis=1), samples[np.isfinite(samples).all(axis=1)]])
    constants = np.array([fit_constants(grid.terms, row) for row in regrets])
    return compute_verdict(grid, regrets, constants, 2, bound.is_custom)


def collect_verdicts(relative_std, seed_count, repeat_count):
    rng = np.random.default_rng(0)
    for axis, grid in GRIDS:
        results = xr.Dataset(coords=grid | {"seed": np.arange(seed_count)})
        if grid is TWO_TERM_GRID:
            d, r, N, tau = (results[name] for name in grid)
            bound = None
            mean = 2.5 * d * np.sqrt(tau * r * N) + 1.3 * tau * r * np.sqrt(N)
        else:
            bound = f"sqrt({axis})"
            mean = np.sqrt(results[axis])
        x = 1 / results[axis] if axis == "noise" else results[axis]
        for (kind, factor), _ in itertools.product(generate_factors(x), range(repeat_count)):
            draws = rng.normal(1, relative_std, tuple(results.sizes.values()))
            regret = xr.DataArray(draws, dims=tuple(results.sizes)) * mean * factor
            verdict, sides = compute_results_verdict(results.assign(regret=regret), bound)
            yield {"kind": kind, "verdict": verdict, "value_count": x.size, "sides": sides}


@pytest.mark.slow
@pytest.mark.parametrize("standard_error", SAMPLING)
def test_no_power_passes_and_no_decaying_excess_fails(standard_error):
    cases = pd.DataFrame(collect_verdicts(*SAMPLING[standard_error]))
    print(f"\nStandard error: {standard_error}", pd.crosstab(cases.kind, cases.verdict), sep="\n")
    powers = cases[cases.kind == "power"]
    true_bounds = cases[~cases.kind.str.contains("power") & (cases.value_count > 2)]
    # One end of a 95 % interval misses 2.5 % of the time. Without noise nothing may be wrong.
    error_rate = 0 if standard_error == "none" else 0.025
    for is_wrong in powers.verdict == "consistent", true_bounds.verdict == "inconsistent":
        rate_error = (error_rate * (1 - error_rate) / is_wrong.size) ** 0.5
        assert is_wrong.mean() <= error_rate + 4 * rate_error
    assert (powers.verdict == "inconsistent").any()
    assert (true_bounds.verdict == "consistent").any()
