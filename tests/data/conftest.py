import itertools

import pytest

from repjax.envs import recorded


@pytest.fixture(autouse=True)
def small_scale_sample(monkeypatch):
    """These tests cover reading. Fitting an environment's noise would dominate their run time."""
    monkeypatch.setattr(recorded, "_FIT_TASK_COUNT", 20)


@pytest.fixture(scope="module")  # Hypothesis rejects a function-scoped fixture.
def write_file(tmp_path_factory):
    """Return a function that writes text to a new file, and returns the file's path."""
    directory = tmp_path_factory.mktemp("tables")
    counter = itertools.count()

    def write_file(text):
        path = directory / f"{next(counter)}.txt"
        path.write_bytes(text.encode())
        return path

    return write_file
