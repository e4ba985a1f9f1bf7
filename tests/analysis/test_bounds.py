import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import repjax
from repjax import InputError, fit_scaling
from repjax.analysis import Estimate
from repjax.analysis.expression import Expression
from repjax.protocols import Phase, PhasedPolicy, Pulls


class ZeroPuller(PhasedPolicy):
    """Without noise: n√N pulls of 0, which cost ‖θ‖ each, then one of each axis."""

    n: float = 1.0

    def phases(self):
        d = self.problem.d
        pull_count = self.n * self.problem.N**0.5
        zero_pulls = Pulls(pull_count[None].round(), np.zeros((1, d)))
        return [
            Phase(lambda _: zero_pulls, lambda task, *_: task.note),
            Phase(lambda _: Pulls(np.ones(d))),
        ]


def run_policies(env, *policies):
    return repjax.run_sweep({"seeds": 32, "env": env, "policy": list(policies)}, progress=False)


@pytest.fixture(scope="module")
def zero_puller_results():
    env = {"name": "switching", "d": 2, "r": 1, "noise": 0, "N": [1e6, 1e8], "tau": [2, 4, 8]}
    return run_policies(
        env | {"contexts": [1, 2, 8]}, {"name": ZeroPuller, "label": "w", "n": [1, 3, 9]}
    )


def test_true_bound_recovers_constant_along_a_policy_parameter(zero_puller_results):
    fit = fit_scaling(zero_puller_results, "w", bound="contexts*tau*n*sqrt(N)")
    assert (fit.verdict, fit.cells) == ("consistent", 54)
    assert fit.constants["first"].value == pytest.approx(1, abs=2e-3)
    exponents = {axis: estimate.value for axis, estimate in fit.exponents["first"].items()}
    assert exponents == pytest.approx({"N": 0.5, "tau": 1, "contexts": 1, "n": 1}, abs=2e-3)


@pytest.mark.parametrize(
    ("bound", "axis"),
    [
        ("sqrt(contexts)*tau*n*sqrt(N)", "contexts"),
        ("contexts*tau*sqrt(n*N)", "n"),
        ("contexts*tau*sqrt(N)", "n"),
        ("contexts*n*sqrt(tau*N)", "tau"),
        ("contexts*tau*n*log(N)", "N"),
    ],
)
def test_false_bound_is_rejected_along_the_violated_axis(zero_puller_results, bound, axis):
    fit = fit_scaling(zero_puller_results, "w", bound=bound, resamples=20)
    assert fit.verdict == "inconsistent"
    assert [name for name, slope in fit.residual_slopes.items() if slope.value > 0.15] == [axis]


def test_parameter_tuned_only_by_another_policy_remains_an_axis(zero_puller_results):
    untuned = zero_puller_results.regret.isel(seed=0).where(False).assign_attrs(tuned=1)
    results = zero_puller_results.assign(tuned_n=untuned.variable)
    fit = fit_scaling(results, "w", bound="contexts*tau*sqrt(n*N)", resamples=20)
    assert fit.verdict == "inconsistent"


@pytest.mark.slow
def test_noise_and_arms_are_axes():
    """RE commits at a cost of σ²(d − 1)√N/2. Random loses the best of K arms' means."""
    env = {"name": "subspace", "d": 6, "r": 2, "N": [1e8, 1e10], "tau": 20, "noise": [1, 3, 9]}
    results = run_policies(env, {"name": "re"})
    fit = fit_scaling(results, bound="tau*d*sqrt(N) + tau*(d - 1)*noise**2*sqrt(N)")
    assert fit.verdict == "consistent"
    constants = [estimate.value for estimate in fit.constants.values()]
    assert constants == pytest.approx([1, 0.5], rel=0.1)
    assert fit_scaling(results, bound="tau*d*noise*sqrt(N)").verdict == "inconsistent"
    assert fit_scaling(results, bound="tau*d*sqrt(N)", where="noise < 2").verdict == "inconclusive"
    arms = run_policies(
        {"name": "arms", "d": 30, "K": [2, 4, 16], "N": 20, "fresh": True}, {"name": "random"}
    )
    assert fit_scaling(arms, bound="N*log(K)").verdict == "consistent"
    assert fit_scaling(arms, bound="N").verdict == "inconclusive"  # It may hide that logarithm.


def test_explicit_paper_bound_matches_default_fit(small_sweep):
    results = repjax.load(small_sweep)
    default = fit_scaling(results, "seqrepl(c1=2)")
    custom = fit_scaling(results, "seqrepl(c1=2)", bound="d*sqrt(τ*r*N) + tau*r*sqrt(N)")
    assert custom.constants == default.constants
    assert "d√(τrN) + τr√N" in repr(custom)


def test_report_uses_custom_bound(zero_puller_results, tmp_path):
    repjax.report.write_report(
        zero_puller_results, tmp_path, bound="contexts*tau*n*sqrt(N)", where="n < 9"
    )
    entry = json.loads((tmp_path / "fit.json").read_text())["w"]
    assert (entry["verdict"], entry["cells"], entry["cells_left_out"]) == ("consistent", 36, 18)
    assert entry["bound_latex"] in (tmp_path / "exponents.tex").read_text()
    with pytest.raises(InputError, match='bound uses "K"'):
        repjax.report.write_report(zero_puller_results, tmp_path, bound="K")
    with pytest.raises(InputError, match="logs = -1 is too small"):
        repjax.report.write_report(zero_puller_results, tmp_path, logs=-1)
    assert "follow contexts·τ·n·√N?" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bound": "tua*N"}, 'uses "tua".*Did you mean "tau"'),
        ({"bound": "N + log(contexts)"}, r"log\(contexts\), which is 0 at contexts = 1"),
        ({"bound": "N - tau"}, "-tau, which is -2"),
        ({"bound": "9**9**9**9"}, "which is inf"),
        ({"bound": "N^2"}, r"Write a power with \*\*"),
        ({"bound": "2N"}, "cannot be read"),
        ({"bound": "print(N)"}, "not allowed"),
        ({"bound": "N.real"}, "not allowed"),
        ({"bound": "N > 1"}, "not allowed"),
        ({"bound": "N+" * 300 + "N"}, "500 or fewer"),
        ({"bound": "-" * 40 + "N"}, "nested over 30"),
        ({"bound": 3}, "must be a non-empty string"),
        ({"bound": "N", "where": "N"}, "not a comparison"),
        ({"bound": "N", "where": "N < 0"}, "holds in no cell"),
    ],
)
def test_invalid_formula_raises_descriptive_error(zero_puller_results, options, message):
    with pytest.raises(InputError, match=message):
        fit_scaling(zero_puller_results, "w", **options)


FORMULAS = st.recursive(
    st.sampled_from(["d", "N", "2", "0.5"]),
    lambda x: st.builds(
        str.format, st.sampled_from(["({}+{})", "{}*{}", "{}/({})", "min({},{})", "sqrt({})"]), x, x
    ),
    max_leaves=8,
)


@given(FORMULAS)
def test_formula_value_matches_python_eval(text):
    parameters = {"d": 3.0, "N": 7.0}
    expected = eval(text, parameters | {"sqrt": np.sqrt})
    terms = Expression.from_text("bound", text).terms
    assert sum(term(parameters) for term in terms) == pytest.approx(expected)


def test_estimate_shows_enough_decimals_to_distinguish_endpoints():
    assert str(Estimate(0.53312, 0.53291, 0.53338)) == "0.5331 [0.5329, 0.5334]"
    assert str(Estimate(2.52, 2.5, 2.54)) == "2.520 [2.500, 2.540]"
