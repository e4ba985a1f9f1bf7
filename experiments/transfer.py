"""A comparison of all transfer methods, and the exponents of Thompson sampling under `cycles`.

Name settings, or `exponents`, to run only those. The figure needs all the settings.
"""

import sys

import numpy as np
import pandas as pd
from _plots import save_figure
from matplotlib.figure import Figure

import repjax
from repjax.envs import Arms, Gaussian, Subspace, Switching
from repjax.policies import BRESS, RE, AutoRepL, LinTS, LinUCB, SeqRepL
from repjax.priors import Hierarchical, Learned
from repjax.report import style

SETTINGS = {
    "W1": Subspace(),
    "W2": Switching(N=2000, noise=0.3),
    "W3": Arms(d=20, r=3, K=10, fresh=True, N=200, tau=100, noise=0.5),
    "W4": Gaussian(d=8, K=20, fresh=True, N=200, tau=20),
    "late": Subspace(reveal_at=(0, 100, 250)),
    "r = d": Subspace(d=8, r=8),
    "off": Subspace(N=1e6, off_subspace=0.05),
}
PHASED_POLICIES = {"re": RE(), "seqrepl": SeqRepL(), "bress": BRESS(), "autorepl": AutoRepL()}


def make_policies(name: str) -> dict[str, tuple[repjax.protocols.Policy, int]]:
    """Return each policy of the setting `name` with its seed count, by label."""
    has_fresh_arms = SETTINGS[name].problem.fresh
    priors = {
        "isotropic": "isotropic",
        "cycles": "cycles",
        "hierarchical": "hierarchical",
        "hierarchical, sampled": Hierarchical(sampled=True),
        "learned": "learned",
        "learned, pace 10": Learned(pace=10),
        "tracking": "tracking",
        "told": "told",
    }
    policies = {}
    if not has_fresh_arms:
        policies = {label: (policy, 256) for label, policy in PHASED_POLICIES.items()}
    seed_counts = {"W2": (64, 0), "W3": (64, 64), "W4": (128, 128)}.get(name, (64, 0))
    for policy_class, seed_count in zip((LinTS, LinUCB), seed_counts, strict=True):
        if seed_count == 0:
            continue
        for label, prior in priors.items():
            policy = policy_class(prior=prior, lazy=0 if has_fresh_arms else 0.3)
            policies[f"{policy_class.__name__.lower()}: {label}"] = policy, seed_count
    return policies


def compare_policies(name: str) -> pd.DataFrame:
    rows = {}
    for label, (policy, seed_count) in make_policies(name).items():
        regret = repjax.simulate(policy, SETTINGS[name], seeds=seed_count).regret.values
        mean = regret.mean()
        standard_error = regret.std(ddof=1) / seed_count**0.5
        rows[label] = mean, standard_error
        print(f"{name:6}{label:32}{mean:14,.0f} ± {standard_error:,.0f}", flush=True)
    return pd.DataFrame(rows, index=["mean", "error"]).T


def print_exponents() -> None:
    grid = {"d": [12, 24, 48], "r": [2, 3, 6], "N": [1e4, 1e5, 1e6], "tau": [100, 400, 1600]}
    policy = {"name": "lints", "lazy": 1, "prior": "cycles"}
    results = repjax.run_sweep({"seeds": 4, "env": {"name": "subspace", **grid}, "policy": policy})
    print(repjax.fit_scaling(results, "lints"))


def main() -> None:
    repjax.cache_programs()
    names = sys.argv[1:] or [*SETTINGS, "exponents"]
    tables = {name: compare_policies(name) for name in SETTINGS if name in names}
    if len(tables) == len(SETTINGS):
        plot_comparison(tables)
    if "exponents" in names:
        print_exponents()


def plot_comparison(tables: dict[str, pd.DataFrame]) -> None:
    labels = tables["W1"].index
    figure = Figure(figsize=(9.6, 4.2), layout="constrained")
    for ax, name in zip(figure.subplots(1, len(tables), sharey=True), tables, strict=True):
        baseline_mean = tables[name].loc["lints: isotropic", "mean"]
        table = tables[name].reindex(labels) / baseline_mean
        color_indices = [("lints" in label) + 2 * ("linucb" in label) for label in labels]
        colors = [style.get_color(index) for index in color_indices]
        row_positions = np.arange(len(labels))
        style.prepare_axes(ax).barh(
            row_positions, table["mean"], xerr=style.Z_SCORE_95 * table.error, color=colors
        )
        ax.axvline(1, color="k", lw=0.8)
        ax.set(title=name, xlim=(0, 2), ylim=(len(labels) - 0.4, -0.6))
        ax.set_yticks(row_positions, labels)
    figure.supxlabel("mean regret over that of lints: isotropic (cut at 2)", fontsize="medium")
    save_figure(figure, "transfer")


if __name__ == "__main__":
    main()
