"""Applying the advice in an error message, and comparing the resulting environments."""

import ast
import re

import numpy as np
import pandas as pd
import pytest

from repjax import InputError


def capture_error_message(read_fn, table, **parameters):
    with pytest.raises(InputError) as caught:
        read_fn(table, **parameters)
    message = str(caught.value)
    assert len(message) < 800
    return message


def parse_advised_parameter(message, name):
    """Return {name: value} for the first `name = value` in `message`."""
    literal = re.search(rf"\b{name} = (\[.*?\]|\d+)", message)[1]
    return {name: ast.literal_eval(literal)}


def evaluate_advised_code(message, table):
    """Return the value of the first expression in backticks in `message`."""
    expression = re.search("`(.*?)`", message)[1]
    return eval(expression, {"pd": pd, "table": table})


def assert_same_data(actual_env, expected_env):
    for name in ("_features", "_starts", "_counts", "_rated", "_rewards"):
        if hasattr(expected_env, name):
            actual = getattr(actual_env, name)
            np.testing.assert_allclose(actual, getattr(expected_env, name), atol=1e-9)
