"""Take the manual's picture of each page (`make pictures`). It needs Chromium, and downloads the default model."""

import io
import os
import shutil
import sys
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

from lesion.core.runs.store import PACKAGE

sys.path.insert(0, str(PACKAGE / "tests"))
from tab import Tab, served


def _save(tab: Tab, name: str) -> None:
    tab.page.mouse.move(0, 0)
    image = Image.open(io.BytesIO(tab.settle().page.screenshot())).convert("RGB")
    image.save(PACKAGE / f"docs/pictures/{name}.png", optimize=True)


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        served(Path(folder), env={"LESION_CACHE": folder}) as (address, _),
        sync_playwright() as playwright,
    ):
        browser = playwright.chromium.launch(
            executable_path=os.environ.get("LESION_BROWSER") or shutil.which("chromium"),
            args=["--disable-gpu"],
        )
        tab = Tab(browser.new_page(viewport={"width": 1280, "height": 800}), address)
        tab.page.set_default_timeout(600_000)
        _save(tab.open("Find", off="24.2,24.9").press("See the effect"), "find")
        for page in ("Test", "Unit", "Transfer"):
            _save(tab.go(page), page.lower())
        _save(tab.open().press("See the graph, and cut it").press("supporting nodes"), "playground")
        _save(tab.open("Circuit", task="ioi", model="openai-community/gpt2"), "circuit")
        _save(tab.open("Own_data").press("Try the example"), "own-data")
        _save(tab.go("Runs"), "runs")


if __name__ == "__main__":
    main()
