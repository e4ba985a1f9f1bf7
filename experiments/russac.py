"""The benchmark of Russac, Vernade and Cappé, "Weighted Linear Bandits for Non-Stationary
Environments", compared with the regrets read from the plots in Russac's repository."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from _plots import create_panels, save_figure

import repjax
from repjax.report import style


class Setting(NamedTuple):
    gamma: float
    memory_rounds: int
    """The length of the window, and the interval between restarts."""
    beta: float
    window_beta: float


ANGLES = np.pi / 2 * np.minimum(np.arange(6000) / 3000, 1)
PATHS = {
    "abrupt": np.array([[1.0, 0], [-1, 0], [0, 1], [0, -1], [0, -1], [0, -1]]),
    "slow": np.column_stack([np.cos(ANGLES), np.sin(ANGLES)]),
}
SETTINGS = {"abrupt": Setting(0.99412, 170, 5.08, 5.22), "slow": Setting(0.99742, 388, 5.25, 5.39)}
PUBLISHED_REGRETS = {"abrupt": [4179, 746, 978, np.nan], "slow": [1433, 291, 231, np.nan]}


class SquareArms(repjax.envs.Drifting):
    """Arms are uniform on [−1, 1]², and normalised if their norm exceeds 1."""

    open_ended: ClassVar[bool] = True

    @classmethod
    def from_path_name(cls, path_name: str) -> "SquareArms":
        return cls(path=PATHS[path_name], N=6000, K=50, fresh=True)

    def draw_arms(self, key: jax.Array) -> jax.Array:
        arms = jax.random.uniform(key, (self.K, self.d), minval=-1)
        return arms / jnp.maximum(jnp.linalg.norm(arms, axis=1, keepdims=True), 1)


def main() -> None:
    figure, axes = create_panels(2)
    for (path_name, setting), ax in zip(SETTINGS.items(), axes, strict=True):
        gamma, rounds, beta, window_beta = setting
        beliefs = {
            "LinUCB": {},
            "SW-UCB": {"belief": {"name": "window", "rounds": rounds}, "beta": window_beta},
            "D-LinUCB": {"belief": {"name": "discounted", "gamma": gamma}},
            "RestartUCB": {"belief": {"name": "restart", "rounds": rounds}},
        }
        linucb = {"name": "linucb", "lam": 0.1, "beta": beta}
        policies = [linucb | {"label": label} | parameters for label, parameters in beliefs.items()]
        results = repjax.run_sweep(
            {"env": SquareArms.from_path_name(path_name), "policy": policies, "seeds": 512}
        )
        table = repjax.report.comparison_table(results).droplevel("setting", axis=1)
        table["published"] = PUBLISHED_REGRETS[path_name]
        table["ours over that"] = results.regret.mean("seed") / table["published"].values
        print(path_name, table.round(3).to_string(), sep="\n")
        repjax.report.plot_curves(results, ax=ax).set_title(f"{path_name} changes")
        for policy_index, regret in enumerate(PUBLISHED_REGRETS[path_name]):
            ax.plot(6000, regret, "x", color=style.get_color(policy_index), clip_on=False)
    style.add_shared_legend(figure)
    save_figure(figure, "russac")


if __name__ == "__main__":
    main()
