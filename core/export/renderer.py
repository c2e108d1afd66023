"""Drawing charts in a process of their own, since the renderer can abort the process that it runs in.

It does so under a cap on address space (`ulimit -v`), for one. That process is kept for the next chart, because
starting the renderer takes longer than drawing.
"""

import os
import re
import tempfile
import threading
from functools import lru_cache

import loky

from lesion.core.errors import NotDrawn
from lesion.core.export import fonts

_PATIENCE = 180  # seconds for one chart
_lock = threading.Lock()


@lru_cache(maxsize=8)  # a chart is drawn a few times to be measured, and then asked for in each format
def _svg(spec: str) -> str:
    import vl_convert

    return vl_convert.vegalite_to_svg(spec, allowed_base_urls=[])


def _draw(spec: str, kind: str, inches: float) -> bytes:
    import vl_convert

    def sized(per_inch: int, unit: str = "") -> str:
        def size(found: re.Match[str]) -> str:
            width = inches * per_inch
            return f'width="{width:.3f}{unit}" height="{width * float(found[2]) / float(found[1]):.3f}{unit}"'

        return re.sub(r'width="([\d.]+)" height="([\d.]+)"', size, _svg(spec), count=1)

    if kind == "svg":
        return sized(1, "in").encode()
    # The converter takes a pixel for a point.
    return vl_convert.svg_to_pdf(sized(72)) if kind == "pdf" else vl_convert.svg_to_png(sized(72), ppi=300)


def _start(font_folder: str) -> None:
    """Set the fonts. Keep a dying renderer's trace off the user's terminal, and its core dump out of their folder."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    os.chdir(tempfile.gettempdir())
    fonts.use_only(font_folder)


def render(spec: str, kind: str, inches: float = 6.75) -> bytes:
    """Return a Vega-Lite specification as `svg`, `pdf` or `png`, this wide on paper."""
    with _lock:  # so that one chart's crash costs no other
        executor = loky.get_reusable_executor(
            max_workers=1, timeout=None, initializer=_start, initargs=(fonts.folder().name,)
        )
        try:
            image: bytes = executor.submit(_draw, spec, kind, inches).result(_PATIENCE)
        except ValueError as error:
            reason = " ".join(str(error).partition("Stack backtrace")[0].split())[:200]
            raise NotDrawn(
                f"The chart renderer failed ({reason}). The tables hold the same numbers."
            ) from None
        except (loky.BrokenProcessPool, TimeoutError) as error:
            executor.shutdown(kill_workers=True)
            raise NotDrawn(
                f"The chart renderer died, or took over {_PATIENCE // 60} minutes. It dies under a cap on address "
                "space (ulimit -v): if there is one, export the run again where there is none."
            ) from error
    return image
