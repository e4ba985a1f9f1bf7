"""Reference implementations in NumPy, which sample every reward and use nothing from repjax."""

import itertools
import math

import numpy as np
import scipy.linalg


class Bandit:
    """One task, which counts its own rounds and regret."""

    def __init__(self, theta, N, noise, rng, kind="gaussian"):
        self.theta = theta
        self.remaining_rounds = N
        self.regret = 0.0
        self.sample_noise = {
            "gaussian": lambda n: rng.normal(0, noise, n),
            "rademacher": lambda n: rng.choice([-noise, noise], n),
            "uniform": lambda n: rng.uniform(-noise * 3**0.5, noise * 3**0.5, n),
        }[kind]

    def play_actions(self, actions):
        means = actions @ self.theta
        self.remaining_rounds -= len(actions)
        self.regret += np.sum(np.linalg.norm(self.theta) - means)
        return means + self.sample_noise(len(actions))

    def repeat_action(self, action, round_count):
        return self.play_actions(np.tile(action, (round_count, 1)))

    def sum_rewards(self, arms, pull_count):
        """Pull each arm `pull_count` times, and return each arm's reward sum."""
        rewards = self.play_actions(np.tile(arms, (pull_count, 1)))
        return rewards.reshape(pull_count, -1).sum(axis=0)


def explore_then_commit(bandit, basis, rounds):
    """Algorithm 2; with the identity as its basis, Algorithm 1. Returns the estimate."""
    X = basis.T[np.arange(min(rounds, bandit.remaining_rounds)) % basis.shape[1]]
    alpha = np.linalg.lstsq(X @ basis, bandit.play_actions(X), rcond=1e-9)[0]
    estimate = basis @ alpha
    norm = np.linalg.norm(estimate)
    action = estimate / norm if norm else np.eye(len(estimate))[0]
    bandit.repeat_action(action, bandit.remaining_rounds)
    return estimate


def count_exploration_rounds(arm_count, N):
    return math.ceil(arm_count * math.sqrt(N))


def play_re_task(bandit, d, N):
    return explore_then_commit(bandit, np.eye(d), count_exploration_rounds(d, N))


def play_rt_task(bandit, basis, N):
    return explore_then_commit(bandit, basis, count_exploration_rounds(basis.shape[1], N))


def compute_top_vectors(P, r):
    """Return the r leading left singular vectors, each with its largest entry positive."""
    U = np.linalg.svd(P)[0][:, :r]
    return U * np.sign(U[np.abs(U).argmax(axis=0), np.arange(r)])


def run_re(bandits, basis, N):
    for bandit in bandits:
        play_re_task(bandit, len(basis), N)


def run_oracle(bandits, basis, N):
    for bandit in bandits:
        play_rt_task(bandit, basis, N)


def run_seqrepl(bandits, basis, N, c1=2, rank=None):
    """Algorithm 3. It reads only the shape of `basis`."""
    d = len(basis)
    r = rank or basis.shape[1]
    L = math.ceil(c1 * r)
    P = np.zeros((d, d))
    remaining_bandits = iter(bandits)
    for n in range(1, len(bandits) + 1):
        for bandit in itertools.islice(remaining_bandits, L):
            estimate = play_re_task(bandit, d, N)
            P += np.outer(estimate, estimate)
        B = compute_top_vectors(P, r)
        for bandit in itertools.islice(remaining_bandits, n * L):
            play_rt_task(bandit, B, N)


def draw_context(rng, d, r, tau):
    """Return a uniformly random basis [d, r], and unit tasks [tau, d] in its span."""
    q, upper = np.linalg.qr(rng.normal(size=(d, r)))
    basis = q * np.sign(np.diag(upper))
    alphas = rng.normal(size=(tau, r))
    return basis, alphas / np.linalg.norm(alphas, axis=1, keepdims=True) @ basis.T


def simulate_task_regrets(algorithm, basis, thetas, N, noise, rng, kind="gaussian", **options):
    """Return each task's regret."""
    bandits = [Bandit(theta, N, noise, rng, kind) for theta in thetas]
    algorithm(bandits, basis, N, **options)
    assert all(bandit.remaining_rounds == 0 for bandit in bandits)
    return np.array([bandit.regret for bandit in bandits])


def simulate_total_regrets(algorithm, seeds, d, r, N, tau, noise, kind="gaussian"):
    """Return each seed's total regret."""
    rng = np.random.default_rng(7)
    totals = []
    for _ in range(seeds):
        basis, thetas = draw_context(rng, d, r, tau)
        totals.append(simulate_task_regrets(algorithm, basis, thetas, N, noise, rng, kind).sum())
    return np.array(totals)


