"""AutoRepL compared with the best of the paper's algorithms, in 50 random settings.

None of them was used to choose AutoRepL's constants.
"""

import warnings
from typing import Any

import numpy as np
from _estimates import estimate_ratio, sweep_policies
from _plots import create_panels, save_figure

import repjax

PAPER_POLICIES = ["re", "seqrepl", "adarepl"]


def sample_setting(rng: np.random.Generator) -> dict[str, Any]:
    def sample_log_uniform(low: float, high: float) -> float:
        """Return a value rounded to two significant digits."""
        value = np.exp(rng.uniform(np.log(low), np.log(high)))
        return float(f"{value:.2g}")

    return {
        "d": int(rng.choice([5, 10, 20, 40])),
        "r": int(rng.choice([1, 2, 4])),
        "N": sample_log_uniform(300, 1e6),
        "tau": int(sample_log_uniform(20, 600)),
        "noise": sample_log_uniform(0.1, 3),
        "norm_min": float(rng.choice([0.2, 0.5, 1])),
        "norm_max": float(rng.choice([1, 2])),
        "contexts": int(rng.choice([1, 2, 4])),
    }


def main() -> None:
    rng = np.random.default_rng(0)
    cells = [sample_setting(rng) for _ in range(50)]
    with warnings.catch_warnings():
        # In some cells, adarepl's probes need more rounds than a task has.
        warnings.filterwarnings("ignore", "Skipped", repjax.RepjaxWarning)
        results = sweep_policies(
            {"name": "switching"}, "autorepl", *PAPER_POLICIES, cell=cells, seeds=64
        )
    regret = results.regret
    best_policies = regret.sel(policy=PAPER_POLICIES).mean("seed").idxmin("policy").values
    ratios = [
        estimate_ratio(regret.loc["autorepl", cell_index], regret.loc[best_policy, cell_index])
        for cell_index, best_policy in enumerate(best_policies)
    ]
    value, low, high = np.transpose(ratios)
    print(f"median {np.median(value):.2f}; {np.sum(high < 1)} wins, {np.sum(low > 1)} losses")
    print(f"the ratio runs from {value.min():.2f} to {value.max():.2f}, at {cells[value.argmax()]}")

    mean_norm = (regret.norm_min + regret.norm_max) / 2
    exploration_fraction = (regret.d * regret.noise / (mean_norm * np.sqrt(regret.N))).values
    figure, (ax,) = create_panels(1)
    for name in PAPER_POLICIES:
        is_best = best_policies == name
        error_bars = (value - low)[is_best], (high - value)[is_best]
        ax.errorbar(
            exploration_fraction[is_best],
            value[is_best],
            error_bars,
            fmt="o",
            label=f"the best is {name}",
        )
    ax.axhline(1, color="k", lw=0.8)
    ax.set(xscale="log", xlabel="dσ / (‖θ‖√N): the share of a task that measuring θ needs")
    ax.set(ylabel="autorepl / the paper's best", ylim=(0, None))
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    save_figure(figure, "autorepl_settings")


if __name__ == "__main__":
    main()
