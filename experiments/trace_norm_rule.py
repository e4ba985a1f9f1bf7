"""What do `trace_norm`'s refit schedule and penalty cost, against those of its paper?

Both rules are written in NumPy, in the paper's units: arms have identity covariance, and a fit
minimises (1/n)Σ(y − xᵀθ)² + λₙ‖Θ‖∗. All variants see the same tasks, arms and noise.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import xarray as xr
from _estimates import estimate_ratio

import repjax

D = 20
R = 2
TAU = 10
K = 10
N = 100
SIGMA = 1.0
DELTA = 0.05
SEED_COUNT = 64
FISTA_STEP_COUNT = 100


def compute_repjax_penalty(n: int) -> float:
    """Return λₙ at `scale` = 1."""
    return 2 * SIGMA * (math.sqrt(D) + math.sqrt(TAU)) / math.sqrt(n)


def compute_paper_penalty(multiplier: float, n: int) -> float:
    """Return λₙ at l = `multiplier`."""
    terms = np.array([TAU + D, math.log(2 / DELTA)]) / n
    return multiplier * max(terms.sum(), np.sqrt(terms).sum())


def draw_unit_vectors(rng: np.random.Generator, *shape: int) -> np.ndarray:
    vectors = rng.normal(size=shape)
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def fit_estimates(
    grams: np.ndarray, sums: np.ndarray, penalty: float, estimates: np.ndarray
) -> np.ndarray:
    """Run FISTA from `estimates` [seeds, τ, d], given the means `grams` of xxᵀ and `sums` of yx."""
    step_sizes = 0.5 / np.linalg.eigvalsh(grams).max(axis=(1, 2), keepdims=True)
    extrapolated = estimates
    t = 1.0
    for _ in range(FISTA_STEP_COUNT):
        gradients = 2 * ((grams @ extrapolated[..., None])[..., 0] - sums)
        descended = extrapolated - step_sizes * gradients
        eigenvalues, left_vectors = np.linalg.eigh(descended @ descended.mT)
        singular_values = np.sqrt(eigenvalues.clip(1e-30))[:, None]
        factors = (1 - step_sizes * penalty / singular_values).clip(0)
        next_estimates = (left_vectors * factors) @ left_vectors.mT @ descended
        next_t = (1 + math.sqrt(1 + 4 * t * t)) / 2
        extrapolated = next_estimates + (t - 1) / next_t * (next_estimates - estimates)
        estimates = next_estimates
        t = next_t
    return estimates


def simulate_regrets(compute_penalty: Callable[[int], float], has_epochs: bool) -> xr.DataArray:
    rng = np.random.default_rng(0)
    bases = np.linalg.qr(rng.normal(size=(SEED_COUNT, D, R))).Q
    thetas = draw_unit_vectors(rng, SEED_COUNT, TAU, R) @ bases.mT
    grams = np.zeros((SEED_COUNT, TAU, D, D))
    sums = np.zeros_like(thetas)
    estimates = np.zeros_like(thetas)
    regrets = np.zeros(SEED_COUNT)
    for n in range(1, N + 1):
        arms = math.sqrt(D) * draw_unit_vectors(rng, SEED_COUNT, TAU, K, D)
        # A tie selects the first arm, which is a uniform choice because the arms are exchangeable.
        arm_indices = np.vecdot(arms, estimates[:, :, None]).argmax(axis=2)
        actions = np.take_along_axis(arms, arm_indices[..., None, None], axis=2)[:, :, 0]
        means = np.vecdot(actions, thetas)
        regrets += (np.vecdot(arms, thetas[:, :, None]).max(axis=2) - means).sum(axis=1)
        grams += actions[..., None] * actions[:, :, None]
        sums += rng.normal(means, SIGMA)[..., None] * actions
        if not has_epochs or n.bit_count() == 1:
            estimates = fit_estimates(grams / n, sums / n, compute_penalty(n), estimates)
    return xr.DataArray(regrets, dims="seed")


def format_mean(regrets: xr.DataArray) -> str:
    return f"{regrets.mean():.0f} ± {regrets.std(ddof=1) / math.sqrt(regrets.size):.0f}"


def main() -> None:
    # Unit arms are √d times shorter, which divides the noise and the regret by √d.
    env = repjax.envs.Arms(d=D, r=R, tau=TAU, K=K, N=N, fresh=True, noise=SIGMA / math.sqrt(D))
    for scale in 1, 0.5:
        policy = repjax.policies.TraceNorm(scale=scale)
        run = repjax.simulate(policy, repjax.envs.Parallel(env), seeds=SEED_COUNT)
        print(f"trace_norm, scale = {scale}: {format_mean(math.sqrt(D) * run.regret)}")

    matched_multiplier = compute_repjax_penalty(N) / compute_paper_penalty(1, N)
    penalties = {"scale = 1": compute_repjax_penalty} | {
        f"l = {multiplier:.2f}": partial(compute_paper_penalty, multiplier)
        for multiplier in (matched_multiplier, 1)
    }
    baseline_regrets = simulate_regrets(compute_repjax_penalty, has_epochs=True)
    for name, compute_penalty in penalties.items():
        for schedule, has_epochs in ("epochs", True), ("every round", False):
            regrets = simulate_regrets(compute_penalty, has_epochs)
            ratio = estimate_ratio(regrets, baseline_regrets)
            print(f"NumPy, {name}, {schedule}: {format_mean(regrets)}, over the first {ratio}")


if __name__ == "__main__":
    main()
