"""How `make` finds its Python, among fake interpreters that only log their arguments."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
INTERPRETER_TEMPLATE = """#!/bin/sh
if [ "$1" = -c ]; then exec {real} -I -S -c "import sys; sys.version_info = {version}; $2"; fi
echo "$0 $*" >> "{log}"
"""


@pytest.fixture
def clone(tmp_path):
    shutil.copy(ROOT / "Makefile", tmp_path)
    shutil.copy(ROOT / ".python-version", tmp_path)
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    (tmp_path / "bin").mkdir()
    for tool in "sh", "cat":
        (tmp_path / "bin" / tool).symlink_to(shutil.which(tool))
    add_python(tmp_path, "bin/python3", (3, 15))
    return tmp_path


def add_script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def add_python(clone, name, version):
    text = INTERPRETER_TEMPLATE.format(real=sys.executable, version=version, log=clone / "log")
    add_script(clone / name, text)


def run_make(clone, *variables):
    command = [shutil.which("make"), "python", *variables]
    environment = {"PATH": str(clone / "bin")}
    return subprocess.run(command, cwd=clone, env=environment, capture_output=True, text=True)


def test_a_missing_python_gives_one_line_of_installation_advice(clone):
    process = run_make(clone)
    assert process.returncode and not (clone / "log").exists()
    message, _ = process.stderr.splitlines()
    assert "needs Python 3.14" in message and "pyenv install 3.14" in message


def test_python_is_found_on_the_path(clone):
    add_python(clone, "bin/python3.14", (3, 14))
    assert run_make(clone).returncode == 0
    assert (clone / "log").read_text() == f"{clone}/bin/python3.14 -m venv --clear .venv\n"


@pytest.mark.parametrize("manager", ["pyenv", "uv"])
def test_python_is_found_through_a_version_manager_whose_shim_fails(clone, manager):
    add_python(clone, "managed/python", (3, 14))
    add_script(clone / "bin/python3.14", "#!/bin/sh\nexit 127\n")
    add_script(clone / "bin" / manager, f"#!/bin/sh\necho '{clone}/managed/python'\n")
    assert run_make(clone).returncode == 0
    assert (clone / "log").read_text().startswith(f"{clone}/managed/python -m venv")


def test_an_explicit_python_must_not_be_too_old(clone):
    add_python(clone, "old", (3, 11))
    process = run_make(clone, "PYTHON=./old")
    assert process.returncode and "PYTHON=./old is not Python 3.14 or later" in process.stderr
    assert run_make(clone, "PYTHON=python3").returncode == 0
    assert "python3 -m venv" in (clone / "log").read_text()
