import os
import shutil
from contextlib import ExitStack

import pytest
import streamlit as st
import tiny
import transformers
from tab import PATIENCE, Tab, served


@pytest.fixture(autouse=True)
def fresh_caches():
    st.cache_data.clear()
    st.cache_resource.clear()


@pytest.fixture(scope="module")
def browser(lacking):
    from playwright.sync_api import sync_playwright

    path = os.environ.get("LESION_BROWSER") or shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        lacking("The browser tests did not run: install Chromium, or set LESION_BROWSER to its path.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])  # or it emulates one


@pytest.fixture
def stocked(finished, store):
    shutil.copytree(finished["root"] / "runs", store / "runs")
    return finished


@pytest.fixture
def as_examples(stocked, store, tmp_path, monkeypatch):
    """The finished runs take the place of the stored examples, which are shown whatever the settings."""
    shutil.move(store / "runs", tmp_path / "examples")
    for module in ("lesion.core.runs.store", "lesion.ui.state.resources"):
        monkeypatch.setattr(f"{module}.EXAMPLES", tmp_path / "examples")
    return stocked


@pytest.fixture(scope="session")
def chatty(trained, made_once):
    """Another model than `trained`: it has a chat template, and other weights."""

    def fill(folder):
        net = transformers.AutoModelForCausalLM.from_pretrained(trained)
        net.model.layers[1].mlp.down_proj.weight.data *= 0.9
        tiny.save(net, folder, chat=True)

    return str(made_once("chatty", fill))


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    """A server takes long to start and to import torch. Its store is a link, for each test to point at its own."""
    link = tmp_path_factory.mktemp("server") / "store"
    with served(link.parent, env={"LESION_CACHE": str(link)}) as server:
        yield link, server


@pytest.fixture
def app(browser, store, request):
    """Gives a tab with a session of its own, on the shared server or on the one that is given."""

    def tab(server=None):
        if server is None:
            link, server = request.getfixturevalue("shared_server")
            store.mkdir(exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(store)
        context = stack.enter_context(browser.new_context(viewport={"width": 1280, "height": 800}))
        context.set_default_timeout(1000 * PATIENCE)
        return Tab(context.new_page(), *server)

    with ExitStack() as stack:
        yield tab
