"""The shipped notebook's cells run, and the app that they show listens on this machine only."""

import socket
import sys
import threading
import weakref
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import nbformat
import psutil
import pytest
from nbclient import NotebookClient
from streamlit.proto.BackMsg_pb2 import BackMsg
from streamlit.proto.ForwardMsg_pb2 import ForwardMsg
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from lesion.core import ask, load_model, show_app
from lesion.core.loading import loading
from lesion.core.runs.store import PACKAGE

pytestmark = pytest.mark.slow


def test_the_cells_run_a_study_and_show_the_app(trained, tmp_path):
    notebook = nbformat.read(PACKAGE / "notebooks/lesion.ipynb", 4)
    notebook.cells[1].source += f"\nMODEL = {trained!r}"
    listening = "import psutil; print({c.laddr.ip for c in psutil.Process(app.pid).net_connections()}); app.terminate()"
    notebook.cells.append(nbformat.v4.new_code_cell(listening))
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    shown = str([cell.get("outputs") for cell in notebook.cells])
    assert "Switching off the top" in shown and "vega" in shown and 'src="http://127.0.0.1:' in shown
    assert notebook.cells[-1].outputs[0].text == "{'127.0.0.1'}\n"


@contextmanager
def proxy(port, headers):
    """Listens on loopback, and forwards one connection to the app with these headers in the place of its own."""

    def pipe(source, target):
        with suppress(OSError):
            while data := source.recv(65536):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def forward():
        with listener.accept()[0] as browser, socket.create_connection(("127.0.0.1", port)) as app:
            request, *lines = browser.recv(65536).decode().removesuffix("\r\n\r\n").split("\r\n")
            fields = dict(line.split(": ", 1) for line in lines) | headers
            app.sendall("\r\n".join([request, *map(": ".join, fields.items()), "", ""]).encode())
            threading.Thread(target=pipe, args=(browser, app), daemon=True).start()
            pipe(app, browser)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=forward, daemon=True).start()
        yield listener.getsockname()[1]


def first_message(port, host):
    """What the app answers to a page that asks for its script to run, through a proxy like Colab's."""
    public = f"{port}-gpu-t4-s-1a2b3c-c.us-west4-0.prod.colab.dev"
    headers = {
        "Host": host,
        "Origin": f"https://{public}",
        "X-Forwarded-Host": public,
        "X-Forwarded-Proto": "https",
    }
    with (
        proxy(port, headers) as own,
        socket.create_connection(("127.0.0.1", own)) as connection,
        connect(f"ws://127.0.0.1:{own}/_stcore/stream", sock=connection, subprotocols=["streamlit"]) as page,
    ):
        page.send(BackMsg(rerun_script={}).SerializeToString())
        return ForwardMsg.FromString(page.recv(120)).WhichOneof("type")


def test_in_colab_the_app_answers_colabs_proxy_alone_and_the_kernel_frees_its_models(monkeypatch, folder_of):
    ports = []
    output = SimpleNamespace(serve_kernel_port_as_iframe=lambda port, height: ports.append(port))
    monkeypatch.setitem(sys.modules, "google.colab", SimpleNamespace())
    monkeypatch.setitem(sys.modules, "google.colab.output", output)
    monkeypatch.setattr(loading, "_HANDLES", weakref.WeakSet())  # other tests' models stay
    model = load_model(folder_of("llama"))
    before, weight = ask("Snow is", model), weakref.ref(model.net.lm_head.weight)
    with show_app() as server:
        try:
            addresses = {
                tuple(connection.laddr) for connection in psutil.Process(server.pid).net_connections()
            }
            assert addresses == {("127.0.0.1", *ports)}
            runtime = "gpu-t4-s-1a2b3c.us-west4-c.c.codatalab-user-runtimes.internal"
            assert first_message(*ports, f"{runtime}:8007") == "new_session"
            for host in ("other.example", f"{runtime}.other.example", "other.internal"):
                with pytest.raises(InvalidStatus, match="403"):
                    first_message(*ports, host)
        finally:
            server.terminate()
    assert weight() is None
    assert ask("Snow is", model).equals(before)
