"""The app's server, and a browser tab on it that is used as a person would use it."""

import os
import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from urllib.parse import parse_qsl, urlencode, urlsplit

from playwright.sync_api import expect
from streamlit.proto.BackMsg_pb2 import BackMsg
from streamlit.proto.ForwardMsg_pb2 import ForwardMsg

from lesion.core.runs.store import PACKAGE

#: The longest wait, in seconds.
PATIENCE = int(os.environ.get("LESION_PATIENCE", "180"))
expect.set_options(timeout=1000 * PATIENCE)
#: True once nothing is running, waiting or being replaced.
_QUIET = """() => document.querySelector('[data-testid="stException"]')
    || window.lesion?.redraw && !window.lesion.clicks.length && !window.lesion.waiting
    && !window.lesion.stale && !window.lesion.leaving
    && !document.querySelector('[data-stale="true"], [data-testid="stSkeleton"]')
    && !document.querySelector('[class*="st-key-chart-"]:not([data-shown])')
    && document.querySelector('[data-test-script-state="notRunning"]')"""


@contextmanager
def served(
    folder,
    command=(sys.executable, "-m", "streamlit", "run", PACKAGE / "app.py"),
    port_flag="--server.port",
    env=None,
):
    """Starts the app from a folder outside the checkout, and gives its address and its process.

    Unless `env` says otherwise it loads no model unasked, so that a button which does cannot vanish under a test.
    """
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = os.environ | {"STREAMLIT_SERVER_HEADLESS": "true", "LESION_PRELOAD": "0"} | (env or {})
    with subprocess.Popen([*command, f"{port_flag}={port}"], cwd=folder, env=environment) as server:
        try:
            while True:
                assert server.poll() is None, "the app did not start"
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}", server
        finally:
            server.kill()


def _query_of(url):
    return dict(parse_qsl(urlsplit(url).query, keep_blank_values=True))


def _pattern(text):
    """Match a text, whichever of its characters the app has put word joiners between."""
    return "\u2060*".join(map(re.escape, text))


class Tab:
    """A quiet page may still have work to begin. So `says`, `reads`, `has_query` and `numbers` wait for a state."""

    def __init__(self, page, address, server=None):
        self.page, self.address, self.server = page, address, server
        #: Whether the server has yet to begin, or to finish, a run that the browser asked for. The page does not
        #: show the first, and a busy server can take seconds over it.
        self._owed = ""
        page.on("websocket", self._follow)

    def _follow(self, socket):
        def sent(frame):
            if BackMsg.FromString(frame).HasField("rerun_script"):
                self._owed = "begin"

        def received(frame):
            kind = ForwardMsg.FromString(frame).WhichOneof("type")
            steps = {("begin", "new_session"): "finish", ("finish", "script_finished"): ""}
            self._owed = steps.get((self._owed, kind), self._owed)

        socket.on("framesent", sent)
        socket.on("framereceived", received)

    def open(self, path="", **query):
        self.page.goto(f"{self.address}/{path}?{urlencode(query)}")
        return self.settle()

    def settle(self):
        """Quiet twice running, since the browser asks for a run a moment after its cause."""
        deadline = time.monotonic() + PATIENCE
        while True:
            self.page.wait_for_function(_QUIET)
            self.page.wait_for_timeout(250)
            if not self._owed and self.page.evaluate(_QUIET) and not self._owed:
                break
            assert time.monotonic() < deadline, f"the server did not {self._owed or 'finish'} its run"
        failures = self.page.get_by_test_id("stException")
        assert not failures.count(), failures.first.text_content()
        return self

    @property
    def query(self):
        return _query_of(self.page.url)

    def has_query(self, wanted):
        """Wait until the query is this dictionary, or until this function of it is true."""
        holds = wanted if callable(wanted) else wanted.__eq__
        self.page.wait_for_url(lambda url: holds(_query_of(url)))
        return self

    def says(self, selector, *texts):
        """Wait until the first such element contains each of these texts."""
        for text in texts:
            expect(self.page.locator(selector).first).to_contain_text(
                re.compile(_pattern(text)), use_inner_text=True
            )
        return self

    def reads(self, locator, texts):
        """Wait until these elements have exactly these texts."""
        expect(locator).to_have_text([re.compile(f"^{_pattern(text)}$") for text in texts])
        return self

    @property
    def links(self):
        return self.page.locator(".st-key-links").get_by_role("link")

    def go(self, name):
        self.links.filter(has_text=re.compile(f"^{name} ")).click()
        self.page.wait_for_url(re.compile(f"/{name.replace(' ', '_')}(\\?|$)"))
        return self.settle()

    def button(self, name):
        return self.page.get_by_role("button", name=name).locator("visible=true").first

    def press(self, name):
        self.button(name).click()
        return self.settle()

    def type(self, label, text):
        box = self.page.get_by_label(label, exact=True)
        box.fill(text)
        box.press("Control+Enter" if box.evaluate("box => box.tagName") == "TEXTAREA" else "Enter")
        return self.settle()

    def choose(self, label, option):
        box = self.page.get_by_role("combobox", name=label)
        # A list closes when the page scrolls, so the scrolling has to be over before it is opened.
        box.evaluate("box => box.scrollIntoView({block: 'center', behavior: 'instant'})")
        self.page.evaluate(
            "() => new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"
        )
        box.click()
        self.page.get_by_role("option", name=option).first.click()
        return self.settle()

    def mark(self, unit, figure="heads-0"):
        return self.page.locator(f'.st-key-chart-{figure} [data-unit="{unit}"]').first

    def reach(self, mark):
        """Scroll as a person does, with an event that lets go of the last chart that was clicked."""
        self.page.keyboard.press("Shift")
        mark.evaluate("mark => mark.scrollIntoView({block: 'nearest'})")
        return mark

    def click(self, unit, figure="heads-0"):
        self.reach(self.mark(unit, figure)).click(force=True)  # a label may lie over it
        return self.settle()

    def text(self, selector):
        return self.page.locator(selector).first.inner_text().replace("\u2060", "")

    def numbers(self, row):
        """The live panel's intact and changed values. A row gets its id when they are final."""
        cells = self.page.locator(f"#live-{row} .big")
        expect(cells.nth(1)).to_have_text(re.compile(r"\d"))
        return [float(text.strip("<%")) for text in cells.all_inner_texts()[:2]]

    def in_sight(self, locator):
        box, size = locator.bounding_box(), self.page.viewport_size
        return (
            box["y"] >= 0
            and box["y"] + box["height"] <= size["height"]
            and box["x"] + box["width"] <= size["width"]
        )

    def upload(self, name, data):
        with self.page.expect_response(lambda response: response.request.method == "PUT"):
            self.page.locator("input[type=file]").first.set_input_files(
                {"name": name, "mimeType": "text/plain", "buffer": data}
            )
        return self.settle()

    def download(self, name):
        with self.page.expect_download() as download:
            self.button(name).click()
        return download.value.path().read_bytes()
