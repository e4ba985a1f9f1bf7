"""One-line descriptions of the errors that cells raise."""

import traceback

from .._config.modules import is_user_file
from ..errors import InputError, SimulationError

CellError = InputError | SimulationError


def to_cell_error(error: BaseException) -> CellError:
    """Return `error` without its traceback, naming the innermost line of user code in it."""
    if isinstance(error, InputError):
        return InputError(str(error))
    if isinstance(error, SimulationError):
        return SimulationError(str(error))
    frames = traceback.extract_tb(error.__traceback__)
    user_frames = [frame for frame in frames if is_user_file(frame.filename)]
    location = ""
    if user_frames:
        location = f" ({user_frames[-1].filename}, line {user_frames[-1].lineno})"
    first_line = next(iter(str(error).splitlines()), "")
    return SimulationError(f"It raised {type(error).__name__}: {first_line}{location}")
