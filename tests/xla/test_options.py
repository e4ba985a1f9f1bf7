"""The compiler's options, which a new release of JAX may rename. Any warning fails a test."""

import itertools

import jax
import numpy as np
import pytest

from repjax import RepjaxWarning
from repjax._xla import options
from repjax._xla.products import is_on_cpu

LONG_ROWS = np.ones((64, 100), "float32")


def lower_row_sums():
    return jax.jit(lambda x: x.sum(axis=1)).lower(LONG_ROWS)


@pytest.mark.parametrize("flags", list(itertools.product([False, True], repeat=3)))
def test_this_release_of_jax_accepts_every_option(flags):
    compiled = options.compile_lowered(lower_row_sums(), *flags)
    np.testing.assert_array_equal(compiled(LONG_ROWS), 100)


@pytest.mark.skipif(not is_on_cpu(), reason="these options are the CPU's")
def test_an_unknown_option_gives_a_warning_and_the_others_still_apply(monkeypatch):
    assert "reduce-window" in options.compile_lowered(lower_row_sums(), *[False] * 3).as_text()
    with_unknown = options._get_cpu_options(True, True) | {"xla_cpu_renamed": True}
    monkeypatch.setattr(options, "_get_cpu_options", lambda *flags: with_unknown)
    with pytest.warns(RepjaxWarning, match="rejects the compiler option xla_cpu_renamed, so"):
        compiled = options.compile_lowered(lower_row_sums(), True, True, False)
    assert "reduce-window" not in compiled.as_text()
