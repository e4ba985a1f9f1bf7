import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from custom import Delegating, FixedPulls, FixedTasks, GrowingNorm, NamedDiagnostics, SmallBallOnly
from hypothesis import given, settings
from hypothesis import strategies as st

import repjax
from repjax import InputError, RepjaxWarning, SimulationError, load, run_sweep, simulate
from repjax.envs import Dataset, Subspace
from repjax.policies import RE, LinTS, SeqRepL
from repjax.report import latex_table, plot_regret_per_task
from repjax.report.export import export_csv
from repjax.sweep.plan import make_plan
from repjax.sweep.run import Sweep
from repjax.sweep.spec import read_spec

ENV = {"name": "subspace", "d": 6, "r": 2, "N": 400, "tau": 20}
LINE = Dataset(tasks=[[1.0]], N=1)
"""Its programs are the quickest to compile."""


def make_spec(env=(), policy=({"name": "re"},), **options):
    return {"seeds": 32, "env": ENV | dict(env), "policy": list(policy), **options}


def test_the_file_opens_with_plain_xarray_and_has_the_documented_layout(small_sweep):
    results = xr.load_dataset(small_sweep / "results.nc")
    assert results.regret.dims == ("policy", "d", "N", "tau", "seed")
    assert results.regret_curve.dims == ("policy", "d", "N", "tau", "checkpoint")
    assert list(results.policy.values[:2]) == ["seqrepl(c1=1)", "seqrepl(c1=2)"]
    np.testing.assert_array_equal(results.c1, [1, 2, np.nan, np.nan])
    assert results.N.values.tolist() == [400, 10_000] and results.N.dtype.kind == "i"
    assert results.r == 2 and results.noise_kind == "gaussian"
    assert json.loads(results.attrs["spec"])["seeds"] == 32
    assert results.attrs["repjax_version"] == repjax.__version__
    assert results.regret.sel(d=1).isnull().all() and results.skipped.sel(d=1).all()
    assert (results.engine.sel(d=6) == "tasks").all() and not results.skipped.sel(d=6).any()


@pytest.mark.parametrize("tau", [20, 160])
def test_a_cell_taken_from_a_longer_run_equals_its_own_run(small_sweep, tau):
    cell = load(small_sweep).sel(policy="seqrepl(c1=1)", d=6, N=400, tau=tau)
    expected = simulate(SeqRepL(c1=1), Subspace(d=6, r=2, N=400, tau=tau), seeds=32)
    cell = cell.isel(checkpoint=cell.task.notnull().values)
    for name in [*expected.data_vars, "task"]:
        np.testing.assert_allclose(cell[name], expected[name], rtol=1e-5, err_msg=name)


def test_tasks_that_depend_on_tau_are_not_taken_from_a_longer_run():
    results = run_sweep(make_spec({"name": GrowingNorm, "tau": [5, 10]}), progress=False)
    expected = simulate(RE(), GrowingNorm(d=6, r=2, N=400, tau=5), seeds=32)
    np.testing.assert_allclose(results.regret.sel(policy="re", tau=5), expected.regret, rtol=1e-5)
    assert len(make_plan(read_spec(make_spec({"tau": [5, 10]}))).planned_jobs) == 1


def test_an_unsorted_axis_with_repeats_runs_each_value_once():
    results = run_sweep(make_spec({"N": [1e4, 400, 10_000, 10000.0]}), progress=False)
    assert results.N.values.tolist() == [400, 10_000]
    expected = simulate(RE(), Subspace(d=6, r=2, N=10_000, tau=20), seeds=32)
    np.testing.assert_array_equal(results.regret.sel(policy="re", N=10_000), expected.regret)


