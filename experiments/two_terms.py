"""Theorem III.5: each term where it dominates, their crossover, and the gain over RE."""

import numpy as np
from _estimates import bootstrap_statistic, estimate_exponent, estimate_ratio, sweep_policies
from _plots import create_panels, plot_mean, save_figure
from matplotlib.axes import Axes

from repjax.analysis import bound

GRIDS = {
    "d√(τrN)": {"d": [128, 256], "r": [2, 4], "N": [1e8, 1e10], "tau": [100, 200, 400]},
    "τr√N": {"d": [8, 16], "r": [2, 4], "N": [1e8, 1e10], "tau": [25_000, 50_000, 100_000]},
}


def print_dominant_exponents() -> None:
    for term, grid in GRIDS.items():
        results = sweep_policies(grid, "seqrepl", seeds=32).squeeze()
        exponents = [
            f"{parameter} {estimate_exponent(results.regret, parameter)}" for parameter in grid
        ]
        print(f"{term}:", ", ".join(exponents))
        # RE explores with the first term's d√(τrN), and RT with the second's τr√N.
        re_tasks = np.minimum(2 * results.r * results.refits.mean("seed"), results.tau)
        re_directions = re_tasks * results.d
        rt_directions = (results.tau - re_tasks) * results.r
        re_fraction = re_directions / (re_directions + rt_directions)
        print(f"  RE's share of the exploring: {re_fraction.min():.0%} to {re_fraction.max():.0%}")


def plot_local_exponents(ax: Axes) -> None:
    taus = 100 * 4 ** np.arange(7)
    for d in (8, 16):
        env = {"d": d, "r": 2, "N": 1e8, "tau": taus.tolist()}
        regret = sweep_policies(env, "seqrepl", seeds=32).regret
        slopes = [
            estimate_exponent(regret.isel(tau=[i, i + 1]), "tau") for i in range(taus.size - 1)
        ]
        print(f"local exponent of τ at d = {d}:", ", ".join(map(str, slopes)))
        ax.semilogx(2 * taus[:-1], [slope.value for slope in slopes], "o-", label=f"d = {d}")
    ax.set(xlabel="tasks τ", ylabel="local exponent of τ", ylim=(0.5, 1), title="r = 2, N = 10⁸")
    ax.legend(frameon=False)


def plot_gain_over_re(ax: Axes) -> None:
    for r in (4, 16):
        env = {"d": 64, "r": r, "N": 1e8, "tau": (2 ** np.arange(2, 13)).tolist()}
        seqrepl_regret, re_regret = sweep_policies(env, "seqrepl", "re", seeds=64).regret
        plot_mean(ax, seqrepl_regret.tau, seqrepl_regret / re_regret.mean("seed"), f"r = {r}")
        ax.axvline(r**2, color=ax.lines[-1].get_color(), ls=":")
        for tau in sorted({2 * r, 4 * r, r**2, 4096}):
            ratio = estimate_ratio(seqrepl_regret.sel(tau=tau), re_regret.sel(tau=tau))
            print(f"r = {r}, τ = {tau}: seqrepl / re {ratio}")
        regret_over_bound = seqrepl_regret / bound(64, r, 1e8, seqrepl_regret.tau)
        max_ratio = bootstrap_statistic(np.max, regret_over_bound[seqrepl_regret.tau <= r**2])
        print(f"  largest regret / bound up to r²: {max_ratio}")
    ax.set(xlabel="tasks τ (dotted: r²)", ylabel="seqrepl / re", title="d = 64, N = 10⁸")
    ax.legend(frameon=False)


def main() -> None:
    print_dominant_exponents()
    figure, (left, right) = create_panels(2)
    plot_local_exponents(left)
    plot_gain_over_re(right)
    save_figure(figure, "two_terms")


if __name__ == "__main__":
    main()
