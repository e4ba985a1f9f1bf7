"""Does a prior learned across tasks help when the rewards are clicks?"""

from _estimates import estimate_ratio
from _plots import create_panels, save_figure

import repjax
from repjax.report import style

ENV = {"name": "arms", "d": 12, "r": 2, "K": 10, "fresh": True, "N": 100, "tau": 60}
CLICK_PARAMETERS = {"rewards": "clicks", "norm_min": 5, "norm_max": 5}
PRIORS = {
    "isotropic": "isotropic",
    "learned": {"name": "learned", "pace": 4},
    "tracking": "tracking",
    "told": "told",
}


def main() -> None:
    figure, axes = create_panels(2)
    for belief, ax in zip(("laplace", "exact"), axes, strict=True):
        policies = [
            {"name": "lints", "label": label, "prior": prior, "belief": belief}
            for label, prior in PRIORS.items()
        ]
        results = repjax.run_sweep(
            {"env": ENV | CLICK_PARAMETERS, "policy": policies, "seeds": 512}
        )
        table = repjax.report.comparison_table(results).droplevel("setting", axis=1)
        table["over isotropic"] = [
            str(estimate_ratio(regret, results.regret[0])) for regret in results.regret
        ]
        print(belief, table.round(1).to_string(), sep="\n")
        repjax.report.plot_regret_per_task(results, ax=ax).set_title(f'belief = "{belief}"')
    axes[1].sharey(axes[0])
    axes[0].autoscale(axis="y")
    axes[0].set_ylim(0, None)
    style.add_shared_legend(figure)
    save_figure(figure, "clicks")


if __name__ == "__main__":
    main()
