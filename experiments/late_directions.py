"""SeqRepL, BOSS and BRESS when one of the subspace's two directions appears late.

SeqRepL observes a new direction only in its next block of RE tasks. With L = 4, one block covers
tasks 1008 to 1011, so the direction is revealed just before it, and just after.
"""

import numpy as np
from _plots import save_figure
from matplotlib.figure import Figure

import repjax

ENV_PARAMETERS = {"d": 6, "r": 2, "tau": 2000}
REVEAL_SCHEDULES = [[0, 0], [0, 1000], [0, 1012]]
SPEC = {
    "seeds": 64,
    "env": {
        "name": "subspace",
        **ENV_PARAMETERS,
        "N": [1e3, 1e4, 1e6, 1e8],
        "reveal_at": REVEAL_SCHEDULES,
    },
    "policy": [
        {"name": "seqrepl"},
        {"name": "boss", "experts": 4096},
        {"name": "bress"},
        {"name": "re"},
        {"name": "oracle"},
    ],
}


def main() -> None:
    results = repjax.run_sweep(SPEC)
    figure = Figure(figsize=(9.6, 3.3), layout="constrained")
    axes = figure.subplots(1, len(REVEAL_SCHEDULES), sharey=True)
    for index, (reveal_at, ax) in enumerate(zip(REVEAL_SCHEDULES, axes, strict=True)):
        cells = results.isel(reveal_at=index)
        repjax.report.plot_regret(cells, "N", ax=ax).set_title(f"reveal_at = {reveal_at}")
        ax.label_outer()
        env = repjax.envs.Subspace(**ENV_PARAMETERS, reveal_at=reveal_at)
        diversity = repjax.analysis.task_diversity(env)
        print(f"reveal_at = {reveal_at}: median ν = {np.median(diversity.min('task')):.4f}")
        mean = cells.regret.mean("seed")
        print((mean / mean.sel(policy="re")).to_pandas().round(2), end="\n\n")
    save_figure(figure, "late_directions")


if __name__ == "__main__":
    main()
