"""NumPy references, for one seed, of the policies that play tasks in parallel."""

import math

import numpy as np


def normalize_rows(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def draw_tasks(rng, d, r, tau):
    return normalize_rows(rng.normal(size=(tau, r))) @ np.linalg.qr(rng.normal(size=(d, r)))[0].T


def simulate_e2tc_regret(rng, d, r, tau, N, c1=1, c2=1):
    thetas = draw_tasks(rng, d, r, tau)
    axis_pulls = math.ceil(c1 * math.sqrt(r * N / tau))
    column_pulls = math.ceil(c2 * math.sqrt(N))
    means = thetas + rng.normal(size=(tau, d)) / math.sqrt(axis_pulls)
    basis = np.linalg.svd(means)[2][:r].T * rng.choice([-1, 1], r)
    weights = thetas @ basis + rng.normal(size=(tau, r)) / math.sqrt(column_pulls)
    gaps = 1 - np.sum(normalize_rows(weights @ basis.T) * thetas, axis=1)
    exploration_regret = axis_pulls * np.sum(1 - thetas) + column_pulls * np.sum(1 - thetas @ basis)
    return exploration_regret + (N - d * axis_pulls - r * column_pulls) * gaps.sum()


def solve_factored(actions, rewards, r):
    """Alternating least squares on the rounds themselves, [tau, n, d] and [tau, n]."""
    basis = np.linalg.svd(np.einsum("tn,tnd->td", rewards, actions))[2][:r].T

    def fit_weights():
        pairs = zip(actions, rewards, strict=True)
        return np.array([np.linalg.lstsq(x @ basis, y, rcond=None)[0] for x, y in pairs])

    for _ in range(10):
        design = np.einsum("tnd,tr->tndr", actions, fit_weights()).reshape(rewards.size, -1)
        solution = np.linalg.lstsq(design, rewards.ravel(), rcond=None)[0]
        basis = np.linalg.qr(solution.reshape(-1, r))[0]
    return fit_weights() @ basis.T


def solve_trace_norm(actions, rewards, penalty, initial_theta):
    step_size = 1 / max(np.linalg.norm(x, 2) ** 2 for x in actions)
    theta = initial_theta
    extrapolated = initial_theta
    t = 1
    for _ in range(100):
        errors = np.einsum("tnd,td->tn", actions, extrapolated) - rewards
        gradient_step = extrapolated - step_size * np.einsum("tn,tnd->td", errors, actions)
        left, singular_values, right = np.linalg.svd(gradient_step, full_matrices=False)
        previous_theta = theta
        theta = left * np.maximum(singular_values - step_size * penalty, 0) @ right
        next_t = (1 + math.sqrt(1 + 4 * t * t)) / 2
        extrapolated = theta + (t - 1) / next_t * (theta - previous_theta)
        t = next_t
    return theta


def fit_mlingreedy_epochs(actions, rewards, r, pool):
    """Return the estimates by the round that ends their epoch, for the given trajectory."""
    N = rewards.shape[1]
    ends = [int(N ** (1 - 2**-m)) for m in range(1, math.ceil(math.log2(math.log2(N))))]
    begins = [0] * len(ends) if pool else [0, *ends[:-1]]
    return {
        end: solve_factored(actions[:, begin:end], rewards[:, begin:end], r)
        for begin, end in zip(begins, ends, strict=True)
    }


def fit_trace_norm_epochs(actions, rewards, noise, scale):
    tau, N, d = actions.shape
    estimates = {}
    theta = np.zeros((tau, d))
    for n in (2**k for k in range(math.ceil(math.log2(N)))):
        penalty = scale * noise * (math.sqrt(d) + math.sqrt(tau)) * math.sqrt(n / d)
        estimates[n] = theta = solve_trace_norm(actions[:, :n], rewards[:, :n], penalty, theta)
    return estimates
