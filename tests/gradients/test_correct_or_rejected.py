"""The gradient in each traced parameter of each built-in is that of the mean, or is rejected."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from agreement import compute_standard_error
from custom import wrap_in_play_order

import repjax
from repjax._config import registry
from repjax._config.parameters import get_parameters
from repjax.envs import Subspace
from repjax.policies import SeqRepL

REGISTRIES = {
    "policy": registry.POLICIES,
    "prior": registry.PRIORS,
    "belief": registry.BELIEFS,
    "env": registry.ENVIRONMENTS,
}


class Case(NamedTuple):
    """Each component is a pair of a registered name and its parameters."""

    policy: tuple
    env: tuple
    correct: str = ""
    """The parameters that have a gradient, as space-separated paths such as "env.noise"."""
    rejected: str = ""
    """The paths of the parameters whose gradient raises InputError."""
    message: str = ""
    """A pattern that this error matches."""
    prior: tuple | None = None
    belief: tuple | None = None

    def get_value(self, path):
        role, parameter = path.split(".")
        _, parameters = getattr(self, role)
        return 1.0 * np.array(parameters[parameter])

    def build_component(self, role, values_by_path, **members):
        name, parameters = getattr(self, role)
        overrides = {
            path.removeprefix(f"{role}."): value
            for path, value in values_by_path.items()
            if path.startswith(f"{role}.")
        }
        component_class = registry.resolve_name(name, REGISTRIES[role])
        return component_class(**parameters | overrides | members)

    def compute_regret(self, values_by_path, key, engine="rounds"):
        members = {
            role: self.build_component(role, values_by_path)
            for role in ("prior", "belief")
            if getattr(self, role)
        }
        policy = self.build_component("policy", values_by_path, **members)
        env = self.build_component("env", values_by_path)
        return repjax.rollout(policy, wrap_in_play_order(policy, env), key, engine=engine).regret

    def __str__(self):
        components = self.policy, self.prior, self.belief, self.env
        return "-".join(name for name, _ in filter(None, components))


SMALL = {"d": 3, "r": 2, "N": 16, "tau": 3, "noise": 0.5}
SHAPE_PARAMETERS = SMALL | {"norm_min": 0.8, "norm_max": 1.3, "condition": 3.0, "off_subspace": 0.2}
SHAPE_PATHS = "env.noise env.norm_min env.norm_max env.condition env.off_subspace"
INTEGER_PATHS = "env.N env.tau env.reveal_at"
REVEALED = {"reveal_at": (0, 1)}
BALL = "subspace", SMALL
LONG = "subspace", SMALL | {"N": 30, "tau": 6}
LINE = "subspace", SMALL | {"r": 1}
ARMS = "arms", SHAPE_PARAMETERS | REVEALED | {"K": 5}
CARDS = "wcst", {"rounds": 8, "period": 4}
SWITCHES = SHAPE_PARAMETERS | {"d": 4, "tau": 2, "contexts": 2, "kappa": 0.5, "outlier_rate": 0.2}
CLICKS = "subspace", SMALL | {"rewards": "clicks"}
CLUSTERED = "subspace", SMALL | {"clusters": 2}
RNG = np.random.default_rng(0)
TABLE = {"N": 4, "tau": 2, "K": 2, "noise": 1.0, "norm_max": 1.0}
RATINGS = pd.DataFrame(
    [(user, item, RNG.integers(1, 6)) for user in range(9) for item in range(9)],
    columns=["user", "item", "rating"],
)
LABELLED = {"features": RNG.normal(size=(30, 3)), "labels": np.arange(30) % 3}
TABLE_PATHS = "env.noise env.norm_max env.N env.tau"
TASKS = {"tasks": [[1, 0.2, 0], [0.8, -0.5, 0.1], [0.9, 0.4, 0.3]] * 2, "N": 30, "noise": 0.5}

INTEGER_MESSAGE = "an integer parameter"
LENGTH_MESSAGE = f"rounded length|{INTEGER_MESSAGE}"
ARGMAX_MESSAGE = "argmax"

FULL_EXPLORATION = {"explore_full": 6, "explore_scale": 1.1}
SUBSPACE_EXPLORATION = {"explore_subspace": 4}
CYCLE_PARAMETERS = FULL_EXPLORATION | SUBSPACE_EXPLORATION | {"c1": 1.2}
LENGTH_PATHS = "policy.explore_full policy.explore_scale policy.explore_subspace"
SAMPLING_PARAMETERS = FULL_EXPLORATION | SUBSPACE_EXPLORATION | {"p": 0.3, "learning_rate": 2.0}
DETECTOR_PARAMETERS = CYCLE_PARAMETERS | {"k_c": 2, "delta": 0.9, "xi": 1.0, "repeats": 2}
Q_PARAMETERS = {"epsilon": 0.2, "discount": 0.5, "learning_rate": 0.1}
TS = "lints", {"v": 0.4}
TILTED = {"lam": 0.7, "in_subspace": True, "eps": 0.3}
SCALES = {"mean_scale": 0.6, "task_scale": 0.3}


def format_paths(role, parameters):
    return " ".join(f"{role}.{name}" for name in parameters)


CASES = [
    Case(
        TS,
        ("subspace", SHAPE_PARAMETERS | REVEALED),
        correct=f"policy.v {SHAPE_PATHS}",
        rejected=INTEGER_PATHS,
        message=INTEGER_MESSAGE,
    ),
    Case(("lints", TILTED), BALL, correct="policy.lam policy.eps env.noise"),
    Case(("linucb", {"beta": 0.7}), BALL, correct="policy.beta env.noise"),
    Case(("linucb", {"lam": 0.7, "delta": 0.3}), BALL, correct="policy.lam policy.delta"),
    Case(("linucb", {}), ("dataset", TASKS), rejected="env.noise", message="two ends"),
    Case(("linucb", TILTED), BALL, rejected="policy.eps", message="two ends"),
    Case(("linucb", {}), BALL, rejected="env.noise", message="two ends", prior=("tracking", {})),
    Case(("seqrepl", {}), ("dataset", TASKS | {"r": 2}), rejected="env.noise", message="signs"),
    *(
        Case((name, {}), LINE, rejected="env.noise", message="a line")
        for name in ("seqrepl", "e2tc")
    ),
    *(
        Case(TS, LINE, rejected="policy.v", message="a line", prior=(name, {}))
        for name in ("told", "cycles")
    ),
    Case(
        ("re", {}), ("subspace", SMALL | {"d": 1, "r": 1}), rejected="env.noise", message="a line"
    ),
    Case(("lints", {"v": 0}), BALL, rejected="env.noise", message="a line"),
    Case(
        ("lints", {"lazy": 0.5, "v": 0.4}),
        BALL,
        rejected="policy.lazy policy.v",
        message=LENGTH_MESSAGE,
    ),
    Case(("linucb", {"lazy": 0.5}), BALL, rejected="policy.lazy env.noise", message=LENGTH_MESSAGE),
    Case(
        ("random", {}), ARMS, correct=SHAPE_PATHS, rejected=INTEGER_PATHS, message=INTEGER_MESSAGE
    ),
    Case(TS, ARMS, rejected="policy.v env.noise", message=ARGMAX_MESSAGE),
    Case(("linucb", {"beta": 1.0}), ARMS, rejected="policy.beta", message=ARGMAX_MESSAGE),
    Case(
        ("e2d", TILTED | {"gamma": 5.0}),
        ARMS,
        rejected="policy.lam policy.eps policy.gamma",
        message=ARGMAX_MESSAGE,
    ),
    Case(
        ("phased_elimination", {"delta": 0.1}),
        ARMS,
        rejected="policy.delta env.noise",
        message=LENGTH_MESSAGE,
    ),
    Case(
        ("rage", {"delta": 0.1}), ARMS, rejected="policy.delta env.noise", message="a stopping rule"
    ),
    Case(("mlingreedy", {}), ARMS, rejected="env.noise", message=ARGMAX_MESSAGE),
    Case(("trace_norm", {"scale": 1.0}), ARMS, rejected="policy.scale", message=ARGMAX_MESSAGE),
    Case(
        ("re", FULL_EXPLORATION),
        BALL,
        correct="env.noise",
        rejected=format_paths("policy", FULL_EXPLORATION),
        message=LENGTH_MESSAGE,
    ),
    Case(("re", {}), ARMS, rejected="env.noise", message=ARGMAX_MESSAGE),
    Case(("pege", {}), BALL, correct="env.noise"),
    Case(
        ("oracle", SUBSPACE_EXPLORATION | {"explore_scale": 1.1}),
        BALL,
        correct="env.noise",
        rejected="policy.explore_subspace policy.explore_scale",
        message=LENGTH_MESSAGE,
    ),
    Case(
        ("rt", SUBSPACE_EXPLORATION | {"explore_scale": 1.1, "eps": 0.4}),
        BALL,
        correct="policy.eps env.noise",
        rejected="policy.explore_subspace policy.explore_scale",
        message=LENGTH_MESSAGE,
    ),
    Case(
        ("seqrepl", CYCLE_PARAMETERS),
        LONG,
        correct="env.noise",
        rejected=f"policy.c1 {LENGTH_PATHS}",
        message=LENGTH_MESSAGE,
    ),
    Case(
        ("seqrepl_told", CYCLE_PARAMETERS),
        LONG,
        correct="env.noise",
        rejected=f"policy.c1 {LENGTH_PATHS}",
        message=LENGTH_MESSAGE,
    ),
    Case(
        ("e2tc", {"c1": 0.7, "c2": 0.7}),
        LONG,
        correct="env.noise",
        rejected="policy.c1 policy.c2",
        message=LENGTH_MESSAGE,
    ),
    Case(
        ("adarepl", DETECTOR_PARAMETERS),
        LONG,
        rejected=f"env.noise {format_paths('policy', DETECTOR_PARAMETERS)}",
        message=f"outliers|complement|{LENGTH_MESSAGE}",
    ),
    Case(
        ("adarepl", {"alpha": 0.1, "power": 0.5}),
        LONG,
        rejected="policy.alpha policy.power",
        message="Calibration cannot be traced",
    ),
    Case(
        ("boss", SAMPLING_PARAMETERS | {"radius": 0.5, "experts": 4}),
        LONG,
        rejected=f"env.noise policy.radius {format_paths('policy', SAMPLING_PARAMETERS)}",
        message=f"BOSS|{LENGTH_MESSAGE}",
    ),
    Case(
        ("bress", SAMPLING_PARAMETERS),
        LONG,
        rejected=f"env.noise {format_paths('policy', SAMPLING_PARAMETERS)}",
        message=f"BRESS|{LENGTH_MESSAGE}",
    ),
    Case(("autorepl", {}), LONG, rejected="env.noise", message=f"AutoRepL|{LENGTH_MESSAGE}"),
    Case(("hierts", SCALES), BALL, correct=f"env.noise {format_paths('policy', SCALES)}"),
    Case(("pooled", {"inner": "lints", "oracle": True}), CLUSTERED, correct="env.noise"),
    Case(
        ("club", {"alpha": 0.1, "alpha2": 0.7}),
        BALL,
        rejected="policy.alpha policy.alpha2",
        message="CLUB",
    ),
    *(
        Case(
            ("federated_linucb", parameters),
            ("subspace", SHAPE_PARAMETERS),
            rejected=f"env.noise env.condition {format_paths('policy', parameters)}",
            message="FederatedLinUCB",
        )
        for parameters in ({"threshold": 1.0, "beta": 0.7}, {"lam": 0.7, "delta": 0.3})
    ),
    Case(("wcst_rep", {}), CARDS, rejected="env.rounds env.period", message=INTEGER_MESSAGE),
    Case(
        ("tabular_q", Q_PARAMETERS | {"initial": 0.5}),
        CARDS,
        rejected=f"policy.initial {format_paths('policy', Q_PARAMETERS)}",
        message=f"coin|{ARGMAX_MESSAGE}",
    ),
    Case(
        ("dqn", Q_PARAMETERS | {"target_period": 3}),
        CARDS,
        rejected=f"policy.target_period {format_paths('policy', Q_PARAMETERS)}",
        message=f"coin|{INTEGER_MESSAGE}|{ARGMAX_MESSAGE}",
    ),
    Case(TS, BALL, correct="policy.v", prior=("isotropic", {})),
    Case(
        TS,
        ("gaussian", SCALES | {"d": 3, "N": 16, "tau": 3, "noise": 0.5}),
        correct=f"env.noise {format_paths('env', SCALES)}",
        rejected="env.N env.tau",
        message=INTEGER_MESSAGE,
        prior=("told", {}),
    ),
    Case(
        TS,
        LONG,
        correct="policy.v env.noise",
        rejected="prior.c1",
        message=LENGTH_MESSAGE,
        prior=("cycles", {"c1": 1.2}),
    ),
    Case(
        TS,
        BALL,
        correct=f"policy.v {format_paths('prior', SCALES)}",
        prior=("hierarchical", SCALES),
    ),
    Case(
        TS,
        BALL,
        correct=format_paths("prior", SCALES),
        prior=("hierarchical", SCALES | {"sampled": True}),
    ),
    Case(TS, BALL, rejected="policy.v", message="pooling of variances", prior=("learned", {})),
    Case(
        TS,
        BALL,
        correct="policy.v prior.pace prior.patience",
        prior=("learned", {"pace": 2.0, "patience": 3.0}),
    ),
    Case(
        TS,
        BALL,
        correct="policy.v prior.gain prior.decay",
        prior=("tracking", {"gain": 0.4, "decay": 0.2}),
    ),
    Case(TS, BALL, correct="policy.v belief.gamma", belief=("discounted", {"gamma": 0.8})),
    Case(TS, BALL, correct="policy.v env.noise", belief=("window", {"rounds": 5})),
    Case(
        TS,
        BALL,
        correct="policy.v",
        rejected="belief.rounds",
        message=INTEGER_MESSAGE,
        belief=("restart", {"rounds": 5}),
    ),
    *(
        Case(TS, CLICKS, rejected="policy.v", message="a click", belief=(belief, {}))
        for belief in ("laplace", "exact")
    ),
    Case(
        TS,
        ("switching", SWITCHES | REVEALED),
        correct=f"{SHAPE_PATHS} env.kappa",
        rejected=f"{INTEGER_PATHS} env.contexts env.outlier_rate",
        message=f"coin|{INTEGER_MESSAGE}",
    ),
    Case(
        ("random", {}),
        ("switching", {"d": 3, "r": 1, "N": 4, "lengths": (1, 2)}),
        rejected="env.lengths",
        message=INTEGER_MESSAGE,
    ),
    Case(
        TS,
        ("drifting", SHAPE_PARAMETERS | REVEALED | {"turn": 1.0}),
        correct=f"{SHAPE_PATHS} env.turn",
        rejected=INTEGER_PATHS,
        message=INTEGER_MESSAGE,
    ),
    Case(
        TS,
        ("dataset", TASKS | {"tau": 3}),
        correct="policy.v env.noise",
        rejected="env.N env.tau",
        message=INTEGER_MESSAGE,
    ),
    Case(
        TS,
        ("ratings", TABLE | {"ratings": RATINGS, "d": 2}),
        rejected=TABLE_PATHS,
        message=f"{INTEGER_MESSAGE}|{ARGMAX_MESSAGE}",
    ),
    Case(
        TS,
        ("labelled", TABLE | LABELLED),
        rejected=TABLE_PATHS,
        message=f"{INTEGER_MESSAGE}|{ARGMAX_MESSAGE}",
    ),
]
QUICK_CASES = {"lints-arms", "lints-exact-subspace"}
REVERSE_MODE_CASES = QUICK_CASES | {
    "mlingreedy-arms",
    "re-arms",
    "lints-learned-subspace",
    "club-subspace",
    "federated_linucb-subspace",
}


def select_cases(predicate):
    return [
        pytest.param(case, id=str(case), marks=[] if str(case) in QUICK_CASES else pytest.mark.slow)
        for case in filter(predicate, CASES)
    ]


def collect_tested_parameters():
    """Map each component in `CASES`, as (role, name), to the parameters that have a case."""
    tested = {}
    for case in CASES:
        for role in REGISTRIES:
            if component := getattr(case, role):
                tested.setdefault((role, component[0]), set())
        for path in f"{case.correct} {case.rejected}".split():
            role, parameter = path.split(".")
            name, _ = getattr(case, role)
            tested[role, name].add(parameter)
    return tested


def get_traced_parameters(component_class):
    fields = dataclasses.fields(component_class)
    static_names = {field.name for field in fields if field.metadata.get("static")}
    numeric_names = {
        parameter.name
        for parameter in get_parameters(component_class).values()
        if parameter.kind in (int, float, tuple[int, ...])
    }
    return numeric_names - static_names


def test_every_traced_parameter_of_every_builtin_has_a_case():
    tested = collect_tested_parameters()
    for role, names in REGISTRIES.items():
        for name in names:
            component_class = registry.resolve_name(name, names)
            assert get_traced_parameters(component_class) <= tested[role, name], name


@pytest.mark.optimised
@pytest.mark.parametrize("case", select_cases(lambda case: case.correct))
def test_a_gradient_is_the_finite_difference_of_the_mean(case):
    values = {path: case.get_value(path) for path in case.correct.split()}
    keys = jax.random.split(jax.random.key(0), 2048)
    value_and_grad = jax.jit(jax.vmap(jax.value_and_grad(case.compute_regret), (None, 0)))

    def compute_regrets(path, value):
        regrets, _ = value_and_grad(values | {path: value}, keys)
        return np.asarray(regrets, float)

    _, gradients = value_and_grad(values, keys)
    for path, x in values.items():
        upper_regrets = compute_regrets(path, x * 1.03)
        lower_regrets = compute_regrets(path, x * 0.97)
        differences = (upper_regrets - lower_regrets) / (0.06 * x)
        errors = gradients[path] - differences
        # The second term allows for the finite difference's own truncation error.
        tolerance = 4 * compute_standard_error(errors) + 0.002 * np.abs(differences).mean()
        assert abs(errors.mean()) <= tolerance, (path, gradients[path].mean(), differences.mean())


@pytest.mark.parametrize("case", select_cases(lambda case: case.rejected))
def test_a_gradient_through_a_discontinuity_is_rejected_with_its_name(case):
    for path in case.rejected.split():

        def compute_regret(x, path=path):
            return case.compute_regret({path: x}, jax.random.key(0), "auto")

        jitted_jvp = jax.jit(lambda x: jax.jvp(compute_regret, (x,), (x,)))
        with pytest.raises(repjax.InputError, match=case.message):
            jitted_jvp.lower(jnp.asarray(case.get_value(path)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", select_cases(lambda case: case.rejected and str(case) in REVERSE_MODE_CASES)
)
def test_a_gradient_is_rejected_in_reverse_mode_too(case):
    path = case.rejected.split()[0]
    gradient = jax.grad(lambda x: case.compute_regret({path: x}, jax.random.key(0)))
    with pytest.raises(repjax.InputError, match=case.message):
        jax.make_jaxpr(gradient)(case.get_value(path))


def test_a_subclass_of_subspace_keeps_the_gradient_of_seqrepl_unless_it_overrides_draw_task():
    class Same(Subspace):
        pass

    class Shifted(Subspace):
        def draw_task(self, context, index, key):
            return super().draw_task(context, index, key) + 0.1

    def trace_gradient(env_class):
        def compute_regret(noise):
            env = env_class(d=3, r=2, N=30, tau=6, noise=noise)
            return repjax.rollout(SeqRepL(), env, jax.random.key(0), engine="rounds").regret

        return jax.eval_shape(jax.grad(compute_regret), 0.5)

    assert trace_gradient(Same) == trace_gradient(Subspace)
    with pytest.raises(repjax.InputError, match="the signs of B̂'s columns"):
        trace_gradient(Shifted)
