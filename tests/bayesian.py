"""Thompson sampling and LinUCB under each prior, in NumPy and in information form."""

import numpy as np
from scipy.stats import norm


class Isotropic:
    def __init__(self, d, rho):
        self.d = d
        self.rho = rho
        self.mean = np.zeros(d)
        self.covariance = np.eye(d) * rho**2 / d

    def propose(self, rng):
        return self.mean, self.covariance

    def learn(self, m, C, G, b):
        pass


class Cycles(Isotropic):
    def __init__(self, d, rho, rank, c1):
        super().__init__(d, rho)
        L = int(np.ceil(c1 * rank))
        self.rank = rank
        self.P = np.zeros((d, d))
        self.exploration_schedule = [
            is_exploring for n in range(1, 99) for is_exploring in [True] * L + [False] * (n * L)
        ]

    def propose(self, rng):
        B = np.linalg.eigh(self.P)[1][:, -self.rank :]
        subspace_covariance = self.rho**2 * B @ B.T / self.rank
        return self.mean, self.covariance if self.exploration_schedule[0] else subspace_covariance

    def learn(self, m, C, G, b):
        self.P += self.exploration_schedule.pop(0) * np.outer(m, m)


class Hierarchical:
    def __init__(self, d, mean_scale, task_scale, sampled):
        self.task_covariance = task_scale**2 * np.eye(d)
        self.sampled = sampled
        self.precision = np.eye(d) / mean_scale**2
        self.h = np.zeros(d)

    def propose(self, rng):
        mu_covariance = np.linalg.inv(self.precision)
        mu_mean = mu_covariance @ self.h
        if self.sampled:
            return rng.multivariate_normal(mu_mean, mu_covariance), self.task_covariance
        return mu_mean, self.task_covariance + mu_covariance

    def learn(self, m, C, G, b):
        M = np.linalg.inv(np.linalg.inv(self.task_covariance) + G)
        self.precision += G - G @ M @ G
        self.h += b - G @ M @ b


class Learned(Isotropic):
    def __init__(self, d, rho, pace, centred):
        super().__init__(d, rho)
        self.pace = pace
        self.centred = centred
        self.task_count = 0

    def learn(self, m, C, G, b):
        self.task_count += 1
        g = self.pace / (self.task_count + 2 * self.pace)
        e = m - self.mean
        k = g * self.centred
        self.mean = self.mean + k * e
        self.covariance = (1 - g) * self.covariance + g * (C + (1 - k) * np.outer(e, e))


class Tracking(Isotropic):
    def __init__(self, d, rho, gain, decay):
        super().__init__(d, rho)
        self.gain = gain
        self.decay = decay
        self.P = self.covariance
        self.task_count = 0

    def learn(self, m, C, G, b):
        self.task_count += 1
        missing_energy = max(0.8 * min(self.rho**2, np.trace(self.P)) - m @ m - np.trace(C), 0)
        self.P = self.P + max(2 / (self.task_count + 4), 0.02) * (np.outer(m, m) - self.P)
        subspace_covariance = self.rho**2 * self.P @ self.P / np.trace(self.P @ self.P)
        target = C + np.outer(m, m) + subspace_covariance + missing_energy * np.eye(self.d) / self.d
        blended_covariance = (1 - self.gain) * self.covariance + self.gain * target
        self.covariance = (1 - self.decay) * blended_covariance


def compute_posterior(mean, covariance, G, b):
    """Return the mean and covariance. `covariance` may be singular, so it is not inverted."""
    C = np.linalg.solve(np.eye(len(mean)) + covariance @ G, covariance)
    return mean + C @ (b - G @ mean), (C + C.T) / 2


def select_arm_to_hold(sampled_arm, arms, m, C, ratio, max_extra_rounds):
    """Return the arm that lazy Thompson sampling plays, and its number of rounds."""
    variances = np.sum(arms @ C * arms, axis=1)
    hold_lengths = np.floor(np.minimum(ratio / variances, max_extra_rounds)) + 1
    differences = arms - sampled_arm
    is_other = differences.any(axis=1)
    probabilities = np.ones(len(arms))
    stds = np.sum(differences @ C * differences, axis=1)[is_other] ** 0.5
    probabilities[is_other] = norm.cdf((differences @ m)[is_other] / stds)
    best_index = np.argmax(probabilities / hold_lengths)
    return arms[best_index], hold_lengths[best_index]


def simulate_regret(rng, prior, thetas, arms, N, noise, lazy=0.0, optimistic=False):
    total_regret = 0.0
    d = thetas.shape[1]
    for theta in thetas:
        prior_mean, prior_covariance = prior.propose(rng)
        G = np.zeros((d, d))
        b = np.zeros(d)
        remaining_rounds = N
        rank = np.linalg.matrix_rank(prior_covariance)
        while remaining_rounds:
            m, C = compute_posterior(prior_mean, prior_covariance, G, b)
            if optimistic:
                information = np.linalg.slogdet(np.eye(d) + prior_covariance @ G)[1]
                beta = np.sqrt(2 * np.log(1 / 0.05) + information) + np.sqrt(rank)
                x = arms[np.argmax(arms @ m + beta * np.sqrt(np.sum(arms @ C * arms, axis=1)))]
            else:
                eigenvalues, eigenvectors = np.linalg.eigh(C)
                sample = m + eigenvectors @ (np.sqrt(eigenvalues.clip(0)) * rng.normal(size=d))
                if arms is None:
                    x = sample / np.linalg.norm(sample)
                else:
                    x = arms[np.argmax(arms @ sample)]
            n = lazy * noise**2 / (x @ C @ x) + 1
            if lazy and not optimistic and arms is not None:
                max_extra_rounds = lazy * (N - remaining_rounds)
                x, n = select_arm_to_hold(x, arms, m, C, lazy * noise**2, max_extra_rounds)
            n = int(min(n, remaining_rounds))
            G += n * np.outer(x, x) / noise**2
            b += x * (n * x @ theta + noise * np.sqrt(n) * rng.normal()) / noise**2
            best_mean = np.linalg.norm(theta) if arms is None else np.max(arms @ theta)
            total_regret += n * (best_mean - x @ theta)
            remaining_rounds -= n
        prior.learn(*compute_posterior(prior_mean, prior_covariance, G, b), G, b)
    return total_regret
