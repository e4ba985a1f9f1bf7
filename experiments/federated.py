"""How much regret do the messages of `federated_linucb` save, with equal and with unequal tasks?"""

import math
from dataclasses import replace

import pandas as pd
import xarray as xr
from _estimates import estimate_ratio
from _plots import create_panels, plot_mean, save_figure

import repjax
from repjax.envs import Arms, Arrivals
from repjax.policies import FederatedLinUCB
from repjax.report import style

ENV = Arms(d=8, K=10, fresh=True, tau=20, N=100, clusters=1, noise=0.3)
DEFAULT_THRESHOLD = ENV.N / (ENV.d * math.log(ENV.tau * ENV.N))
UNREACHED_THRESHOLD = 1e30
THRESHOLDS = [0, 0.01, 0.1, 1, DEFAULT_THRESHOLD, 10, 100, 1000, UNREACHED_THRESHOLD]
CLUSTER_COUNTS = [1, 2, 20]
SEED_COUNT = 256


def simulate_thresholds(cluster_count: int) -> xr.Dataset:
    env = Arrivals(replace(ENV, clusters=cluster_count))
    policies = [FederatedLinUCB(threshold, lam=1, beta=0.3) for threshold in THRESHOLDS]
    runs = [repjax.simulate(policy, env, seeds=SEED_COUNT) for policy in policies]
    finals = [run[["regret", "message_count"]] for run in runs]
    return xr.concat(finals, pd.Index(THRESHOLDS, name="threshold"))


def main() -> None:
    figure, axes = create_panels(len(CLUSTER_COUNTS))
    for cluster_count, ax in zip(CLUSTER_COUNTS, axes, strict=True):
        results = simulate_thresholds(cluster_count)
        means = results.mean("seed")
        errors = results.std("seed", ddof=1) / SEED_COUNT**0.5
        independent_regret = results.regret.sel(threshold=UNREACHED_THRESHOLD)
        table = means.to_pandas().join(errors.to_pandas().add_suffix("_se")).round(1)
        table["over independent"] = [
            str(estimate_ratio(regret, independent_regret)) for regret in results.regret
        ]
        print(f"clusters = {cluster_count}", table.to_string(), sep="\n")

        communicating = results.sel(threshold=means.message_count > 0)
        message_counts = communicating.message_count.mean("seed")
        plot_mean(ax, message_counts, communicating.regret, "as the threshold varies")
        default = means.sel(threshold=DEFAULT_THRESHOLD)
        ax.plot(default.message_count, default.regret, "ko", ms=10, mfc="none", label="default")
        ax.axhline(independent_regret.mean(), color="k", ls="--", lw=1, label="no messages")
        ax.set(title=f"clusters = {cluster_count}", xlabel="messages", ylabel="regret")
        ax.set(yscale="linear", ylim=(0, 1.1 * means.regret.max().item()))
    style.add_shared_legend(figure)
    save_figure(figure, "federated")


if __name__ == "__main__":
    main()
