"""Lemmas III.1 and III.2: one task costs order d√N, or r√N when the basis is known."""

from _estimates import estimate_exponent, sweep_policies
from _plots import create_panels, plot_mean, plot_reference_slope, save_figure

DIMENSIONS = [4, 8, 16, 32, 64]
TASK_LENGTHS = [1e6, 1e8, 1e10]


def main() -> None:
    single_task = {"tau": 1, "N": TASK_LENGTHS}
    dimension_env = single_task | {"d": DIMENSIONS, "r": 4}
    regret = sweep_policies(dimension_env, "re", "oracle", seeds=4096).regret
    re_by_d = regret.sel(policy="re")
    oracle_by_d = regret.sel(policy="oracle")
    rank_results = sweep_policies(single_task | {"d": 64, "r": DIMENSIONS}, "oracle", seeds=4096)
    oracle_by_r = rank_results.regret.squeeze()
    print(f"re: d {estimate_exponent(re_by_d, 'd')}, N {estimate_exponent(re_by_d, 'N')}")
    print(
        f"oracle: r {estimate_exponent(oracle_by_r, 'r')}, "
        f"N {estimate_exponent(oracle_by_r, 'N')}, d {estimate_exponent(oracle_by_d, 'd')}"
    )

    figure, (left, middle, right) = create_panels(3)
    plot_mean(left, re_by_d.d, re_by_d.sel(N=1e8), "re")
    plot_mean(left, re_by_d.d, oracle_by_d.sel(N=1e8), "oracle")
    plot_reference_slope(left, re_by_d.d, re_by_d.sel(N=1e8, d=64).mean(), 1)
    left.set(xlabel="d", ylabel="regret of one task", title="r = 4, N = 10⁸")
    plot_mean(middle, oracle_by_r.r, oracle_by_r.sel(N=1e8), "oracle")
    plot_reference_slope(middle, oracle_by_r.r, oracle_by_r.sel(N=1e8, r=64).mean(), 1)
    middle.set(xlabel="r", title="d = 64, N = 10⁸")
    plot_mean(right, re_by_d.N, re_by_d.sel(d=64), "re")
    plot_mean(right, re_by_d.N, oracle_by_d.sel(d=64), "oracle")
    plot_reference_slope(right, re_by_d.N, re_by_d.sel(d=64, N=1e10).mean(), 0.5)
    right.set(xlabel="N", title="d = 64, r = 4")
    for ax in figure.axes:
        ax.legend(frameon=False)
    save_figure(figure, "one_task")


if __name__ == "__main__":
    main()
