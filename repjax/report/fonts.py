"""Font settings under which every label renders, whatever the user's matplotlibrc contains."""

import functools
import re
from collections.abc import Callable
from typing import Any

import matplotlib
from matplotlib import font_manager

_TRUETYPE_FONT_TYPE = 42


def with_font_settings[**P, T](plot_function: Callable[P, T]) -> Callable[P, T]:
    """Decorate `plot_function` to use fonts that have the required glyphs, and no TeX.

    TeX would execute a label as code.
    """

    @functools.wraps(plot_function)
    def call_with_font_settings(*args: P.args, **kwargs: P.kwargs) -> T:
        # Publishers reject Type 3 fonts. Matplotlib reads these in savefig, so they must stay set.
        matplotlib.rcParams["pdf.fonttype"] = _TRUETYPE_FONT_TYPE
        matplotlib.rcParams["ps.fonttype"] = _TRUETYPE_FONT_TYPE
        rc_params: Any = {
            "text.usetex": False,
            "text.parse_math": True,
            "pdf.use14corefonts": False,
            "font.family": resolve_font_families(),
        }
        with matplotlib.rc_context(rc_params):
            return plot_function(*args, **kwargs)

    return call_with_font_settings


def resolve_font_families() -> list[str]:
    """Return the names of the user's fonts, then a fallback that has Greek letters and symbols.

    Matplotlib's Computer Modern maps < > _ and the braces to other glyphs, so STIX replaces it.
    """
    family_names = []
    for requested_family in matplotlib.rcParams["font.family"]:
        font_path = font_manager.findfont(font_manager.FontProperties(family=[requested_family]))
        family_name = font_manager.get_font(font_path).family_name
        is_computer_modern = re.fullmatch(r"cm[a-z]+10", family_name)
        family_names.append("STIXGeneral" if is_computer_modern else family_name)
    return list(dict.fromkeys([*family_names, "DejaVu Sans"]))
