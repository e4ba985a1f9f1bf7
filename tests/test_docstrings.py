"""What `help()` shows for each public function, class and method."""

import dataclasses
import doctest
import inspect
import re
import types

import matplotlib.pyplot as plt
import pytest

import repjax


def list_public_objects():
    objects = {}
    for name in repjax.__all__:
        value = getattr(repjax, name)
        if isinstance(value, types.ModuleType):
            objects |= {f"{name}.{member}": getattr(value, member) for member in value.__all__}
        else:
            objects[name] = value
    return objects


def iter_public_methods(owner):
    for name in set(dir(owner)) - list_fields(owner):
        method = getattr(owner, name)
        is_own = (getattr(method, "__module__", None) or "").startswith("repjax")
        if not name.startswith("_") and inspect.isroutine(method) and is_own:
            yield name, method


def find_method_docstring(owner, name):
    """An override without a docstring has that of its nearest base."""
    methods = (getattr(base, name) for base in owner.__mro__ if name in vars(base))
    return next((inspect.cleandoc(method.__doc__) for method in methods if method.__doc__), "")


def list_documented_parameters(docstring):
    sections = re.findall(r"^(?:Args|Attributes):\n((?:    .*\n?)+)", docstring, re.MULTILINE)
    return set(re.findall(r"^    \**(\w+):", "\n".join(sections), re.MULTILINE))


def list_omissions(function, docstring):
    signature = inspect.signature(function)
    parameters = {name for name in signature.parameters if name not in ("self", "cls")}
    omissions = sorted(parameters - list_documented_parameters(docstring))
    returns_value = signature.return_annotation not in (None, signature.empty)
    if returns_value and not re.search(r"^(Returns|Yields):", docstring, re.MULTILINE):
        omissions.append("Returns")
    return omissions


def list_fields(owner):
    if dataclasses.is_dataclass(owner):
        names = [field.name for field in dataclasses.fields(owner) if field.init]
    else:
        names = getattr(owner, "_fields", [])
    return {name for name in names if not name.startswith("_")}


PUBLIC_OBJECTS = list_public_objects()
EXAMPLES = [
    example
    for name, value in PUBLIC_OBJECTS.items()
    for example in doctest.DocTestFinder().find(value, name)
    if example.examples
]


def test_every_argument_and_result_is_documented():
    omissions = {}
    for name, value in PUBLIC_OBJECTS.items():
        docstring = inspect.cleandoc(value.__doc__ or "")
        assert docstring, f"{name} has no docstring"
        if not isinstance(value, type):
            omissions[name] = list_omissions(value, docstring)
            continue
        omissions[name] = sorted(list_fields(value) - list_documented_parameters(docstring))
        for method_name, method in iter_public_methods(value):
            method_docstring = find_method_docstring(value, method_name)
            omissions[f"{name}.{method_name}"] = list_omissions(method, method_docstring)
    assert {name: missing for name, missing in omissions.items() if missing} == {}


def test_the_main_functions_have_examples():
    main_names = {"simulate", "rollout", "trace", "run_sweep", "fit_scaling", "protocols.Policy"}
    assert main_names <= {example.name for example in EXAMPLES}


@pytest.mark.slow
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_example_prints_what_it_shows(example, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    report = []
    result = doctest.DocTestRunner().run(example, out=report.append)
    plt.close("all")
    assert not result.failed, "".join(report)
