"""The sensitivity of SeqRepL's regret to c1, to its assumed rank, and to the noise distribution."""

from _estimates import estimate_exponent, estimate_ratio, sweep_policies
from _plots import create_panels, plot_mean, save_figure
from matplotlib.axes import Axes

TASK_LENGTH_LABELS = {1e4: "10⁴", 1e8: "10⁸"}


def plot_sensitivity(ax: Axes, parameter: str, values: list[float], default: float) -> None:
    """Vary one `parameter` of SeqRepL, on workload W1 and on W1 with longer tasks."""
    policy = {"name": "seqrepl", parameter: values}
    regret = sweep_policies({"N": list(TASK_LENGTH_LABELS)}, policy, seeds=512).regret
    for N, length_label in TASK_LENGTH_LABELS.items():
        cell_regret = regret.sel(N=N)
        default_regret = cell_regret.isel(policy=values.index(default))
        plot_mean(ax, values, cell_regret / default_regret.mean(), f"N = {length_label}")
        for value, policy_regret in zip(values, cell_regret, strict=True):
            ratio = estimate_ratio(policy_regret, default_regret)
            print(f"{parameter} = {value}, N = {N:.0e}: {ratio} of the regret at {default}")
    for value, policy_regret in zip(values, regret, strict=True):
        print(f"{parameter} = {value}: exponent of N {estimate_exponent(policy_regret, 'N')}")
    ax.set(xlabel=parameter, ylabel=f"regret / regret at {parameter} = {default}")
    ax.legend(frameon=False)


def plot_noise_kinds(ax: Axes) -> None:
    """Compare noise distributions on short tasks, since uniform noise needs the round engine."""
    kinds = ["gaussian", "rademacher", "uniform"]
    env = {"d": 5, "r": 2, "tau": 40, "N": [36, 100, 400, 1600], "noise_kind": kinds}
    regret = sweep_policies(env, "seqrepl", seeds=1024).regret.squeeze()
    gaussian_regret = regret.sel(noise_kind="gaussian")
    for kind in kinds[1:]:
        kind_regret = regret.sel(noise_kind=kind)
        plot_mean(ax, kind_regret.N, kind_regret / gaussian_regret.mean("seed"), kind)
        for N in kind_regret.N.values:
            ratio = estimate_ratio(kind_regret.sel(N=N), gaussian_regret.sel(N=N))
            print(f"{kind}, N = {N}: {ratio} of Gaussian")
    ax.set(xlabel="N", ylabel="regret / regret with Gaussian noise", yscale="linear")
    ax.set_ylim(0.98, 1.02)
    ax.legend(frameon=False)


def main() -> None:
    figure, (left, middle, right) = create_panels(3)
    plot_sensitivity(left, "c1", [0.5, 1, 2, 4, 8], default=2)
    plot_sensitivity(middle, "rank", [2, 3, 4, 6], default=3)
    plot_noise_kinds(right)
    save_figure(figure, "robustness")


if __name__ == "__main__":
    main()
