import numpy as np
import pytest
import xarray as xr

import repjax
from repjax import InputError, RepjaxWarning
from repjax.sweep.store.result_chunks import ChunkStore

SCALES = [0.01, 0.1, 1, 10]
ENV = {"name": "subspace", "d": 6, "r": 2, "N": 1e4, "tau": [5, 20], "noise": [0.1, 1]}
TUNED = {"name": "re", "explore_scale": SCALES, "tune": True}


def run_policy_table(policy=TUNED, out=None, **options):
    spec = {"seeds": 32, "env": ENV, "policy": [policy]} | options
    return repjax.run_sweep(spec, out, progress=False)


@pytest.fixture(scope="module")
def tuned_results():
    return run_policy_table()


def test_each_cell_runs_the_best_candidate_on_the_evaluation_seeds(tuned_results):
    """Exploring for s·d√N rounds costs d√N(s + σ²/2s), which is least near s = σ."""
    assert list(tuned_results.policy.values) == ["re"]
    chosen = tuned_results.tuned_explore_scale.sel(policy="re")
    assert (chosen == tuned_results.noise).all()
    for noise in (0.1, 1):
        untuned_regret = run_policy_table({"name": "re", "explore_scale": noise}).regret
        np.testing.assert_allclose(
            tuned_results.regret.sel(noise=noise), untuned_regret.sel(noise=noise), rtol=1e-6
        )


@pytest.mark.slow
def test_the_choice_does_not_use_the_evaluation_seeds():
    """A choice made on the evaluation seed would always have the least regret on that seed."""
    similar_candidates = {"name": "re", "explore_scale": np.linspace(0.6, 0.8, 9).tolist()}
    options = {"seeds": 1, "env": ENV | {"noise": 1, "tau": 1, "N": [1e4, 2e4, 3e4, 4e4, 5e4]}}

    def compute_min_regrets(policy):
        return np.array(
            [run_policy_table(policy, seed=n, **options).regret.min("policy") for n in range(6)]
        )

    with pytest.warns(RepjaxWarning, match="edge"):
        tuned_regrets = compute_min_regrets(similar_candidates | {"tune": True})
    best_regrets = compute_min_regrets(similar_candidates)
    assert (tuned_regrets >= best_regrets).all() and (tuned_regrets > best_regrets).any()


def test_a_value_on_the_edge_is_warned_of_and_reported(tmp_path):
    with pytest.warns(RepjaxWarning, match="edge of its list for explore_scale, in 2 of"):
        results = run_policy_table(TUNED | {"explore_scale": SCALES[1:]}, tmp_path)
    repjax.report.write_report(repjax.load(tmp_path), tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "explore_scale = 0.1†" in page and "explore_scale = 1<" in page and "extend" in page
    assert (results.tuning_edge.sel(noise=1) == "").all()


def test_a_resumed_sweep_repeats_no_trial(tuned_results, tmp_path, monkeypatch):
    added_hashes = []
    add_chunk = ChunkStore.add_chunk

    def add_or_interrupt(self, chunk):
        if len(added_hashes) == 7:
            added_hashes.append(None)
            raise KeyboardInterrupt
        added_hashes.append(chunk.work_hash)
        add_chunk(self, chunk)

    monkeypatch.setattr(ChunkStore, "add_chunk", add_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_policy_table(out=tmp_path)
    xr.testing.assert_allclose(run_policy_table(out=tmp_path).regret, tuned_results.regret)
    assert len(added_hashes) - 1 == len(set(added_hashes)) - 1 == 4 * len(SCALES) + 4


@pytest.mark.slow
def test_shards_and_workers_give_the_same_results(run_cli, tuned_results, tmp_path):
    env = "\n".join(f"{key} = {value!r}" for key, value in ENV.items())
    policy = f"name = 're'\nexplore_scale = {SCALES}\ntune = true"
    (tmp_path / "s.toml").write_text(f"seeds = 32\n[env]\n{env}\n[[policy]]\n{policy}")
    for n, extra_arguments in ((1, []), (2, ["--workers", 1])):
        assert (
            run_cli("sweep", "s.toml", "--out", n, "--shard", f"{n}/2", *extra_arguments).returncode
            == 0
        )
    assert "explore_scale = 0.1" in run_cli("merge", 1, 2, "--out", "all").stdout
    merged = repjax.load(tmp_path / "all")
    for name in ("regret", "tuned_explore_scale"):
        xr.testing.assert_allclose(merged[name], tuned_results[name], rtol=1e-4)
    assert run_cli("export", "all", "a.csv").returncode == 0
    assert "tuned_explore_scale" in (tmp_path / "a.csv").read_text().partition("\n")[0]
    assert run_cli("sweep", "s.toml", "--dry-run").returncode == 0


@pytest.mark.parametrize(
    ("policy", "message"),
    [({"name": "re", "tune": True}, "tune"), (TUNED | {"tune": "yes"}, "true or false")],
)
def test_an_invalid_tune_value_is_rejected(policy, message):
    with pytest.raises(InputError, match=message):
        run_policy_table(policy)


def test_a_tie_gives_one_choice_in_any_order_and_a_warning():
    """Each of these scales explores for the whole task."""
    for scales in ([1e3, 1e4, 1e5], [1e5, 1e4, 1e3], [1e4, 1e5, 1e3]):
        with pytest.warns(
            RepjaxWarning, match="tie between values of explore_scale, in 4"
        ) as caught_warnings:
            results = run_policy_table(TUNED | {"explore_scale": scales})
        assert len(caught_warnings) == 1 and (results.tuning_edge == "").all()
        assert (results.tuned_explore_scale == 1e3).all()
        assert (results.tuning_tie == "explore_scale").all()