def test_listed_cells_form_one_axis_beside_the_others(tmp_path):
    cells = [{"N": 100, "noise": 2}, {"N": 900}, {"N": 9e2}]
    run_sweep(make_spec({"tau": np.array([5, 10])}, [RE()], cell=cells), tmp_path, progress=False)
    results = load(tmp_path)
    assert results.regret.dims == ("policy", "tau", "cell", "seed")
    assert (results.N.values.tolist(), results.noise.values.tolist()) == ([100, 900], [2, 1])
    expected = simulate(RE(), Subspace(d=6, r=2, N=100, tau=5, noise=2), seeds=32)
    np.testing.assert_allclose(results.regret.sel(policy="re", tau=5, cell=0), expected.regret)


def test_a_default_derived_from_an_axis_is_a_coordinate_along_it():
    env = {"name": "arms", "d": [3, 5], "N": [10, 20]}
    parsed = read_spec({"env": env, "policy": {"name": "linucb"}})
    results = Sweep(parsed).layout
    assert results.r.dims == ("d",) and results.r.values.tolist() == [3, 5] and results.K == 20


def test_an_environment_object_runs_as_its_table_does_and_cells_vary_it():
    env = Subspace(d=6, r=2, N=400, tau=20)
    from_table, from_object = (
        run_sweep(make_spec() | override, progress=False) for override in ({}, {"env": env})
    )
    xr.testing.assert_equal(from_object, from_table)
    assert json.loads(from_object.attrs["spec"])["env"]["name"] == "subspace"
    cells = Sweep(read_spec(make_spec(cell=[{"N": 9}, {"N": 16}]) | {"env": env})).layout
    assert cells.N.values.tolist() == [9, 16] and cells.d == 6


def test_an_array_in_an_object_is_no_axis():
    env = FixedTasks(d=2, r=2, N=50, tau=2, span=np.eye(2), thetas=np.eye(2))
    results = run_sweep({"seeds": 1, "env": env, "policy": [SmallBallOnly()]}, progress=False)
    assert results.regret.values.tolist() == [[50]]


def test_a_cell_that_prepare_rejects_is_skipped_even_inside_a_wrapper():
    with pytest.warns(RepjaxWarning, match="d = 6 is too large"):
        results = run_sweep(
            make_spec({"d": [4, 6], "N": 9}, [SmallBallOnly(), Delegating(SmallBallOnly())]),
            progress=False,
        )
    assert results.skipped.values.tolist() == [[False, True]] * 2
    assert results.regret.sel(d=4).notnull().all()


@pytest.mark.parametrize("names", [("r",), ("noise",), ("a", "a_curve"), ("seed",)])
def test_a_diagnostic_whose_name_collides_with_the_results_is_rejected(names):
    with pytest.raises(InputError, match=f'cannot be called "{names[-1]}"'):
        run_sweep(
            {"seeds": 1, "env": LINE, "policy": [NamedDiagnostics(names=names)]}, progress=False
        )


@pytest.mark.parametrize(
    ("policies", "labels"),
    [
        (
            [{"name": "lints", "v": 1}, {"name": "lints", "v": 1, "in_subspace": True}],
            ["lints", "lints(in_subspace=true)"],
        ),
        ([{"name": "re", "label": "no\u00a0transfer"}], ["no\u00a0transfer"]),
        ([LinTS(), LinTS(in_subspace=True), RE()], ["lints", "lints(in_subspace=true)", "re"]),
        (
            [{"name": "seqrepl", "c1": [1], "rank": n} for n in (1, 2)],
            ["seqrepl(c1=1, rank=1)", "seqrepl(c1=1, rank=2)"],
        ),
        (
            [Delegating(RE()), Delegating(LinTS(v=2))],
            ["custom:Delegating(inner=re)", "custom:Delegating(inner=lints(v=2))"],
        ),
    ],
)
def test_labels_include_the_parameters_that_differ(policies, labels):
    assert [
        swept_policy.label for swept_policy in read_spec(make_spec(policy=policies)).swept_policies
    ] == labels