def run_adarepl(bandits, basis, N, sigma, xi, repeats, n_od=None, rng=None, log=None, k_c=2):
    """Algorithms 4 and 5. `log` receives each task's probing regret and the restarts so far."""
    d, r = basis.shape

    def generate_schedule():
        for n in itertools.count(1):
            yield from ["re"] * (2 * r - 1) + ["re, then fit"] + ["rt"] * (2 * r * n)

    P = np.zeros((d, d))
    B = None
    schedule = generate_schedule()
    outlier_estimates = []
    restart_count = 0
    for bandit in bandits:
        is_outlier = False
        if B is not None:
            probes = scipy.linalg.null_space(B.T)
            if n_od:
                probes = probes @ draw_context(rng, d - r, n_od, 0)[0]
            Y = bandit.sum_rewards(probes.T, repeats)
            is_outlier = abs(np.linalg.norm(Y) / sigma / repeats**0.5 - len(Y) ** 0.5) > xi
        probing_regret = bandit.regret
        if is_outlier:
            outlier_estimates.append(play_re_task(bandit, d, N))
            if len(outlier_estimates) == k_c:
                P = sum(np.outer(estimate, estimate) for estimate in outlier_estimates)
                B = None
                schedule = generate_schedule()
                outlier_estimates = []
                restart_count += 1
        else:
            outlier_estimates = []
            step = next(schedule)
            if step == "rt":
                play_rt_task(bandit, B, N)
            else:
                estimate = play_re_task(bandit, d, N)
                P = P + np.outer(estimate, estimate)
                B = compute_top_vectors(P, r) if step == "re, then fit" else B
        if log is not None:
            log.append((probing_regret, restart_count))


def run_boss(bandits, basis, N, rng, experts, p, radius, learning_rate):
    d, r = basis.shape
    candidates = [draw_context(rng, d, r, 0)[0] for _ in range(experts)]
    weights = np.ones(experts)
    for bandit in bandits:
        if rng.random() < p or bandit is bandits[0]:
            estimate = play_re_task(bandit, d, N)
            is_miss = [np.linalg.norm(estimate - E @ E.T @ estimate) > radius for E in candidates]
            weights *= np.exp(-learning_rate * np.array(is_miss))
        else:
            expert_index = rng.choice(experts, p=weights / weights.sum())
            play_rt_task(bandit, candidates[expert_index], N)


def run_pege(bandits, basis, N):
    d = len(basis)
    for bandit in bandits:
        reward_sums = np.zeros(d)
        cycle = 0
        while bandit.remaining_rounds:
            cycle += 1
            rewards = bandit.play_actions(np.eye(d)[: bandit.remaining_rounds])
            reward_sums[: len(rewards)] += rewards
            greedy_action = reward_sums / np.linalg.norm(reward_sums)
            bandit.repeat_action(greedy_action, min(cycle, bandit.remaining_rounds))


def solve_ridge(X, y, lam):
    """Return V and the estimate."""
    V = lam * np.eye(X.shape[1]) + X.T @ X
    return V, np.linalg.solve(V, X.T @ y)


def compute_linucb_scores(X, y, arms, lam, noise, norm, delta):
    V, estimate = solve_ridge(X, y, lam)
    log_det_ratio = np.linalg.slogdet(V / lam)[1]
    beta = noise * np.sqrt(2 * np.log(1 / delta) + log_det_ratio) + np.sqrt(lam) * norm
    return arms @ estimate + beta * np.sqrt(np.sum(arms @ np.linalg.inv(V) * arms, axis=1))


def simulate_finite_arm_task(arms, theta, basis, rounds, N):
    """Return the regret and the estimate of Algorithm 2 on a finite set, without noise."""
    *_, pivots = scipy.linalg.qr((arms @ basis).T, pivoting=True)
    indices = pivots[: basis.shape[1]]
    X = arms[indices[np.arange(rounds) % len(indices)]]
    estimate = basis @ np.linalg.lstsq(X @ basis, X @ theta)[0]
    best_mean = np.max(arms @ theta)
    committed_arm = arms[np.argmax(arms @ estimate)]
    regret = np.sum(best_mean - X @ theta) + (N - rounds) * (best_mean - committed_arm @ theta)
    return regret, estimate


