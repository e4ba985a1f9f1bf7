"""The proof of Theorem III.5: after cycle n, ‖B̂ᵀB⊥‖_F = Õ((d/ν) / √(nLd√N))."""

import numpy as np
import xarray as xr
from _estimates import estimate_exponent, sweep_policies
from _plots import create_panels, plot_mean, plot_reference_slope, save_figure

import repjax

BASE_ENV = {"d": 20, "r": 3, "N": 1e8, "tau": 912}
CYCLES = np.array([2, 4, 8, 16, 32])
CONDITIONS = [1, 4, 16, 64, 256]


def simulate_errors(**axis: list[float]) -> xr.DataArray:
    return sweep_policies(BASE_ENV | axis, "seqrepl", seeds=256).subspace_error.squeeze()


def compute_nu(condition: float) -> float:
    """Return the median over seeds of the smallest σ_r(WWᵀ) in any window of L tasks."""
    env = repjax.envs.Subspace(**BASE_ENV, condition=condition)
    return float(repjax.analysis.task_diversity(env).min("task").median())


def main() -> None:
    # Cycle n has (n + 1)L tasks. BASE_ENV ends with the 16th.
    cycle_ends = 6 * CYCLES * (CYCLES + 3) // 2
    errors_by_nu = simulate_errors(condition=CONDITIONS).sortby("condition", ascending=False)
    series = {
        "cycle n": (simulate_errors(tau=cycle_ends.tolist()), CYCLES, -0.5),
        "d": (simulate_errors(d=[10, 20, 40, 80]), [10, 20, 40, 80], 0.5),
        "N": (simulate_errors(N=[1e4, 1e6, 1e8, 1e10]), [1e4, 1e6, 1e8, 1e10], -0.25),
        "ν": (
            errors_by_nu,
            [compute_nu(condition) for condition in errors_by_nu.condition.values],
            -1,
        ),
    }
    figure, axes = create_panels(4)
    for ax, (name, (errors, x, predicted_exponent)) in zip(axes, series.items(), strict=True):
        exponent = estimate_exponent(errors, errors.dims[0], x)
        print(f"{name}: {exponent}, predicted {predicted_exponent}; at {x}")
        plot_mean(ax, x, errors)
        plot_reference_slope(ax, x, errors[-1].mean(), predicted_exponent)
        ax.set_xlabel(name)
        ax.legend(frameon=False)
    axes[-1].set_xscale("log")  # Restores the default ticks.
    axes[0].set_ylabel("subspace error")
    save_figure(figure, "subspace_error")


if __name__ == "__main__":
    main()