def test_results_in_format_1_still_open_completely(tmp_path):
    results = load(Path(__file__).parents[1] / "data/format-1.nc")
    assert "boldmath" in latex_table(results) and plot_regret_per_task(results).lines
    assert results.regret.dims == ("policy", "N", "seed") and results.N.values.tolist() == [50, 60]
    assert results.regret.sel(policy="adarepl", N=50, seed=1).item() == 158.47857666015625
    np.testing.assert_allclose(
        results.regret_curve.isel(checkpoint=-1), results.regret.mean("seed")
    )
    assert results.restarts.notnull().all() and results.switch.sum() == 2
    export_csv(results, tmp_path / "stored.csv")
    assert len(pd.read_csv(tmp_path / "stored.csv")) == 4


def test_a_module_in_the_specs_directory_is_imported(tmp_path):
    (tmp_path / "user_module.py").write_text(
        "from repjax.policies import RE\n"
        "from repjax.envs import Subspace\n"
        "class UserPolicy(RE):\n    noise: float = 0.0\n"
        "class UserEnv(Subspace):\n    pass\n"
    )
    (tmp_path / "spec.toml").write_bytes(
        b'\xef\xbb\xbfseeds = 2\r\n[env]\r\nname = "user_module:UserEnv"\r\nd = 3\r\ntau = 2\r\n'
        b'[[policy]]\r\nname = "user_module:UserPolicy"\r\nlabel = "mine"\r\nnoise = [5]\r\n'
    )
    results = run_sweep(tmp_path / "spec.toml", progress=False)
    assert results.policy.item() == "mine(noise=5)" and np.isfinite(results.regret).all()
    assert (results.noise, results.policy_noise) == (1, 5)


def test_a_failing_cell_loses_neither_the_others_nor_earlier_results(tmp_path):
    earlier_results = run_sweep(make_spec(), tmp_path, progress=False)
    with pytest.raises(SimulationError, match=r"x\(arm_norm=2\): FixedPulls has regret nan"):
        policies = [{"name": FixedPulls, "label": "x", "arm_norm": [2, 1]}]
        run_sweep(make_spec(policy=policies), tmp_path, progress=False)
    results = load(tmp_path)
    assert results.regret.notnull().all("seed").values.tolist() == [False, True]
    assert "regret nan" in results.reason.values[0]
    xr.testing.assert_identical(load(tmp_path / "previous" / "results-1.nc"), earlier_results)


@pytest.mark.parametrize(
    ("invalid_spec", "message"),
    [
        (make_spec({"tua": 3}), r'\[env\] has no key "tua". Did you mean "tau"\?'),
        (make_spec({"n": 3}), 'Did you mean "N"'),
        (make_spec(sedes=3), 'Did you mean "seeds"'),
        (make_spec({"N": [100, 2.5]}), "N = 2.5 must be an integer"),
        (make_spec({"d": []}), r"d = \[\] must list one value"),
        (make_spec({"r": [7, 8]}), "No cell can run. .env. r = 8 is larger than d = 6"),
        (make_spec({"name": "subspce"}), 'Did you mean "subspace"'),
        (make_spec({"d": range(1, 1001), "N": range(1, 1001)}), "1,000,000 cells are too many"),
        (make_spec({"N": range(1, 3001)}, seeds=10**7), r"about [\d,.]+ GB of memory"),
        (make_spec({"N": [1, 2]}, cell=[{"N": 3}]), "sets N, which is an axis"),
        (make_spec(cell=[{"N": [3, 4]}]), r"\[\[cell\]\] 1 N = \[3, 4\] is a list"),
        (make_spec(policy=[]), r"a \[\[policy\]\] table is needed"),
        (make_spec(policy=["re"]), r"Write it as \[\[policy\]\]"),
        (make_spec(policy=[{"c1": 1}]), "needs a name"),
        (make_spec(policy=[{"name": "re", "c1": 1}]), r'\[\[policy\]\] 1 has no key "c1"'),
        (make_spec(policy=[{"name": "re"}] * 2), 'two policies are labelled "re"'),
        (make_spec(policy=[{"name": "nowhere:X"}]), "cannot be imported"),
        (make_spec(policy=[{"name": "math:pi"}]), "must name one subclass"),
        (make_spec(policy=[{"name": "repjax.protocols:Policy"}]), "Define act, init"),
        (
            make_spec(policy=[{"name": "re"}, {"name": "rt", "eps": 9}]),
            "No cell can run. rt: eps = 9",
        ),
    ],
)
def test_an_invalid_spec_is_rejected_before_anything_is_written(tmp_path, invalid_spec, message):
    with pytest.raises(InputError, match=message):
        run_sweep(invalid_spec, tmp_path / "out")
    assert not (tmp_path / "out").exists()


