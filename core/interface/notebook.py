"""What Lesion shows in a notebook: a progress bar, a run that displays its findings, and the app."""

import atexit
import socket
import subprocess
import sys
import time
from html import escape
from importlib import import_module

from tqdm.auto import tqdm

from lesion.core.data.reading.cells import visible
from lesion.core.errors import LesionError
from lesion.core.interface.terminal import TerminalProgress, summary
from lesion.core.runs.run import Run, asked_stages, folder_of
from lesion.core.runs.store import PACKAGE
from lesion.core.stages.progress import Progress
from lesion.core.tasks.registry import findings

#: Colab's proxy reaches the server under the runtime's own name, which ends in `.internal`, or under its public one.
_COLAB_HOSTS = (
    *("127.0.0.1", "localhost"),
    *("*.codatalab-user-runtimes.internal", "*.colab.dev", "*.googleusercontent.com"),
)


class ProgressBar(Progress):
    """One bar, in a notebook or on a terminal. Elsewhere, such as in a log, the lines that the command prints."""

    def __init__(self) -> None:
        self.bar = tqdm(disable=None, leave=False, delay=0.5, unit="sample")
        self._lines = TerminalProgress()
        self._stage = self._label = ""

    def stage(self, name: str, number: int, total: int) -> None:
        self._stage = f"{number + 1}/{total} {name}: "
        self._lines.stage(name, number, total)

    def say(self, text: str) -> None:
        self.bar.write(visible(text), file=sys.stderr)

    def advance(self, label: str, done: int, total: int) -> None:
        if self.bar.disable:
            self._lines.advance(label, done, total)
            return
        if label != self._label or done < self.bar.n:
            self._label = label
            self.bar.set_description(self._stage + label, refresh=False)
            self.bar.reset(total)
        self.bar.update(done - self.bar.n)


class ShownRun(Run):
    """A run as the Python interface returns it."""

    def __init__(self, run: Run) -> None:
        super().__init__(folder_of(run), asked_stages(run))

    @property
    def findings(self) -> dict[str, str]:
        """Each stage's answer, in a sentence that claims no more than was measured."""
        return findings(self)

    def __str__(self) -> str:
        return summary(self)

    def _repr_html_(self) -> str:
        title, *lines = summary(self).splitlines()
        items = "".join(f"<li>{escape(line)}</li>" for line in lines)
        tables = escape(", ".join(self))
        return f'<div class="tex2jax_ignore"><b>{escape(title)}</b><ul>{items}</ul>Tables: {tables}</div>'


def _in_colab() -> bool:
    return "google.colab" in sys.modules


def show_app(height: int = 900) -> subprocess.Popen[bytes]:
    """Start the app on this machine, and show it below a notebook's cell. It ends with the notebook's kernel.

    It listens on loopback only. Colab shows it through its own proxy, which only the notebook's user can reach.

    The app is a process of its own, so the models that Lesion loaded in this one are freed first. A handle from
    `load_model` still works: it loads its model again when it is next used.
    """
    from IPython.display import IFrame, display

    if loading := sys.modules.get("lesion.core.loading.loading"):  # else no model was ever loaded here
        loading.unload_all()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags = [f"--server.port={port}", "--server.headless=true"]
    if _in_colab():
        # The proxy's page has another origin than the server, and a frame in it is sent no cookies.
        flags += ["--server.enableCORS=false", "--server.enableXsrfProtection=false"]
        flags += [f"--server.allowedHosts={host}" for host in _COLAB_HOSTS]
    command = [sys.executable, "-m", "streamlit", "run", str(PACKAGE / "app.py"), *flags]
    server = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    atexit.register(server.terminate)
    while True:
        if server.poll() is not None:
            raise LesionError("The app did not start. Run `lesion app` in a terminal to see why.")
        with socket.socket() as probe:
            if not probe.connect_ex(("127.0.0.1", port)):
                break
        time.sleep(0.2)
    if _in_colab():
        import_module("google.colab.output").serve_kernel_port_as_iframe(port, height=height)
    else:
        display(IFrame(f"http://127.0.0.1:{port}", "100%", height))
    return server
