import re
import sys
import tomllib
import types
from pathlib import Path

import pytest

import repjax
from repjax.sweep.plan import make_plan
from repjax.sweep.spec import read_spec

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def format_page_path(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if read_code_blocks(page, "python")], ids=format_page_path
)
def test_python_examples_run(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    for block in read_code_blocks(page, "python"):
        exec(compile(block, str(page), "exec"), vars(module))


def test_documented_specs_and_experiment_specs_are_valid():
    documented_specs = [
        tomllib.loads(block) for page in PAGES for block in read_code_blocks(page, "toml")
    ]
    for spec in [*documented_specs, *ROOT.glob("experiments/*.toml")]:
        assert not make_plan(read_spec(spec)).skipped


@pytest.mark.slow
def test_movielens_spec_produces_a_report(run_cli, tmp_path):
    [spec] = read_code_blocks(DOCS / "reference/data.md", 'toml title="movies.toml"')
    (tmp_path / "movies.toml").write_text(spec.replace("128", "4"))
    rows = [
        f"{user},{item},{user * item % 5 + 1},964982703"
        for user in range(1, 40)
        for item in range(1, 30)
    ]
    (tmp_path / "ratings.csv").write_text("\n".join(["userId,movieId,rating,timestamp", *rows]))
    assert run_cli("sweep", "movies.toml", "--out", "a").returncode == 0
    assert run_cli("report", "a").returncode == 0
    assert (tmp_path / "a/figures/within_task.pdf").exists()
    assert "Users with fewer than K ratings: 0" in (tmp_path / "a/report.html").read_text("utf-8")


def test_docstring_page_includes_every_public_name():
    text = (DOCS / "reference/docstrings.md").read_text("utf-8")
    documented_names = re.findall(r"^::: repjax\.(\w+)", text, re.MULTILINE)
    assert sorted(documented_names) == sorted(repjax.__all__)


def test_api_page_lists_exactly_the_public_names():
    text = (DOCS / "api.md").read_text("utf-8")
    rows = re.findall(r"^\| `(repjax[.\w]*)` \| (.*) \|$", text, re.MULTILINE)
    actual = {module: set(re.findall(r"`(\w+)`", names)) for module, names in rows}
    public = {name: getattr(repjax, name) for name in repjax.__all__}
    modules = {name: value for name, value in public.items() if isinstance(value, types.ModuleType)}
    expected = {f"repjax.{name}": set(module.__all__) for name, module in modules.items()}
    assert actual == expected | {"repjax": public.keys() - modules.keys()}


def test_link_targets_exist():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{format_page_path(page)} links to {target}"
