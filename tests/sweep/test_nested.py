import json

import numpy as np
import pytest
from custom import Delegating, FirstAxis

import repjax
from repjax import InputError, RepjaxWarning
from repjax.analysis.parameters import get_policy_parameters
from repjax.envs import Subspace
from repjax.policies import RE, LinTS, SeqRepL
from repjax.priors import Learned
from repjax.protocols import PhasedPolicy, Policy, param
from repjax.report.scaling import group_policies_by_axis
from repjax.sweep.plan import make_plan
from repjax.sweep.spec import read_spec

ENV = {"name": "subspace", "d": 3, "r": 1, "N": 40, "tau": 4}
AXIS_ENV = {"name": "dataset", "tasks": np.array([[1.0, 0]]), "r": 1, "N": 10, "noise": 0}


class Ensemble(FirstAxis):
    experts: tuple[Policy, ...] = (RE(),)
    spare: PhasedPolicy | None = None


class Shrinking(Delegating):
    """Around `FirstAxis` on `AXIS_ENV`, its regret is 10(1 − the product of the two scales)."""

    scale: float = param(1.0, low=0, high=1)

    def act(self, state, observation, key):
        return self.scale * super().act(state, observation, key)


def plan_policies(**table):
    spec = read_spec({"env": ENV, "policy": [table]})
    labels = [swept_policy.label.partition("(")[2][:-1] for swept_policy in spec.swept_policies]
    return labels, [planned.job.policy for planned in make_plan(spec).planned_jobs]


def run_policy_table(env, **table):
    return repjax.run_sweep({"seeds": 4, "env": env, "policy": [table]}, progress=False)


@pytest.mark.slow
def test_a_table_for_an_inner_policy_runs_as_the_object_does():
    table = {"name": "custom:Delegating", "inner": {"name": "seqrepl", "c1": [1, 2]}}
    results = run_policy_table(ENV, **table)
    assert list(results.policy) == [f"custom:Delegating(inner=seqrepl(c1={c}))" for c in (1, 2)]
    assert json.loads(results.spec)["policy"] == [table]
    assert list(get_policy_parameters(results)["c1"]) == [1, 2]
    expected = repjax.simulate(Delegating(SeqRepL(c1=1)), Subspace(d=3, r=1, N=40, tau=4), seeds=4)
    np.testing.assert_allclose(results.regret[0], expected.regret, rtol=1e-5)


def test_names_tables_and_objects_nest_at_any_depth():
    nested_table = {"name": "lints", "prior": {"name": "learned", "pace": [4, 5]}}
    labels, policies = plan_policies(
        name=Delegating, inner=["lints", RE(), {"name": Delegating, "inner": nested_table}]
    )
    assert labels[-1] == "inner=custom:Delegating(inner=lints(prior=learned(pace=5)))"
    assert policies[-2:] == [Delegating(Delegating(LinTS(prior=Learned(pace)))) for pace in (4, 5)]


def test_a_tuple_of_policies_is_one_value_and_lists_of_those_or_within_are_axes():
    labels, policies = plan_policies(
        name=Ensemble, experts=["re", {"name": "lints", "v": [1, 2]}], spare="re"
    )
    assert labels == ["experts=[re, lints(v=1)]", "experts=[re, lints(v=2)]"]
    assert policies == [Ensemble(experts=(RE(), LinTS(v=v)), spare=RE()) for v in (1, 2)]
    _, policies = plan_policies(name=Ensemble, experts=[["lints"], ["re", "re"], ["lints"]])
    assert [ensemble.experts for ensemble in policies] == [(LinTS(),), (RE(), RE())]


def test_parameters_with_one_name_are_qualified_by_their_path(tmp_path, monkeypatch):
    experts = [{"name": "lints", "v": 2, "lazy": 3}, LinTS(v=4)]
    (swept_policy,) = read_spec(
        {"env": ENV, "policy": {"name": Ensemble, "experts": experts}}
    ).swept_policies
    expected_values = {"experts_1_v": 2, "experts_2_v": 4, "lazy": 3}
    assert swept_policy.untuned_values.items() >= expected_values.items()
    assert "v" not in swept_policy.untuned_values

    inner = {"name": FirstAxis, "scale": [0.25, 0.5]}
    results = run_policy_table(AXIS_ENV, name=Shrinking, label="s", scale=[0.5, 1], inner=inner)
    monkeypatch.setattr("repjax.report.page.generate_figures", lambda *_: [])
    fits = repjax.report.write_report(results, tmp_path, bound="1*(1 - scale*inner_scale)")
    assert fits["s"].constants["first"].value == pytest.approx(10)
    assert list(group_policies_by_axis(results, "inner_scale").values()) == [[0, 1], [2, 3]]
    assert list(group_policies_by_axis(results, "scale").values()) == [[0, 2], [1, 3]]


def test_tuning_chooses_an_inner_parameter_and_uses_its_limits_for_the_edge():
    inner = {"name": FirstAxis, "scale": [0.5, 1]}
    with pytest.warns(RepjaxWarning, match="edge of its list for inner_scale,"):
        results = run_policy_table(AXIS_ENV, name=Shrinking, scale=0.5, inner=inner, tune=True)
    assert results.tuned_inner_scale == 1 and (results.regret == 5).all()
    assert get_policy_parameters(results)["scale"] == 0.5


def test_a_bound_can_name_a_fixed_parameter_of_a_tuned_inner_policy():
    inner = {"name": Shrinking, "scale": 0.5, "inner": {"name": FirstAxis, "scale": [0.5, 1]}}
    with pytest.warns(RepjaxWarning, match="edge"):
        values = get_policy_parameters(
            run_policy_table(AXIS_ENV, name=Delegating, inner=inner, tune=True)
        )
    assert (values["inner_scale"], values["inner_inner_scale"]) == (0.5, 1)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"name": Delegating}, "needs a value for inner"),
        ({"name": Delegating, "inner": "learned"}, 'inner: name = "learned" is not known'),
        ({"name": Delegating, "inner": {"name": "lints", "vv": 1}}, 'inner: has no key "vv"'),
        ({"name": Delegating, "inner": Learned()}, "inner: .* subclass of repjax.protocols.Policy"),
        ({"name": Ensemble, "spare": "lints"}, 'spare: name = "lints" .* subclass of PhasedPolicy'),
        ({"name": Ensemble, "experts": "re"}, 'experts: "re" must be a list'),
    ],
)
def test_the_error_names_an_invalid_inner_policy(table, message):
    with pytest.raises(InputError, match=message):
        plan_policies(**table)


def test_a_field_with_a_reserved_name_is_rejected():
    class Tuning(FirstAxis):
        tune: bool = False

    class ParallelSubspace(Subspace):
        parallel: bool = False

    for env, policy, name in (
        (ENV, {"name": Tuning}, "tune"),
        (ParallelSubspace(), RE(), "parallel"),
    ):
        with pytest.raises(InputError, match=f'has a field "{name}", which specs use. Rename it'):
            read_spec({"env": env, "policy": policy})
