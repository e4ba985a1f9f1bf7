"""How does RAGE's sample count grow with d, when it is told the basis and when it is not?"""

import numpy as np
from _estimates import sweep_policies
from _plots import create_panels, save_figure

import repjax
from repjax.report import plot_regret, style

ENV = {"name": "arms", "d": [4, 8, 16, 32], "r": 2, "K": 64, "N": 1e12}
POLICIES = [
    {"name": "rage", "label": "not told"},
    {"name": "rage", "in_subspace": True, "label": "told"},
]
QUANTILES = [0.5, 0.9]
"""A gap can be arbitrarily small, so the sample count has no finite mean."""


def main() -> None:
    metrics = ["sample_count", "identification_error"]
    results = sweep_policies(ENV, *POLICIES, seeds=512, metrics=metrics)
    figure, axes = create_panels(len(QUANTILES))
    for quantile, ax in zip(QUANTILES, axes, strict=True):
        print(results.sample_count.quantile(quantile, "seed").to_pandas().round())
        for label in results.policy.values:
            fit = repjax.fit_scaling(results, label, metric="sample_count", quantile=quantile)
            print(f"{label}: the {quantile} quantile has the exponent {fit.power_law['d']} in d")
        plot_regret(results, "d", metric="sample_count", fit=fit, ax=ax)
    ratios = results.sample_count.sel(policy="not told") / results.sample_count.sel(policy="told")
    print("Median ratio within a seed:", ratios.median("seed").values.round(1))
    print("Wrong arms:", int(results.identification_error.sum()), "in", results.regret.size, "runs")
    print("Runs that reached N:", int(np.sum(results.sample_count > 0.999 * ENV["N"])))
    style.add_shared_legend(figure)
    save_figure(figure, "identification")


if __name__ == "__main__":
    main()
