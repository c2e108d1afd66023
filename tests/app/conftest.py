import os
import shutil
from contextlib import ExitStack

import pytest
import streamlit as st
from tab import Tab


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
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def stocked(finished, store):
    shutil.copytree(finished["root"] / "runs", store / "runs")
    return finished


@pytest.fixture
def app(browser, serve):
    """Gives a tab with a session of its own, on one server."""

    def tab():
        context = stack.enter_context(browser.new_context(viewport={"width": 1280, "height": 800}))
        context.set_default_timeout(120_000)
        return Tab(context.new_page(), *server)

    server = serve()
    with ExitStack() as stack:
        yield tab