class AutoRepL:
    """From docs/reference/autorepl.md. `log` receives the rank and the restarts after each task."""

    def __init__(self, bandits, basis, N, sigma, norm_min=1.0, norm_max=1.0, log=None):
        d = len(basis)
        self.sigma = sigma
        self.norm_min = norm_min
        self.rho = (norm_min + norm_max) / 2
        self.target_precision = min(0.8 * sigma * math.sqrt(N) / self.rho, N / d)
        self.tilt = self.rho * (0.5 + 2 * d * self.target_precision / N)
        self.axes = np.eye(d)
        self.rank = 0
        self.task_count = 0
        self.cusum = 0.0
        self.restart_count = 0
        self.wide_estimates = []
        self.pending_outlier = None
        for bandit in bandits:
            rank_during_task = self.rank
            self.play_task(bandit)
            if log is not None:
                log.append((rank_during_task, self.restart_count))

    def measure_coordinates(self, bandit, axes, initial_estimate):
        """Return the raw coordinates along `axes`, their precision, and the new estimate."""
        a = self.tilt
        b = len(axes)
        weighted_sum = 0.0
        H = 0.0
        z = np.zeros(b)
        estimate = initial_estimate
        for fraction in (1 / 9, 2 / 9, 6 / 9) if b else ():
            g = 2 * a**2 / (estimate @ estimate + a**2)
            required_pulls = math.ceil(fraction * self.target_precision / g)
            if n := min(required_pulls, bandit.remaining_rounds // (2 * b)):
                arms = estimate + a * np.vstack([axes, -axes])
                norms = np.maximum(np.linalg.norm(arms, axis=1), a / 4)
                Y = norms * bandit.sum_rewards(arms / norms[:, None], n)
                weighted_sum = weighted_sum + g * (Y[:b] - Y[b:]) / (2 * a)
                H += n * g
                z = weighted_sum / H
                q = max(H * z @ z / self.sigma**2, 1e-300)
                estimate = initial_estimate + max(1 - max(b - 2, 0) / q, 1e-3) * z @ axes
        return z, H, estimate

    def play_task(self, bandit):
        d = len(self.axes)
        k = self.rank
        m = len(self.wide_estimates)
        sigma = self.sigma
        self.task_count += 1
        z, H, estimate = self.measure_coordinates(bandit, self.axes[:k], np.zeros(d))
        is_wide = k == 0 or m**2 <= 2 * k * self.task_count or self.pending_outlier is not None
        if not is_wide:
            n = bandit.remaining_rounds // 8
            mean_reward = bandit.repeat_action(estimate / np.linalg.norm(estimate), n).mean()
            norm_estimate = mean_reward + k * sigma**2 / (2 * self.rho * H)
            self.cusum = max(self.cusum + (1 + k / d) / 2 - norm_estimate**2 / self.energy, 0)
            is_wide = norm_estimate < self.norm_min - 3 * sigma / math.sqrt(n) or self.cusum > 1.5
        if is_wide and k < d:
            z_outside, H, estimate = self.measure_coordinates(bandit, self.axes[k:], estimate)
            leverage = np.sum(z**2 / self.eigenvalues[:k]) if k else 0
            statistic = math.sqrt(H * z_outside @ z_outside / sigma**2 / (1 + leverage))
            is_outlier = k > 0 and m > 2 * k and statistic > math.sqrt(d - k) + 3
            self.record_wide_task(np.r_[z, z_outside] @ self.axes, sigma**2 / H, is_outlier)
        bandit.repeat_action(estimate / np.linalg.norm(estimate), bandit.remaining_rounds)

    def record_wide_task(self, w, variance, is_outlier):
        self.cusum = 0.0
        if is_outlier and self.pending_outlier is None:
            self.pending_outlier = w
            return
        if is_outlier:
            self.wide_estimates = [(self.pending_outlier, variance)]
            self.task_count = 2
            self.restart_count += 1
        self.wide_estimates.append((w, variance))
        self.pending_outlier = None
        W, variances = map(np.array, zip(*self.wide_estimates, strict=True))
        m, d = W.shape
        mean_variance = variances.mean()
        U, self.eigenvalues, _ = np.linalg.svd(W.T @ W)
        noise_edge = mean_variance * (math.sqrt(m) + math.sqrt(d)) ** 2
        self.rank = int(np.sum(self.eigenvalues > noise_edge))
        self.axes = np.linalg.qr(U[:, : self.rank], mode="complete")[0].T
        self.energy = np.sum(self.eigenvalues[: self.rank] / m - mean_variance)
