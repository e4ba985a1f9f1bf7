"""`Ratings` and `Labelled` match NumPy references, and reject what they cannot simulate."""

import itertools
import json
from unittest import mock

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.decomposition import PCA

import repjax
from repjax import ImpossibleError, InputError, simulate
from repjax.envs import Labelled, Ratings
from repjax.envs import ratings as ratings_module
from repjax.envs.recorded import sample_without_replacement
from repjax.policies import E2D, LinTS, LinUCB, Random, SeqRepL

PARAMETERS = {"d": 3, "K": 5, "N": 20, "tau": 4}


def generate_ratings(user_count=90, item_count=50, seed=0):
    rng = np.random.default_rng(seed)
    scores = rng.normal(size=(user_count, 3)) @ rng.normal(size=(3, item_count))
    is_rated = rng.random(scores.shape) < rng.uniform(0.05, 0.9, (user_count, 1))
    user, item = np.nonzero(is_rated)
    rating = 3 + scores[user, item] + 0.3 * rng.normal(size=user.size)
    return pd.DataFrame({"user": 2 * user + 1, "item": item, "rating": rating})


RATINGS = generate_ratings()
RNG = np.random.default_rng(1)
LABELS = RNG.choice(["ant", "bee", "cat", "dog"], 120, p=[0.5, 0.2, 0.2, 0.1])
CLASS_INDICES = np.unique(LABELS, return_inverse=True)[1]
FEATURES = RNG.normal(size=(4, 5))[CLASS_INDICES] + RNG.normal(7, 1, (120, 5))


def build_rating_tasks(table, d, K):
    """Return the item features from a dense SVD, and each played user's features and rewards."""
    matrix = table.pivot(index="user", columns="item", values="rating").to_numpy()
    is_played = np.random.default_rng(0).permutation(len(matrix)) >= len(matrix) // 2
    matrix = (matrix - np.nanmean(matrix[~is_played])) / np.nanstd(matrix[~is_played])
    training_matrix = matrix[~is_played]
    _, singular_values, right_vectors = np.linalg.svd(np.nan_to_num(training_matrix))
    features = right_vectors[:d].T * singular_values[:d]
    _, training_items = np.nonzero(~np.isnan(training_matrix))
    features /= np.sqrt(np.mean(np.sum(features[training_items] ** 2, axis=1)))
    tasks = []
    for rewards in matrix[is_played]:
        is_rated = ~np.isnan(rewards)
        if is_rated.sum() >= K:
            tasks.append((features[is_rated], rewards[is_rated]))
    return features, tasks


def build_class_tasks(d):
    features = PCA(d).fit_transform(FEATURES)
    features /= np.sqrt(np.mean(np.sum(features**2, axis=1)))
    tasks = []
    for positive_class, negative_class in itertools.permutations(np.unique(LABELS), 2):
        is_in_task = np.isin(LABELS, [positive_class, negative_class])
        rewards = np.where(LABELS[is_in_task] == positive_class, 1, -1)
        tasks.append((features[is_in_task], rewards))
    return tasks


def simulate_thompson_sampling(tasks, problem, d, K, N, tau, seed_count=150):
    """Return each seed's regret, from a reference implementation in NumPy."""
    rng = np.random.default_rng(0)
    regrets = np.zeros(seed_count)
    for seed, _ in np.ndindex(seed_count, tau):
        features, rewards = tasks[rng.integers(len(tasks))]
        V = np.eye(d) * d * (problem.noise / problem.norm_max) ** 2
        b = np.zeros(d)
        for _ in range(N):
            offered_arms = rng.choice(len(rewards), K, replace=False)
            V_inverse = np.linalg.inv(V)
            perturbation = problem.noise * np.linalg.cholesky(V_inverse) @ rng.normal(size=d)
            theta = V_inverse @ b + perturbation
            arm = offered_arms[np.argmax(features[offered_arms] @ theta)]
            V += np.outer(features[arm], features[arm])
            b += rewards[arm] * features[arm]
            regrets[seed] += rewards[offered_arms].max() - rewards[arm]
    return regrets


def assert_same_mean(actual, expected):
    standard_error = np.hypot(stats.sem(actual), stats.sem(expected))
    assert abs(actual.mean() - expected.mean()) < 4 * standard_error


