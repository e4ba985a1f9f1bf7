"""The elliptic potential lemma, and the steps from it to LinUCB's regret bound."""

import pandas as pd
import xarray as xr
from _estimates import bootstrap_statistic, estimate_exponent
from _plots import create_panels, plot_mean, plot_reference_slope, save_figure

import repjax

DIMENSIONS = [3, 6, 12]
ROUNDS = [250, 1000, 4000]


def record_trace(d: int) -> xr.Dataset:
    env = repjax.envs.Subspace(d=d, r=d, N=ROUNDS[-1], tau=1)
    return repjax.analysis.trace_linucb(repjax.policies.LinUCB(), env, seeds=64)


def main() -> None:
    traces = [record_trace(d) for d in DIMENSIONS]
    trace = xr.concat(traces, pd.Index(DIMENSIONS, name="d"))
    potential_ratio = trace.potential / trace.log_det
    regret_ratio = (trace.regret / (2 * trace.bonus)).where(trace.covered)
    bonus_sums = trace.bonus.cumsum("round").sel(round=ROUNDS)
    print(f"potential / log det: at most {potential_ratio.max():.3f}")
    final_ratio = bootstrap_statistic(float, potential_ratio.isel(round=-1).mean("d"))
    print(f"  at the end {final_ratio}")
    print(f"θ stays in the set in {trace.covered.all('round').mean():.1%} of the runs")
    print(f"regret / (2·bonus) while it does: at most {regret_ratio.max():.3f}")
    d_exponent = estimate_exponent(bonus_sums, "d")
    round_exponent = estimate_exponent(bonus_sums, "round")
    print(f"sum of bonuses: d {d_exponent}, T {round_exponent}")

    figure, (left, middle, right) = create_panels(3)
    for d in DIMENSIONS:
        left.semilogx(trace["round"], potential_ratio.sel(d=d).max("seed"), label=f"d = {d}")
        middle.semilogx(trace["round"], regret_ratio.sel(d=d).max("seed"), lw=0.6)
        plot_mean(right, ROUNDS, bonus_sums.sel(d=d))
    plot_reference_slope(right, ROUNDS, bonus_sums[-1, :, -1].mean(), 0.5)
    left.set(xlabel="round", ylabel="potential / log det, worst seed", ylim=(0, 1.02))
    middle.set(xlabel="round", ylabel="regret / (2·bonus), worst seed", ylim=(0, 1.02))
    right.set(xlabel="rounds T", ylabel="sum of bonuses")
    for ax in (left, right):
        ax.legend(frameon=False)
    save_figure(figure, "optimism")


if __name__ == "__main__":
    main()
