"""Field types and limits under every annotation style, in the client and after pickling."""

import subprocess
import sys
import types
import typing

import numpy as np
import pytest

from repjax import InputError
from repjax._config.parameters import get_parameters
from repjax.sweep.execute.pickling import serialize_unit

HEADERS = [
    pytest.param("from __future__ import annotations", id="strings"),
    pytest.param(
        "",
        id="deferred",
        marks=pytest.mark.skipif(sys.version_info < (3, 14), reason="Annotations are eager."),
    ),
]
SOURCE = """
import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Final, Literal, NamedTuple, NewType

import jax

from repjax.policies import RE
from repjax.protocols import param

if TYPE_CHECKING:
    import decimal
    from decimal import Decimal

type Rate = float
type NestedRate = Rate
type QuotedRate = "Rate"
type Maybe[T] = T | None
type Count = int
type Unresolved = Decimal
type Tree = float | tuple[Tree, ...]
Probability = NewType("Probability", float)

class State(NamedTuple):
    total: Rate
    price: Decimal

@dataclasses.dataclass(frozen=True)
class Settings:
    rate: Rate = 0.5
    price: Decimal | None = None

class Base(RE):
    price: Decimal | None = None
    count: Count = param(2, low=1)
    mode: Literal["fast", "exact"] = param("fast", static=True)

class Custom(Base):
    rate: %s = param(None, low=0, high=1)
    tags: tuple[str, ...] = dataclasses.field(default_factory=lambda: ("a",))

    def replace_fields(self, unused: Decimal = None, **changes: Rate) -> Custom:
        return dataclasses.replace(self, **changes)

    def create_objects(self, rate: Maybe[Rate]) -> tuple[Base, Settings, State]:
        return Base(count=3.0), dataclasses.replace(Settings(), rate=rate), State(rate, None)
"""


@pytest.fixture(params=HEADERS)
def define_policy(request, monkeypatch):
    """Return a function that runs SOURCE as `__main__`, with the given type for `rate`."""

    def run_source(annotation):
        module = types.ModuleType("__main__")
        monkeypatch.setitem(sys.modules, "__main__", module)
        exec(request.param + SOURCE % annotation, vars(module))
        return module.Custom

    return run_source


@pytest.mark.parametrize(
    "annotation",
    [
        *("float", "'float'", "Rate", "NestedRate", "QuotedRate", "Rate | None", "Maybe[Rate]"),
        *("Annotated[Rate, 'unit']", "Final[float]", "Probability"),
    ],
)
def test_an_alias_of_float_is_checked_as_float(define_policy, annotation):
    policy_class = define_policy(annotation)
    assert type(policy_class(rate=1).rate) is float
    with pytest.raises(InputError, match=r"rate = 7 is too large\. Use 1 or less"):
        policy_class(rate=7)
    with pytest.raises(InputError, match=r"count = 2\.5 must be an integer"):
        policy_class(count=2.5)


@pytest.mark.parametrize(
    "annotation",
    [
        *("Decimal", "decimal.Decimal", "Decimal[int]", "Unresolved", "Tree", "object"),
        *("int | float", "float | Literal['auto']", "jax.Array", "Sequence[float]"),
    ],
)
def test_limits_are_enforced_for_any_type(define_policy, annotation):
    policy_class = define_policy(annotation)
    assert policy_class(rate=0.5).rate == 0.5
    for invalid_value in (7, -1e-9, np.nan, [0.5, 7], np.array([[0.5, 7]])):
        with pytest.raises(InputError, match=r"rate = (7|-1e-09|nan) "):
            policy_class(rate=invalid_value)


def test_a_tuple_keeps_its_structure_when_its_element_type_is_indirect(define_policy):
    assert get_parameters(define_policy("tuple[Rate, ...]"))["rate"].kind == tuple[float, ...]
    assert (
        get_parameters(define_policy("tuple[Decimal, ...]"))["rate"].kind == tuple[typing.Any, ...]
    )


WORKER_SOURCE = """
import dataclasses, pickle, sys, typing
import jax, pytest
from repjax import InputError

policy = pickle.load(sys.stdin.buffer)
replaced = policy.replace_fields(rate=1, count=4.0)
assert (repr(replaced.rate), repr(replaced.count), replaced.mode) == ("1.0", "4", "exact")
assert replaced.tags == type(policy)().tags == ("a",)
assert 0.25 in jax.tree.leaves(policy) and "exact" not in jax.tree.leaves(policy)
base, settings, state = policy.create_objects(0.75)
assert (repr(base.count), settings.rate, state.total) == ("3", 0.75, 0.75)
field_types = {field.name: field.type for field in dataclasses.fields(policy)}
assert field_types["rate"] is float and field_types["count"] is int
assert typing.get_type_hints(type(policy))["rate"] is float
for invalid_fields in ({"rate": 7}, {"count": 2.5}, {"mode": "slow"}):
    with pytest.raises(InputError):
        policy.replace_fields(**invalid_fields)
"""


def test_script_classes_are_constructed_and_checked_in_another_process(define_policy):
    payload = serialize_unit(define_policy("Rate")(rate=0.25, mode="exact"))
    command = [sys.executable, "-c", WORKER_SOURCE]
    process = subprocess.run(command, input=payload, capture_output=True, timeout=120)
    assert process.returncode == 0, process.stderr.decode()
