"""The shipped notebook's cells run, and the app that they show listens on this machine only."""

import sys
from types import SimpleNamespace

import nbformat
import psutil
import pytest
from nbclient import NotebookClient

from lesion.core import show_app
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


def test_in_colab_the_app_goes_through_colabs_own_proxy(monkeypatch):
    ports = []
    output = SimpleNamespace(serve_kernel_port_as_iframe=lambda port, height: ports.append(port))
    monkeypatch.setitem(sys.modules, "google.colab", SimpleNamespace())
    monkeypatch.setitem(sys.modules, "google.colab.output", output)
    with show_app() as server:
        addresses = {tuple(connection.laddr) for connection in psutil.Process(server.pid).net_connections()}
        server.terminate()
    assert addresses == {("127.0.0.1", *ports)}
