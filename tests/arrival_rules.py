"""The rules of the arrival policies in NumPy, with no shortcuts. A benchmark also times CLUB."""

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components


class Club:
    """CLUB, starting from the complete graph."""

    def __init__(self, tau, d, alpha, alpha2):
        self.alpha = alpha
        self.alpha2 = alpha2
        self.identity = np.eye(d)
        self.M = np.tile(self.identity, (tau, 1, 1))
        self.b = np.zeros((tau, d))
        self.w = np.zeros((tau, d))
        self.T = np.zeros(tau)
        self.edges = np.ones((tau, tau), bool)
        self.cluster_labels = np.zeros(tau, int)

    def scores(self, task_index, arms):
        is_member = self.cluster_labels == self.cluster_labels[task_index]
        t = self.T.sum() + 1
        M = self.M[is_member].sum(axis=0) - (is_member.sum() - 1) * self.identity
        solved = np.linalg.solve(M, arms.T).T
        bonus = self.alpha * np.sqrt(np.sum(solved * arms, axis=1) * np.log(t + 1))
        return solved @ self.b[is_member].sum(axis=0) + bonus

    def learn(self, task_index, x, y):
        self.M[task_index] += np.outer(x, x)
        self.b[task_index] += y * x
        self.T[task_index] += 1
        self.w[task_index] = np.linalg.solve(self.M[task_index], self.b[task_index])
        F = np.sqrt((1 + np.log(1 + self.T)) / (1 + self.T))
        distances = np.linalg.norm(self.w - self.w[task_index], axis=1)
        is_distant = distances > self.alpha2 * (F + F[task_index])
        if (is_cut := is_distant & self.edges[task_index]).any():
            self.edges[task_index, is_cut] = self.edges[is_cut, task_index] = False
            self.cluster_labels = connected_components(csr_array(self.edges), directed=False)[1]


class DisLinUCB:
    """Federated LinUCB. Without `beta`, the radius is σ√(ln det(V/λ) − 2 ln δ) + `prior_radius`."""

    def __init__(self, tau, d, threshold, lam, beta=None, delta=0.05, sigma=1, prior_radius=1):
        self.threshold = threshold
        self.lam = lam
        self.beta = beta
        self.delta = delta
        self.sigma = sigma
        self.prior_radius = prior_radius
        self.V = lam * np.eye(d)
        self.b = np.zeros(d)
        self.delta_V = np.zeros((tau, d, d))
        self.delta_b = np.zeros((tau, d))
        self.n = np.zeros(tau)
        self.message_count = 0

    def compute_estimate(self, task_index):
        return np.linalg.solve(self.V + self.delta_V[task_index], self.b + self.delta_b[task_index])

    def compute_scores(self, task_index, arms):
        V = self.V + self.delta_V[task_index]
        beta = self.beta
        if beta is None:
            log_det = np.log(np.linalg.det(V / self.lam))
            beta = self.sigma * np.sqrt(log_det - 2 * np.log(self.delta)) + self.prior_radius
        widths = np.sqrt(np.sum(arms @ np.linalg.inv(V) * arms, axis=1))
        return arms @ self.compute_estimate(task_index) + beta * widths

    def add_round(self, task_index, x, y):
        self.delta_V[task_index] += np.outer(x, x)
        self.delta_b[task_index] += y * x
        self.n[task_index] += 1
        ratio = np.linalg.det(self.V + self.delta_V[task_index]) / np.linalg.det(self.V)
        if self.n[task_index] * np.log(ratio) > self.threshold:
            self.V += self.delta_V.sum(axis=0)
            self.b += self.delta_b.sum(axis=0)
            self.delta_V[:] = 0
            self.delta_b[:] = 0
            self.n[:] = 0
            self.message_count += 2 * len(self.n)


def compute_hierts_distribution(history, task_index, d, q, s, sigma):
    """Return the mean and covariance of a task's sampled θ, after a `history` of (task, x, y)."""
    identity = np.eye(d)
    terms = {}
    for task in {task_index} | {task for task, _, _ in history}:
        X = np.array([x for j, x, _ in history if j == task]).reshape(-1, d)
        y = np.array([y for j, _, y in history if j == task])
        G = X.T @ X / sigma**2
        terms[task] = G, X.T @ y / sigma**2, np.linalg.inv(identity / s**2 + G)
    mu_precision = identity / q**2 + sum(G - G @ C @ G for G, _, C in terms.values())
    mu_covariance = np.linalg.inv(mu_precision)
    mu = mu_covariance @ sum(b - G @ C @ b for G, b, C in terms.values())
    _, b, C = terms[task_index]
    return C @ (mu / s**2 + b), C + C @ mu_covariance @ C / s**4
