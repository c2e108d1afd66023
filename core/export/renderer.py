"""Drawing charts in a process of their own, since the renderer can abort the process that it runs in.

It does so under a cap on address space (`ulimit -v`), for one. That process runs this file, and is kept for
the next chart, because starting the renderer takes longer than drawing.
"""

import atexit
import os
import pickle
import re
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from functools import cache, lru_cache

_PATIENCE = 180  # seconds for one chart
_lock = threading.Lock()


@lru_cache(maxsize=1)  # a chart is drawn to be measured, and then asked for again
def _svg(spec: str) -> str:
    import vl_convert

    return vl_convert.vegalite_to_svg(spec, allowed_base_urls=[])


def _draw(spec: str, kinds: list[str], inches: float) -> dict[str, bytes]:
    import vl_convert

    def sized(per_inch: int, unit: str = "") -> str:
        def size(found: re.Match[str]) -> str:
            width = inches * per_inch
            return f'width="{width:.3f}{unit}" height="{width * float(found[2]) / float(found[1]):.3f}{unit}"'

        return re.sub(r'width="([\d.]+)" height="([\d.]+)"', size, _svg(spec), count=1)

    makers = {  # the converter takes a pixel for a point
        "svg": lambda: sized(1, "in").encode(),
        "pdf": lambda: vl_convert.svg_to_pdf(sized(72)),
        "png": lambda: vl_convert.svg_to_png(sized(72), ppi=300),
    }
    return {kind: makers[kind]() for kind in kinds}


def _serve() -> None:
    """Answer each request on stdin with the images, or with the reason why there are none."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever the renderer prints is no reply
    with suppress(EOFError, BrokenPipeError):
        while True:
            request = pickle.load(sys.stdin.buffer)
            try:
                pickle.dump(_draw(*request), replies)
            except ValueError as error:
                pickle.dump(" ".join(str(error).split())[:200], replies)
            replies.flush()


@cache
def _process(parent: int) -> subprocess.Popen[bytes]:
    """`parent` is the caller's process id, so that a forked process starts a renderer of its own."""
    process = subprocess.Popen(
        [sys.executable, "-P", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        cwd=tempfile.gettempdir(),  # for a core dump
    )
    atexit.register(_end, process)
    return process


def _end(process: subprocess.Popen[bytes]) -> None:
    with suppress(OSError), process:
        process.kill()


def _exchange(spec: str, kinds: list[str], inches: float) -> dict[str, bytes] | str:
    if _process(os.getpid()).poll() is not None:  # as after Ctrl+C in a notebook
        _process.cache_clear()
    process = _process(os.getpid())
    assert process.stdin and process.stdout
    timer = threading.Timer(_PATIENCE, process.kill)
    timer.start()
    try:
        pickle.dump((spec, kinds, inches), process.stdin)
        process.stdin.flush()
        reply: dict[str, bytes] | str = pickle.load(process.stdout)
        return reply
    except BaseException:  # after an interrupt too, or its late reply would be taken for the next chart's
        _end(process)
        raise
    finally:
        timer.cancel()


def render(spec: str, kinds: list[str], inches: float = 6.75) -> dict[str, bytes]:
    """A Vega-Lite specification as `svg`, `pdf` or `png`, this wide on paper."""
    from lesion.core.errors import NotDrawn  # the renderer's own process imports nothing of Lesion

    try:
        with _lock:
            reply = _exchange(spec, kinds, inches)
    except (EOFError, OSError, pickle.UnpicklingError) as error:
        raise NotDrawn(
            f"The chart renderer died, or took over {_PATIENCE // 60} minutes. It dies under a cap on address "
            "space (ulimit -v): if there is one, export the run again where there is none."
        ) from error
    if isinstance(reply, str):
        raise NotDrawn(f"The chart renderer failed ({reply}). The tables hold the same numbers.")
    return reply


if __name__ == "__main__":
    _serve()
