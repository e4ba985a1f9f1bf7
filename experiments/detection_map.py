"""Where AdaRepL beats RE: over noise, the angle between contexts and their length."""

import numpy as np
import xarray as xr
from _plots import save_figure
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

import repjax

DETECTORS = ["calibrated", "as printed"]
SPEC = {
    "seeds": 128,
    "env": {
        "name": "switching",
        "N": 2000,
        "noise": [0.1, 0.3, 0.6, 1.0],
        "kappa": [0.1, 0.3, 0.6, 1.0],
        "tau": [10, 40, 400],
    },
    "policy": [
        {"name": "adarepl", "label": "calibrated"},
        {"name": "adarepl", "label": "as printed", "repeats": 1, "xi": 2},
        {"name": "re"},
    ],
}


def plot_ratio_heatmap(ax: Axes, ratio: xr.DataArray, is_inconclusive: xr.DataArray) -> AxesImage:
    image = ax.imshow(ratio, cmap="RdBu_r", norm=LogNorm(1 / 4, 4), origin="lower", aspect="auto")
    for (row_index, column_index), value in np.ndenumerate(ratio.values):
        text = f"{value:.2f}" + "?" * int(is_inconclusive[row_index, column_index])
        is_dark = abs(np.log(value)) > 0.8
        ax.text(
            column_index,
            row_index,
            text,
            ha="center",
            va="center",
            color="w" if is_dark else "k",
            fontsize=9,
        )
    ax.set_xticks(range(ratio.kappa.size), ratio.kappa.values)
    ax.set_yticks(range(ratio.noise.size), ratio.noise.values)
    return image


def print_false_alarms() -> None:
    """Print the alarm rate within one context, where every alarm is false."""
    for noise in SPEC["env"]["noise"]:
        env = repjax.envs.Switching(N=2000, noise=noise, contexts=1)
        results = repjax.simulate(repjax.policies.AdaRepL(), env, seeds=4096)
        rates = (results.flagged_tasks / results.probed_tasks).values
        standard_error = rates.std(ddof=1) / np.sqrt(rates.size)
        print(
            f"noise {noise}: {rates.mean():.3%} ± {standard_error:.3%} "
            "of the probed tasks raise an alarm"
        )


def main() -> None:
    print_false_alarms()
    results = repjax.run_sweep(SPEC)
    mean = results.regret.mean("seed")
    figure = Figure(figsize=(9.6, 5), layout="constrained")
    axes = figure.subplots(2, results.tau.size, sharex=True, sharey=True)
    for row_axes, detector in zip(axes, DETECTORS, strict=True):
        ratio = mean.sel(policy=detector) / mean.sel(policy="re")
        difference = repjax.analysis.paired_difference(results, detector, "re")
        is_inconclusive = (difference.low < 0) & (difference.high > 0)
        win_count = int((difference.high < 0).sum())
        print(f"{detector}: beats re in {win_count} of the {ratio.size} cells")
        for ax, tau in zip(row_axes, results.tau.values, strict=True):
            image = plot_ratio_heatmap(ax, ratio.sel(tau=tau), is_inconclusive.sel(tau=tau))
            ax.set(title=f"{detector}, τ = {tau}", xlabel="κ", ylabel="noise σ")
            ax.label_outer()
    colorbar = figure.colorbar(
        image, ax=axes, label="regret of adarepl / regret of re", extend="both"
    )
    colorbar.set_ticks([0.25, 0.5, 1, 2, 4], labels=["¼", "½", "1", "2", "4"])
    colorbar.minorticks_off()
    save_figure(figure, "detection_map")


if __name__ == "__main__":
    main()
