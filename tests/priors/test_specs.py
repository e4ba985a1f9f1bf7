import pytest

import repjax
from repjax import InputError, priors
from repjax.sweep.plan import make_plan
from repjax.sweep.spec import read_spec

ENV = {"name": "subspace", "d": 3, "r": 1, "N": 30, "tau": 3}


def test_names_tables_and_objects_give_labelled_priors():
    prior_settings = ["told", {"name": "learned", "pace": [4, 10]}, priors.Cycles(c1=3), "told"]
    spec = read_spec(
        {"env": ENV, "policy": [{"name": "lints", "prior": prior_settings, "lazy": 0.3}]}
    )
    prior_labels = ["told", "learned(pace=4)", "learned(pace=10)", "cycles(c1=3)"]
    assert [policy.label for policy in spec.swept_policies] == [
        f"lints(prior={label})" for label in prior_labels
    ]
    planned_priors = [work.job.policy.prior for work in make_plan(spec).planned_jobs]
    assert planned_priors == [
        priors.Told(),
        priors.Learned(4),
        priors.Learned(10),
        priors.Cycles(3),
    ]


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        ({"name": "learned", "paec": 1}, 'prior: has no key "paec". Did you mean "pace"'),
        ({"pace": 1}, "prior: needs a name"),
        (3, "prior: name = 3 must name one subclass of repjax.priors.Prior"),
        ([], "prior: the list is empty"),
    ],
)
def test_an_invalid_prior_in_a_spec_is_rejected_by_name(prior, message):
    with pytest.raises(InputError, match=message):
        read_spec({"env": ENV, "policy": [{"name": "lints", "prior": prior}]})


def test_a_custom_prior_in_the_spec_directory_is_run_and_recorded(run_cli, tmp_path):
    (tmp_path / "narrow_prior.py").write_text(
        "from repjax.priors import Prior\n"
        "class Narrow(Prior):\n"
        "    def propose(self, state, key):\n"
        "        mean, root = self.isotropic()\n"
        "        return mean, root[:, :1]\n"
    )
    (tmp_path / "s.toml").write_text(
        'seeds = 4\nenv = {name = "gaussian", d = 2, N = 1e6, tau = 2}\n'
        '[[policy]]\nname = "lints"\nlazy = 1\nprior = {name = "narrow_prior:Narrow"}\n'
    )
    assert run_cli("sweep", "s.toml", "--out", "o").returncode == 0
    results = repjax.load("o")
    assert results.engine.item() == "tasks"
    assert results.regret.min() > 1e3  # Its actions are confined to the first axis.
    assert results.r == 2
    assert list(tmp_path.glob("o/provenance/*/narrow_prior.py"))
    assert "learned:" in run_cli("list").stdout