def test_ratings_agree_with_numpy():
    env = Ratings(ratings=RATINGS, **PARAMETERS)
    features, tasks = build_rating_tasks(RATINGS, 3, 5)
    np.testing.assert_allclose(np.abs(list(env.features.values())), np.abs(features), atol=1e-8)
    result = simulate(LinTS(), env, seeds=512)
    assert_same_mean(
        result.regret.values, simulate_thompson_sampling(tasks, env.problem, **PARAMETERS)
    )
    counts = json.loads(result.attrs["data_read"])[0]["ratings"]["counts"]
    assert counts["users_played"] == len(tasks)
    assert counts["users_with_fewer_than_K_ratings"] == (RATINGS.user.value_counts() < 5).sum() > 0


def test_labelled_data_agree_with_numpy():
    env = Labelled(features=FEATURES, labels=LABELS, **PARAMETERS)
    result = simulate(LinTS(), env, seeds=512)
    assert_same_mean(
        result.regret.values,
        simulate_thompson_sampling(build_class_tasks(3), env.problem, **PARAMETERS),
    )


def test_a_played_users_ratings_change_neither_features_nor_scale():
    env = Ratings(ratings=RATINGS, **PARAMETERS)
    user = int(env.played_users[0])
    is_user_row = RATINGS.user == user
    changed = RATINGS.assign(rating=RATINGS.rating.mask(is_user_row, 1000.0)).drop(
        RATINGS.index[is_user_row][0]
    )
    changed.loc[-1] = user, -5, 77.0  # An item that no other user rated.
    changed_env = Ratings(ratings=changed, missing=[], **PARAMETERS)
    assert all(
        (changed_env.features[item] == vector).all() for item, vector in env.features.items()
    )
    assert not changed_env.features["-5"].any()
    assert (changed_env._rewards[-20:] == env._rewards[-20:]).all()
    is_played = RATINGS.user.astype(str).isin(env.played_users)
    unplayed_changed = RATINGS.assign(rating=RATINGS.rating.where(is_played, 1.0 * RATINGS.item))
    assert (
        Ratings(ratings=unplayed_changed, **PARAMETERS).features["0"] != env.features["0"]
    ).all()


def test_equal_features_give_the_regret_of_a_random_choice():
    """All but one example have equal features, so no policy can beat a random choice among them."""
    features = np.append(np.zeros(399), 1.0)[:, None]
    env = Labelled(features=features, labels=np.arange(400) % 2, K=4, N=50, tau=2)
    expected_regret = 100 * (1 - 2 * stats.hypergeom.pmf(0, 400, 200, 4))
    regret = simulate(LinUCB(), env, seeds=256).regret.values
    assert abs(regret.mean() - expected_regret) < 4 * stats.sem(regret) + 1


def test_offers_are_uniform_over_ordered_choices():
    draws = jax.vmap(lambda key: sample_without_replacement(key, 5, 3))(
        jax.random.split(jax.random.key(0), 6000)
    )
    unique_draws, counts = np.unique(draws, axis=0, return_counts=True)
    assert list(map(tuple, unique_draws)) == list(itertools.permutations(range(5), 3))
    assert stats.chisquare(counts).pvalue > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    "policy",
    [
        E2D(),
        *(LinTS(prior=prior) for prior in ("isotropic", "cycles", "hierarchical", "tracking")),
        LinUCB(prior="learned"),
    ],
    ids=range(6),
)
def test_policies_for_fresh_arms_outperform_random_in_both_precisions(policy):
    env = Ratings(ratings=RATINGS, **PARAMETERS | {"N": 100})
    result = simulate(policy, env, seeds=64, dtype="float64")
    baseline = simulate(Random(), env, seeds=64, dtype="float64")
    assert result.regret.mean() < 0.8 * baseline.regret.mean()
    assert "subspace_error" not in result
    assert_same_mean(simulate(policy, env, seeds=64).regret.values, result.regret.values)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (SeqRepL(), "SeqRepL pulls the same arms .* Use lints"),
        (LinTS(lazy=0.3), "Leave lazy out"),
        (LinTS(prior="told"), 'LinTS with Told must be told .* prior = "learned"'),
        (LinUCB(in_subspace=True), "LinUCB must be told"),
    ],
)
def test_unsupported_policies_are_rejected_by_name(policy, message):
    for env in (Ratings(ratings=RATINGS), Labelled(features=FEATURES, labels=LABELS)):
        with pytest.raises(ImpossibleError, match=message):
            simulate(policy, env, seeds=2)


