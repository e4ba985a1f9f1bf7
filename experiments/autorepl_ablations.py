"""Ablations of AutoRepL, compared with the paper's algorithms with tuned lengths."""

from typing import Any

import numpy as np
import xarray as xr
from _estimates import estimate_ratio, sweep_policies
from _plots import create_panels, save_figure

import repjax

W1 = {"name": "switching", "contexts": 1}
W2 = {"name": "switching", "contexts": 4, "N": 2000, "noise": 0.3}
SETTINGS = {
    "W1": (W1, "seqrepl"),
    "W1, N = 500": (W1 | {"N": 500}, "seqrepl"),
    "W1, N = 1000, noise 2": (W1 | {"N": 1000, "noise": 2}, "seqrepl"),
    "W2": (W2, "adarepl"),
    "W2, N = 10⁴, noise 1": (W2 | {"N": 1e4, "noise": 1}, "adarepl"),
    "W2, norm_min 0.5": (W2 | {"norm_min": 0.5}, "adarepl"),
}
VARIANTS = {
    "autorepl": {},
    "no dithering": {"dither": False},
    "no transfer": {"transfer": False},
    "given the basis": {"in_subspace": True},
}
EXPLORE_SCALES = (2.0 ** np.arange(-3.5, 1.1, 0.5)).round(3).tolist()


def compare_variants(name: str, env: dict[str, Any], baseline: str) -> xr.Dataset:
    variants = [
        {"name": "autorepl", "label": label, **parameters} for label, parameters in VARIANTS.items()
    ]
    tuned_baseline = {
        "name": baseline,
        "label": "tuned",
        "explore_scale": EXPLORE_SCALES,
        "tune": True,
    }
    results = sweep_policies(env, *variants, baseline, tuned_baseline, seeds=128)
    print(f"{name}: explore_scale {results.tuned_explore_scale.sel(policy='tuned').item()}")
    for regret in results.regret:
        label = regret.policy.item()
        ratio = estimate_ratio(regret, results.regret.sel(policy=baseline))
        print(f"  {label:16} {regret.mean() / 1000:7.1f} thousand, {ratio} of {baseline}")
    autorepl_results = results.sel(policy="autorepl")
    for diagnostic in ("estimated_rank", "missed_switches", "false_alarms", "detection_delay"):
        print(f"  {diagnostic} {autorepl_results[diagnostic].mean():.2f}")
    return results


def main() -> None:
    results = {name: compare_variants(name, *setting) for name, setting in SETTINGS.items()}
    figure, (left, middle, right) = create_panels(3)
    repjax.report.plot_curves(results["W2"].drop_sel(policy="no transfer"), ax=left)
    for ax, name in ((middle, "W2"), (right, "W1, N = 1000, noise 2")):
        repjax.report.plot_over_tasks(results[name].isel(policy=[0]), "estimated_rank", ax=ax)
        ax.set(title=name, ylim=(0, 4))
    left.set_title("W2")
    for ax in figure.axes:
        ax.get_legend().remove()
    figure.legend(*left.get_legend_handles_labels(), loc="outside upper center", ncols=6)
    save_figure(figure, "autorepl")


if __name__ == "__main__":
    main()
