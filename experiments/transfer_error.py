"""Theorem III.3: RT costs O(r√N + Nε²), and beats RE while ε is below about √d / N^¼."""

import numpy as np
import xarray as xr
from _estimates import bootstrap_statistic, estimate_exponent, sweep_policies
from _plots import create_panels, plot_mean, save_figure

BASIS_ERRORS = np.geomspace(0.001, 1.0, 19)
GRID = {"d": [10, 20, 40], "r": 3, "N": [1e6, 1e8, 1e10], "tau": 16}


def interpolate_crossover(means: np.ndarray) -> float:
    """Return the ε at which RT's regret equals RE's, `means[-1]`. Regret is linear in ε²."""
    return np.interp(means[-1], means[:-1], BASIS_ERRORS**2) ** 0.5


def main() -> None:
    rt_policies = {"name": "rt", "eps": BASIS_ERRORS.tolist()}
    regret = sweep_policies(GRID, rt_policies, "re", "oracle", seeds=512).regret / GRID["tau"]
    rt_regret = regret.isel(policy=slice(BASIS_ERRORS.size))
    re_regret = regret.sel(policy="re")
    excess_regret = (rt_regret - regret.sel(policy="oracle")).sel(N=1e10, d=20)
    exponent = estimate_exponent(excess_regret, "policy", BASIS_ERRORS)
    print(f"regret above the oracle's: ε {exponent}")
    scaled_excess = bootstrap_statistic(float, excess_regret.isel(policy=12) / (1e10 * 0.01))
    print(f"  over Nε², at ε = 0.1: {scaled_excess}")

    figure, (left, right) = create_panels(2)
    for N, length_label in zip(GRID["N"], ("10⁶", "10⁸", "10¹⁰"), strict=True):
        relative_regret = (rt_regret / re_regret.mean("seed")).sel(d=20, N=N)
        plot_mean(left, BASIS_ERRORS, relative_regret, f"N = {length_label}")
        crossovers: list[float] = []
        for d in GRID["d"]:
            cell_regret: xr.DataArray = regret.sel(d=d, N=N).drop_sel(policy="oracle")
            crossover = bootstrap_statistic(interpolate_crossover, cell_regret)
            predicted = d**0.5 / N**0.25
            formatted_ratios = " ".join(f"{value / predicted:.2f}" for value in crossover)
            print(
                f"d = {d}, N = {N:.0e}: crossover {crossover.value:.4f}; "
                f"over √d/N^¼ (95 %): {formatted_ratios}"
            )
            crossovers.append(crossover.value)
        color = left.lines[-1].get_color()
        right.loglog(np.sqrt(GRID["d"]) / N**0.25, crossovers, "o", color=color)
    left.axhline(1, color="k", lw=0.8)
    left.set(xlabel="basis error ε", ylabel="regret of rt / regret of re", title="d = 20, r = 3")
    left.legend(frameon=False)
    right.axline((0.01, 0.01), (0.1, 0.1), color="k", ls="--", lw=1, label="equal")
    right.set(xlabel="√d / N^¼", ylabel="ε at which rt meets re", title="d = 10, 20, 40")
    right.legend(frameon=False)
    save_figure(figure, "transfer_error")


if __name__ == "__main__":
    main()