@pytest.mark.slow
def test_a_sweep_factorises_once_for_each_version_of_the_file(run_cli, tmp_path, monkeypatch):
    svds_spy = mock.Mock(wraps=ratings_module.svds)
    monkeypatch.setattr(ratings_module, "svds", svds_spy)
    env = 'name = "ratings"\nratings = "r.csv"\nd = [2, 3]\nK = 5\nN = [10, 20]\ntau = 3'
    (tmp_path / "s.toml").write_text(f'seeds = 4\n[env]\n{env}\n[[policy]]\nname = "random"')
    regrets = []
    for table in (RATINGS, RATINGS.assign(rating=RATINGS.rating**2)):
        table.to_csv(tmp_path / "r.csv", index=False)
        assert run_cli("sweep", "s.toml", "--out", "a").returncode == 0
        regrets.append(repjax.load(tmp_path / "a").regret)
    assert svds_spy.call_count == 2
    assert (regrets[0] != regrets[1]).all()
    version_files = tmp_path.glob("a/provenance/*/versions.json")
    assert len({path.read_text() for path in version_files}) == 2


def test_every_label_format_gives_the_same_classes(tmp_path):
    frame = pd.DataFrame(FEATURES).add_prefix("x")
    labelled_frame = frame.assign(kind=LABELS)
    np.save(tmp_path / "y.npy", LABELS)
    np.savetxt(tmp_path / "y.txt", CLASS_INDICES)
    frame.to_csv(tmp_path / "x.csv")
    labelled_frame.to_csv(tmp_path / "all.csv", sep=";", decimal=",", index=False)
    labelled_frame.kind.to_csv(tmp_path / "y.csv", index=False)
    pd.Series(CLASS_INDICES).to_csv(tmp_path / "index.csv")
    expected = Labelled(features=FEATURES, labels=LABELS)
    files = [tmp_path / name for name in ("y.npy", "y.txt", "y.csv", "index.csv")]
    for parameters in [
        *({"features": tmp_path / "x.csv", "labels": file} for file in files),
        *(
            {"features": frame, "labels": y}
            for y in (list(LABELS), labelled_frame.kind, CLASS_INDICES[:, None])
        ),
        *({"features": x, "label_column": "Kind"} for x in (labelled_frame, tmp_path / "all.csv")),
        {"features": np.column_stack([CLASS_INDICES, FEATURES]), "label_column": 1},
    ]:
        np.testing.assert_allclose(Labelled(**parameters)._features, expected._features, atol=1e-9)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (LABELS[1:], "has 119 labels, and features has 120 rows"),
        (["label", *LABELS[1:]], "has 119 labels"),
        (["kind", *LABELS[1:]], 'has 119 labels below "kind"'),
        ([*LABELS[1:], "Ant"], 'the classes "Ant" and "ant"'),
        (["ant", *LABELS], "has 121 lines"),
        ([f"{label},{label}" for label in LABELS], "label_column"),
        (["ant"] * 120, "needs two classes"),
    ],
    ids=range(7),
)
def test_labels_that_do_not_match_are_rejected(tmp_path, lines, message):
    (tmp_path / "y.csv").write_text("\n".join(lines))
    with pytest.raises(InputError, match=message):
        Labelled(features=FEATURES, labels=tmp_path / "y.csv")


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"K": 51}, "K = 51 is more than any played"),
        ({"d": 46}, "d = 46 is more than the 45 features"),
        ({"ratings": RATINGS.assign(rating=1)}, "must differ"),
        ({"ratings": "nowhere.csv"}, '^ratings "nowhere.csv" cannot be read'),
        ({"ratings": RATINGS.to_numpy()}, r"dense array .* columns = \[1, 2, 3\]"),
    ],
)
def test_unusable_ratings_are_rejected(parameters, message):
    with pytest.raises(InputError, match=message):
        Ratings(**{"ratings": RATINGS} | parameters)
