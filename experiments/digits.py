"""Does a shared representation help on real data? One task for each pair of digits.

The images are scikit-learn's copy of Alpaydin and Kaynak's "Optical Recognition of Handwritten
Digits". An arm is an image, as a unit vector of its first 20 principal components. A task's θ is
the unit direction of the ridge classifier that separates two digits.
"""

import itertools

import numpy as np
from _plots import save_figure
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.linear_model import RidgeClassifier
from sklearn.preprocessing import normalize

import repjax


def load_tasks_and_arms() -> tuple[np.ndarray, np.ndarray]:
    images, digits = load_digits(return_X_y=True)
    arms = normalize(PCA(20, svd_solver="full").fit_transform(images))
    thetas = []
    for pair in itertools.combinations(range(10), 2):
        is_in_pair = np.isin(digits, pair)
        classifier = RidgeClassifier().fit(arms[is_in_pair], digits[is_in_pair])
        thetas.append(classifier.coef_.ravel())
    return normalize(np.array(thetas)), arms


def main() -> None:
    tasks, arms = load_tasks_and_arms()
    env = {"name": "dataset", "tasks": tasks, "arms": arms, "order": "resample", "tau": 450}
    results = repjax.run_sweep(
        {
            "seeds": 64,
            "env": env | {"r": [3, 6, 9, 14], "N": [1e4, 1e6]},
            "policy": [{"name": "seqrepl"}, {"name": "re"}, {"name": "oracle"}],
        }
    )
    mean = results.regret.mean("seed")
    difference = repjax.analysis.paired_difference(results, "seqrepl", "re")
    re_mean = mean.sel(policy="re")
    print("regret / that of re:", (mean / re_mean).to_series().unstack("r").round(2))
    max_half_width = ((difference.high - difference.low) / 2 / re_mean).max().item()
    print(f"paired 95 % intervals for seqrepl are within ±{max_half_width:.3f}")
    squared_singular_values = results.spectrum.values[0, 0] ** 2
    cumulative_fractions = squared_singular_values.cumsum() / squared_singular_values.sum()
    print("share of the squared norm up to each r:", cumulative_fractions.round(2))

    figure = Figure(figsize=(9.6, 3.2), layout="constrained")
    spectrum_ax, *regret_axes = figure.subplots(1, 3)
    repjax.report.plot_spectrum(results, ax=spectrum_ax)
    for N, ax in zip(results.N.values, regret_axes, strict=True):
        repjax.report.plot_regret(results, "r", at={"N": N}, ax=ax)
    regret_axes[0].get_legend().remove()
    regret_axes[1].legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    save_figure(figure, "digits")


if __name__ == "__main__":
    main()
