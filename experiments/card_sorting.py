"""The paper's card sorting comparison, and the period from which the Q-learners match wcst_rep.

The Q-learners are tuned for each period, on seeds disjoint from the evaluation seeds.
"""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from _plots import save_figure
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import repjax
from repjax.analysis import clinical_scores, trace_sorting
from repjax.envs import WCST
from repjax.policies import DQN, Random, TabularQ, WCSTRep
from repjax.report.style import Z_SCORE_95

EVALUATION_OPTIONS = {"seeds": 1024, "seed": 0}
PERIODS = [5, 20, 80, 320, 1280, 5120]
PAPER_PERIOD = 20
MARGIN = 0.05
"""A learner matches wcst_rep when its mean reward per round is at most this much lower."""

EPSILONS = [0, 0.01, 0.03, 0.1]
TUNING_GRIDS = {
    "tabular_q": {
        "learning_rate": [0.03, 0.1, 0.3, 0.6, 1],
        "epsilon": EPSILONS,
        "initial": [0, 0.25, 0.5, 1],
    },
    "dqn": {
        "learning_rate": [0.001, 0.003, 0.01, 0.03, 0.1],
        "epsilon": EPSILONS,
        "buffer": [8, 32, 128, 512],
    },
}
POLICIES = {"wcst_rep": WCSTRep, "dqn": DQN, "tabular_q": TabularQ, "random": Random}
POLICY_COLORS = {
    "wcst_rep": "#0072B2",
    "dqn": "#D55E00",
    "tabular_q": "#009E73",
    "random": "#666666",
}


def make_environment(period: int) -> WCST:
    return WCST(rounds=max(600, 5 * period), period=period)


def run_tuned_sweep() -> xr.Dataset:
    cells = [{"period": period, "rounds": make_environment(period).rounds} for period in PERIODS]
    tables = [
        {"name": name, **TUNING_GRIDS.get(name, {}), "tune": name in TUNING_GRIDS}
        for name in POLICIES
    ]
    spec = {"env": {"name": "wcst"}, "cell": cells, "policy": tables, "tune_seeds": 64}
    return repjax.run_sweep(spec | EVALUATION_OPTIONS).swap_dims(cell="period")


def describe_matching_period(reward: xr.DataArray, name: str) -> str:
    mean = reward.mean("seed")
    gaps = (mean.sel(policy="wcst_rep") - mean.sel(policy=name)).values
    lagging_indices = np.flatnonzero(gaps > MARGIN)
    if not lagging_indices.size:
        return "at every period"
    last_lagging_index = lagging_indices[-1]
    if last_lagging_index == len(PERIODS) - 1:
        return f"at no period up to {PERIODS[-1]}, where it is {gaps[-1]:.3f} behind"
    if gaps[last_lagging_index + 1] <= 0:  # It has no logarithm to interpolate.
        lower, upper = PERIODS[last_lagging_index : last_lagging_index + 2]
        return f"from a period between {lower} and {upper}"
    bracket = [last_lagging_index + 1, last_lagging_index]  # np.interp needs ascending gaps.
    log_period = np.interp(np.log(MARGIN), np.log(gaps[bracket]), np.log(PERIODS)[bracket])
    period = np.exp(log_period)
    return f"from a period of about {period:.0f}, interpolated on log scales"


def format_mean_and_error(values: xr.DataArray, decimal_places: int) -> Any:
    standard_error = values.std("seed", ddof=1) / np.sqrt(values.count("seed"))

    @np.vectorize
    def format_entry(mean: float, error: float) -> str:
        return f"{mean:.{decimal_places}f} ± {error:.{decimal_places}f}"

    return xr.apply_ufunc(format_entry, values.mean("seed"), standard_error).to_pandas()


def print_clinical_scores(policies: dict[str, Any]) -> None:
    env = WCST(schedule="clinical")
    scores = [
        clinical_scores(trace_sorting(policy, env, **EVALUATION_OPTIONS))
        for policy in policies.values()
    ]
    table = xr.concat(scores, pd.Index(policies, name="policy"))
    table["share_with_a_category"] = table.categories > 0
    print(format_mean_and_error(table.to_dataarray("score"), 2).to_string(), end="\n\n")


