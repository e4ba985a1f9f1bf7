"""Metrics in specs: stored, resumed, tuned for, sent to workers and exported."""

import json

import numpy as np
import pandas as pd
import pytest
from user_metrics import RecommendedMean

import repjax
from repjax import ImpossibleError, InputError, RepjaxWarning, SimulationError
from repjax.envs import Subspace
from repjax.metrics import Metric
from repjax.policies import RE

ENV = {"name": "subspace", "d": 3, "r": 1, "N": 10_000, "tau": [2, 4]}
METRIC_SOURCE = """
from repjax.metrics import Metric

class Failures(Metric):
    tolerance: float = 0.0

    def measure_task(self, outcome):
        return outcome.gap > self.tolerance
"""
SPEC = """
seeds = 32
metrics = ["simple_regret", { name = "spec_metrics:Failures", tolerance = %s }]
env = { name = "subspace", d = 3, r = 1, N = 1e4, tau = [2, 4] }
policy = [{ name = "re" }]
"""


def run_spec(out=None, policy=({"name": "re"},), **keys):
    spec = {"seeds": 32, "env": ENV, "policy": policy} | keys
    return repjax.run_sweep(spec, out, progress=False)


def test_a_metric_added_to_a_finished_sweep_is_computed(tmp_path):
    plain = run_spec(tmp_path)
    measured = run_spec(tmp_path, metrics=["simple_regret"])
    np.testing.assert_allclose(measured.regret, plain.regret, rtol=1e-6)
    assert json.loads(repjax.load(tmp_path).attrs["metrics"]) == ["simple_regret"]
    for tau in (2, 4):  # The shorter cell is a prefix of the longer, and has its own mean.
        env = Subspace(d=3, r=1, N=10_000, tau=tau)
        expected = repjax.simulate(RE(), env, seeds=32, metrics=["simple_regret"]).simple_regret
        np.testing.assert_allclose(measured.simple_regret.sel(policy="re", tau=tau), expected, 1e-5)
    assert "simple_regret" not in run_spec(tmp_path)


def test_a_metric_beside_the_spec_is_recomputed_for_a_new_parameter_and_exported(run_cli, tmp_path):
    (tmp_path / "spec_metrics.py").write_text(METRIC_SOURCE)
    for tolerance, failure_rate in (0, 1), (2, 0):
        (tmp_path / "spec.toml").write_text(SPEC % tolerance)
        assert run_cli("sweep", "spec.toml", "--out", "out").returncode == 0
        assert run_cli("export", "out", "rows.csv").returncode == 0
        rows = pd.read_csv(tmp_path / "rows.csv")
        assert len(rows) == 64 and (rows.failures == failure_rate * rows.tau).all()
    assert len(list(tmp_path.glob("out/provenance/*/spec_metrics.py"))) == 2


def test_more_seeds_extend_a_stored_metric(tmp_path):
    run_spec(tmp_path, seeds=8, metrics="simple_regret")
    extended = run_spec(tmp_path, metrics="simple_regret")
    expected = run_spec(metrics="simple_regret")
    for name in ("simple_regret", "simple_regret_curve", "simple_regret_curve_se"):
        np.testing.assert_allclose(extended[name], expected[name], rtol=1e-5)
    assert len(list(tmp_path.glob("pieces/*.8-32.npz"))) == 2


@pytest.mark.slow
def test_batched_cells_bind_a_metric_to_their_own_problems():
    class Horizon(Metric):
        def measure_task(self, outcome):
            return self.problem.N

    results = run_spec(seeds=4, env=ENV | {"N": [100, 200, 300, 400]}, metrics=[Horizon()])
    assert (results.horizon == results.N * results.tau).all()


@pytest.mark.slow
def test_workers_receive_metrics_from_a_script_and_from_a_module():
    class Doubled(Metric):
        factor: float = 2.0

        def measure_task(self, outcome):
            return self.factor * outcome.regret

    spec = {"seeds": 32, "env": ENV, "policy": [RE()], "metrics": [Doubled(), RecommendedMean()]}
    remote = repjax.run_sweep(spec, workers=1, progress=False)
    np.testing.assert_allclose(remote.doubled, 2 * remote.regret, rtol=1e-5)
    local = repjax.run_sweep(spec, progress=False)
    np.testing.assert_allclose(remote.recommended_mean, local.recommended_mean, rtol=1e-5)


def test_tuning_minimises_the_metric_that_each_policy_names(tmp_path):
    """Regret is least near explore_scale = σ, and more exploration always helps the estimate."""
    tuned = {"name": "re", "explore_scale": [0.1, 1, 10], "tune": True}
    policies = [tuned, tuned | {"tune_metric": "simple_regret"}]
    with pytest.warns(RepjaxWarning, match="edge"):
        results = run_spec(tmp_path, policies, metrics=["simple_regret"])
    assert results.tune_metric.values.tolist() == ["regret", "simple_regret"]
    assert results.tuned_explore_scale.values.tolist() == [[1, 1], [10, 10]]


@pytest.mark.slow
def test_tuning_fails_on_a_diagnostic_that_some_seeds_lack():
    # No basis has been fitted after one task.
    policy = {"name": "seqrepl", "c1": [2, 3], "tune": True, "tune_metric": "subspace_error"}
    with pytest.raises(SimulationError, match="the mean of subspace_error is nan"):
        run_spec(policy=[policy], env=ENV | {"tau": 1})


TUNED = {"name": "re", "explore_scale": [1, 2], "tune": True}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"metrics": ["sample_counts"]}, 'metrics: .* Did you mean "sample_count"'),
        ({"metrics": [{"name": "user_metrics:Violations", "flor": 1}]}, 'Did you mean "floor"'),
        ({"metrics": [{"name": "user_metrics:Violations", "floor": [1, 2]}]}, "is a list"),
        ({"metrics": ["custom:FirstAxis"]}, "must name one subclass of repjax.metrics.Metric"),
        ({"metrics": 3}, "must name one subclass"),
        ({"policy": [TUNED | {"tune_metric": "simple_regret"}]}, "must be in the spec's list"),
        ({"policy": [{"name": "re", "tune_metric": "regret"}]}, "Set tune = true too"),
        ({"policy": [TUNED | {"tune_metric": ["regret"]}]}, "must be one name"),
    ],
)
def test_invalid_keys_are_rejected_before_anything_runs(keys, message, tmp_path):
    with pytest.raises(InputError, match=message):
        run_spec(tmp_path / "out", **keys)
    assert not (tmp_path / "out").exists()


def test_a_policy_without_a_recommendation_is_rejected_before_anything_runs():
    with pytest.raises(ImpossibleError, match=r"No cell can run.*Random has no `recommend`"):
        run_spec(policy=[{"name": "re"}, {"name": "random"}], metrics=["simple_regret"])
