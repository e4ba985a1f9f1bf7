"""The exponents in d and N of each baseline's regret in a single task."""

from _plots import save_figure
from matplotlib.figure import Figure

import repjax

GRID = {"d": [3, 6, 12], "N": [1000, 4000, 16000]}
SETTINGS = {
    "unit ball": ({"name": "subspace", "r": 1, "tau": 1}, ["linucb", "lints", "pege", "re"]),
    "20 fresh arms": ({"name": "arms", "r": 1, "fresh": True}, ["linucb", "lints", "e2d"]),
}


def main() -> None:
    figure = Figure(figsize=(9.6, 3), layout="constrained")
    subfigures = figure.subfigures(1, 2)
    for subfigure, (title, (env, policy_names)) in zip(subfigures, SETTINGS.items(), strict=True):
        spec = {"seeds": 64, "env": env | GRID, "policy": [{"name": name} for name in policy_names]}
        results = repjax.run_sweep(spec)
        subfigure.suptitle(title)
        for parameter, ax in zip(GRID, subfigure.subplots(1, 2, sharey=True), strict=True):
            repjax.report.plot_regret(results, parameter, ax=ax).set_title("")
            ax.label_outer()
        ax.get_legend().remove()
        print(title)
        # The range of SeqRepL's theorem, τ > r², says nothing about a single task.
        results = results.drop_vars("outside_theorem")
        for name in policy_names:
            exponents = repjax.fit_scaling(results, name).power_law
            print(f"  {name:8} d {exponents['d']}   N {exponents['N']}")
    save_figure(figure, "baseline_exponents")


if __name__ == "__main__":
    main()