def print_fixed_rule_rewards() -> None:
    """Print the Q-learners' final reward under one rule. The expected value is 1 − 0.75ε."""
    env = WCST(rounds=2000, period=2000)
    for policy in (TabularQ(), DQN()):
        correct = trace_sorting(policy, env, **EVALUATION_OPTIONS).correct
        final_reward = format_mean_and_error(correct[:, -200:].mean("round"), 4)
        expected_reward = 1 - 0.75 * policy.epsilon
        name = type(policy).__name__
        print(f"{name} ends at {final_reward} under one rule; best {expected_reward}")


def plot_rounds(ax: Axes, policies: dict[str, Any]) -> None:
    env = make_environment(PAPER_PERIOD)
    for change_index, change_round in enumerate(range(env.period, env.rounds, env.period)):
        ax.axvline(
            change_round + 0.5,
            color="k",
            ls=":",
            lw=0.6,
            label=None if change_index else "rule change",
        )
    for name, policy in policies.items():
        correct = trace_sorting(policy, env, **EVALUATION_OPTIONS).correct
        mean = correct.mean("seed")
        half_width = Z_SCORE_95 * correct.std("seed") / np.sqrt(len(correct))
        ax.plot(mean["round"], mean, color=POLICY_COLORS[name], lw=1, label=name)
        ax.fill_between(
            mean["round"], mean - half_width, mean + half_width, fc=POLICY_COLORS[name], alpha=0.25
        )
    ax.set(xlabel="round", ylabel="mean reward", xlim=(0, env.rounds), ylim=(0, 1.02))
    ax.set_title(f"The rule changes every {env.period} rounds")


def plot_periods(ax: Axes, reward: xr.DataArray) -> None:
    mean = reward.mean("seed")
    for name in POLICIES:
        ax.semilogx(PERIODS, mean.sel(policy=name), "o-", color=POLICY_COLORS[name], markersize=4)
    wcst_rep_reward = mean.sel(policy="wcst_rep")
    label = f"within {MARGIN} of wcst_rep"
    ax.fill_between(
        PERIODS,
        wcst_rep_reward - MARGIN,
        wcst_rep_reward,
        fc=POLICY_COLORS["wcst_rep"],
        alpha=0.2,
        label=label,
    )
    ax.set_xticks(PERIODS, map(str, PERIODS))
    ax.minorticks_off()
    ax.set(xlabel="period", title="Over the whole run")


def get_tuned_parameters(results: xr.Dataset, name: str) -> pd.DataFrame:
    """Return a table with a row for each period and a column for each tuned parameter."""
    columns = {
        parameter: results[f"tuned_{parameter}"].sel(policy=name)
        for parameter in TUNING_GRIDS[name]
    }
    return pd.DataFrame(columns, PERIODS)


def main() -> None:
    results = run_tuned_sweep()
    tuned_parameters = {name: get_tuned_parameters(results, name) for name in TUNING_GRIDS}
    for name, parameters in tuned_parameters.items():
        print(f"{name}, tuned:", parameters.T.to_string(), sep="\n", end="\n\n")
    policies = {}
    for name, policy_class in POLICIES.items():
        parameters = tuned_parameters[name].loc[PAPER_PERIOD] if name in tuned_parameters else {}
        policies[name] = policy_class(**parameters)
    reward = (1 - results.regret / results.rounds).transpose("period", ...)
    print(format_mean_and_error(reward, 4).to_string(), end="\n\n")
    for name in TUNING_GRIDS:
        print(f"{name} is within {MARGIN} of wcst_rep {describe_matching_period(reward, name)}")
    print()
    print_clinical_scores(policies)
    print_fixed_rule_rewards()

    figure = Figure(figsize=(9.6, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True, width_ratios=[2.3, 1])
    plot_rounds(left, policies)
    plot_periods(right, reward)
    for ax in (left, right):
        ax.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=6, frameon=False)
    save_figure(figure, "card_sorting")


if __name__ == "__main__":
    main()
