import numpy as np
import pytest
from custom import FirstAxis

import repjax
from repjax import InputError, RepjaxWarning, simulate, trace
from repjax.envs import WCST, Arms, Dataset, Subspace, Switching
from repjax.policies import LinTS, Oracle, TabularQ

BALL = Subspace(d=3, r=2, N=40, tau=3)


@pytest.mark.parametrize(
    ("policy", "env"),
    [
        (LinTS(), BALL),
        pytest.param(Oracle(), Switching(d=4, r=1, N=40, tau=2), marks=pytest.mark.slow),
        pytest.param(
            LinTS(prior="told", lazy=0.5), Arms(d=3, K=4, N=40, tau=2), marks=pytest.mark.slow
        ),
        pytest.param(TabularQ(), WCST(rounds=40), marks=pytest.mark.slow),
    ],
)
def test_a_trace_sums_to_its_replicates_regret(policy, env):
    trajectory = trace(policy, env, seed=3, replicate=5)
    results = simulate(policy, env, seeds=6, seed=3, engine="rounds")
    assert trajectory.action.shape == (env.total_tasks, env.problem.N, env.problem.d)
    np.testing.assert_allclose(
        trajectory.regret.sum("round").cumsum(), results.regret_paths[5], rtol=1e-4
    )


def test_selected_tasks_record_their_rounds_and_the_watched_values():
    thetas = np.array([[1.0, 0], [0, 2], [-3, 0], [0, 4]])
    env = Dataset(tasks=thetas, N=5, noise=0)
    trajectory = trace(
        LinTS(), env, tasks=[4, 2], watch=lambda s: {"t": s.rounds, "V": s.belief.root}
    )
    assert trajectory.task.values.tolist() == [2, 4] and trajectory.V.shape == (2, 5, 2, 2)
    means = np.einsum("trd,td->tr", trajectory.action, thetas[[1, 3]])
    np.testing.assert_allclose(trajectory.reward, means, atol=1e-5)
    np.testing.assert_allclose(trajectory.regret, [[2], [4]] - means, atol=1e-5)
    assert (trajectory.t == trajectory["round"] - 1).all()

    top, _, bottom = repjax.report.plot_trace(trajectory)
    np.testing.assert_array_equal(
        top.images[0].get_array().T, trajectory.action.values.reshape(10, 2)
    )
    assert bottom.lines[0].get_ydata()[-1] == pytest.approx(trajectory.regret.sum().item())


def test_an_invalid_action_is_recorded_and_a_warning_gives_its_round():
    with pytest.warns(RepjaxWarning, match="not finite in task 2, round 1"):
        assert trace(FirstAxis(5), BALL, tasks=2).action.max() == 5


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (Subspace(), {}, r"up to 227 of them, as in tasks=\[1\]"),
        (Subspace(tau=10**5), {"tasks": [10**5]}, "pass earlier tasks"),
        (BALL, {"tasks": [0]}, "tasks = 0"),
        (BALL, {"tasks": []}, "is empty"),
        (BALL, {"replicate": -1}, "replicate = -1"),
        (BALL, {"watch": lambda state: 1}, "watch must return a dict"),
    ],
)
def test_an_oversized_trace_or_an_invalid_argument_is_rejected(env, options, message):
    with pytest.raises(InputError, match=message):
        trace(FirstAxis(), env, **options)


def test_a_trace_has_the_true_theta_and_the_fixed_arms():
    thetas = np.array([[1.0, 0], [0, 2]])
    arms = np.array([[1.0, 0], [0, 1], [0.5, 0.5]])
    trajectory = trace(LinTS(), Dataset(tasks=thetas, arms=arms, r=1, N=5))
    assert trajectory.arms.dims == ("task", "round", "arm", "d")
    assert (trajectory.arms == arms).all() and (trajectory.theta == thetas[:, None]).all()


def test_watched_values_may_have_the_names_of_the_truth():
    trajectory = trace(LinTS(), BALL, watch=lambda state: {"theta": state.belief.mean})
    assert (trajectory.theta.sel(round=1) == 0).all() and "arms" not in trajectory


def test_fresh_arms_that_are_too_many_are_left_out_with_a_warning(monkeypatch):
    monkeypatch.setattr("repjax.simulation.trajectory.MAX_NUMBERS", 450)
    with pytest.warns(RepjaxWarning, match="leaves out `arms`, whose 960 numbers"):
        trajectory = trace(LinTS(), Arms(d=3, K=4, N=40, tau=2, fresh=True))
    assert "theta" in trajectory and "arms" not in trajectory