scalars = st.one_of(st.integers(), st.floats(), st.booleans(), st.text(max_size=4), st.dates())
values = st.recursive(
    scalars,
    lambda x: st.lists(x, max_size=3) | st.dictionaries(st.text(max_size=2), x),
    max_leaves=4,
)
spec_locations = st.sampled_from(
    [("top", key) for key in ("seeds", "seed", "engine", "dtype", "env", "cell", "policy")]
    + [("env", key) for key in (*ENV, "noise", "noise_kind", "norm_max", "condition")]
    + [("policy", key) for key in ("name", "label", "c1", "rank", "explore_full")]
)


@settings(max_examples=400)
@given(spec_locations, values)
def test_any_value_anywhere_gives_a_plan_or_an_input_error(location, value):
    table_name, name = location
    overrides = {"top": {}, "env": {}, "policy": {}}
    overrides[table_name][name] = value
    policy = {"name": "seqrepl"} | overrides["policy"]
    spec = make_spec(overrides["env"], [policy]) | overrides["top"]
    try:
        assert make_plan(read_spec(spec)).planned_jobs
    except InputError as error:
        assert len(str(error)) > 20


VALID_TOML = (
    b'seeds = 8\n[env]\nname = "subspace"\nd = [4, 6]\n[[policy]]\nname = "re"\nlabel = "a"\n'
)
INSERTIONS = st.binary(max_size=3) | st.sampled_from(
    [b"[", b"]]", b'"', b"=", b"\r", b"1e999", b"[[cell]]"]
)


@settings(max_examples=400)
@given(st.integers(0, len(VALID_TOML)), st.integers(0, 12), INSERTIONS)
def test_any_mutation_of_a_file_gives_a_plan_or_an_input_error(
    tmp_path_factory, offset, deleted_count, insertion
):
    file = tmp_path_factory.getbasetemp() / "mutated.toml"
    file.write_bytes(VALID_TOML[:offset] + insertion + VALID_TOML[offset + deleted_count :])
    try:
        assert make_plan(read_spec(file)).planned_jobs
    except InputError as error:
        assert len(str(error)) > 20


def test_damaged_foreign_and_newer_files_are_rejected(small_sweep, tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        load(tmp_path)
    (tmp_path / "results.nc").write_bytes((small_sweep / "results.nc").read_bytes()[:5000])
    with pytest.raises(InputError, match="damaged"):
        load(tmp_path)
    xr.Dataset({"x": 1}).to_netcdf(tmp_path / "foreign.nc")
    with pytest.raises(InputError, match="not written by a repjax sweep"):
        load(tmp_path / "foreign.nc")
    load(small_sweep).assign_attrs(format_version=99).to_netcdf(tmp_path / "newer.nc")
    with pytest.raises(InputError, match="format version 99"):
        load(tmp_path / "newer.nc")


def test_the_csv_has_a_row_for_each_policy_cell_and_seed_and_no_formula(small_sweep, tmp_path):
    results = load(small_sweep)
    export_csv(results, tmp_path / "all.csv")
    table = pd.read_csv(tmp_path / "all.csv").set_index(["policy", "d", "N", "tau", "seed"])
    assert len(table) == 4 * 2 * 2 * 3 * 32 and table.index.is_unique
    row = table.loc["'=1+1", 6, 400, 40, 7]
    assert row.regret == pytest.approx(
        results.regret.sel(policy="=1+1", d=6, N=400, tau=40, seed=7)
    )
    assert row.regret == pytest.approx(row.regret_exploration + row.regret_commitment)
    assert row.r == 2
