"""The fonts of a PDF or a PNG. They are installed with Lesion, so that a figure is the same on every machine.

The renderer brings Liberation Sans, which has the widths of Arial and Helvetica. DejaVu Sans, which matplotlib brings,
has the symbols and scripts that it lacks.
"""

import os
import shutil
import tempfile
from functools import cache
from html import escape
from importlib.metadata import distribution
from pathlib import Path


def _fallback() -> Path:
    return Path(str(distribution("matplotlib").locate_file("matplotlib/mpl-data/fonts/ttf/DejaVuSans.ttf")))


@cache
def _drawable() -> frozenset[int]:
    from matplotlib.ft2font import FT2Font

    return frozenset(FT2Font(str(_fallback())).get_charmap())


def spelt_out(text: str) -> str:
    """Return the text with a mark such as ‹U+1F989› for each character that the fonts lack."""
    if text.isascii():
        return text
    return "".join(c if c.isascii() or ord(c) in _drawable() else f"‹U+{ord(c):04X}›" for c in text)


@cache
def folder() -> tempfile.TemporaryDirectory[str]:
    """Return a folder with the fallback font alone, and a configuration of fontconfig that names no other."""
    made = tempfile.TemporaryDirectory(prefix="lesion-fonts-")
    shutil.copy(_fallback(), made.name)
    configuration = f"<fontconfig><dir>{escape(made.name)}</dir></fontconfig>"
    Path(made.name, "fonts.conf").write_text(configuration, encoding="utf-8")
    return made


def use_only(fonts: str) -> None:
    """Give this process's renderer the fonts of `folder`. On Linux, that also hides the machine's own from it."""
    os.environ["FONTCONFIG_FILE"] = str(Path(fonts, "fonts.conf"))
    import vl_convert

    vl_convert.register_font_directory(fonts)
