"""How soon the app draws a page and answers a click, in Chromium. The default model must be on disk."""

import argparse
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from playwright.sync_api import Page, sync_playwright

from lesion.core.model.spec import DEFAULT_MODEL
from lesion.core.runs.run import Run, folder_of, shape_of
from lesion.core.runs.store import PACKAGE, Store, is_example

from .versions import Version, versions

#: Qwen 2.5 32B.
LARGE = {"layers": 64, "heads": 40, "neurons": 27648}
#: For each task, the pages to open, each with the page that comes nearest to it in release a212b1c.
PAGES = {
    "typos": {"Find": "Typos", "Test": "Ablation", "Transfer": "Variations"},
    "arithmetic": {"Find": "Heads", "Test": "Knockout", "Transfer": "Transfer"},
}
_READING = 10
_IDLE = """() => document.querySelector('[data-test-script-state="notRunning"]')
    && !document.querySelector('[data-stale="true"], [data-testid="stSkeleton"], body[data-busy]')
    && [...document.querySelectorAll('.stVegaLiteChart')].every(chart => chart.querySelector('svg, canvas'))"""
_IN_SIGHT = _IDLE.replace(
    "every(chart => ",
    "every(chart => chart.closest('[class*=st-key-chart-]').getBoundingClientRect().top > innerHeight || ",
)
_CHANGED = "before => (document.querySelector('#live-preview')?.innerText ?? before) != before"
_BEGUN = "() => document.querySelector('#live-draws')"
_MEASURED = "() => document.querySelector('#live-accuracy')"


def enlarged(run: Run, store: Store) -> str:
    """A copy of a run in which every table of all heads or all neurons is resampled to the large size."""
    folder, generator = store.run_folder(f"{run.study}-32b"), np.random.default_rng(0)
    shutil.copytree(folder_of(run), folder)
    for path in folder.glob("*/*.parquet"):
        table = pd.read_parquet(path)
        for kind in ("head", "neuron"):
            old, new = shape_of(run).count(kind), LARGE["layers"] * LARGE[f"{kind}s"]
            if kind in table and len(table) % old == 0:
                layer, number = np.divmod(np.arange(new), LARGE[f"{kind}s"])
                blocks = [
                    table.iloc[first + generator.integers(old, size=new)]
                    for first in range(0, len(table), old)
                ]
                pd.concat(block.assign(layer=layer, **{kind: number}) for block in blocks).to_parquet(
                    path, index=False
                )
    record = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(
        json.dumps(record | {"id": folder.name, "shape": record["shape"] | LARGE})
    )
    return folder.name


@contextmanager
def served(version: Version, root: Path) -> Iterator[tuple[str, psutil.Process]]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [
        sys.executable,
        "-m",
        "streamlit",
        "run",
        str(version.root / "app.py"),
        f"--server.port={port}",
    ]
    environment = version.environment(root) | {"STREAMLIT_SERVER_HEADLESS": "true"}
    with subprocess.Popen(command, env=environment, cwd=root, stdout=subprocess.DEVNULL) as server:
        try:
            while not psutil.Process(server.pid).net_connections():
                if server.poll() is not None:
                    raise SystemExit("The app did not start.")
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}", psutil.Process(server.pid)
        finally:
            server.kill()


def opening(page: Page, name: str, address: str) -> dict[str, float]:
    """Seconds until the page has drawn the charts that are in sight, and until it has drawn every chart."""
    began = time.perf_counter()
    page.goto(address)
    page.locator(".stVegaLiteChart").first.wait_for(state="attached")
    seconds = {}
    for charts, condition in (("in sight", _IN_SIGHT), ("every chart", _IDLE)):
        page.wait_for_function(condition, polling=50)
        seconds[f"{name}: {charts}"] = time.perf_counter() - began
    if page.locator('[data-testid="stException"]').count():
        raise SystemExit(f"{page.url} shows an exception.")
    return seconds


def clicking(page: Page, unit: str) -> dict[str, float]:
    """Seconds from a click on a head to its probability, to accuracy on some and all samples, and to quiet."""
    mark = page.locator(
        f'[data-unit="{unit}"], [aria-roledescription="rect mark"][aria-label*="unit: {unit};"]'
    )
    page.keyboard.press("Shift")  # the page holds the last clicked chart still until the user does something
    mark.first.evaluate("mark => mark.scrollIntoView({block: 'center'})")
    before = page.evaluate("document.querySelector('#live-preview')?.innerText ?? ''")
    mark.first.click(force=True)
    began, found = time.perf_counter(), {}
    for name, condition in (("probability", _CHANGED), ("some accuracy", _BEGUN), ("accuracy", _MEASURED)):
        page.wait_for_function(condition, arg=before, polling=50)
        found[name] = time.perf_counter() - began
    while True:
        page.wait_for_function(_IDLE, polling=50)
        found["quiet"] = time.perf_counter() - began
        page.wait_for_timeout(600)
        if page.evaluate(_IDLE):
            return found


def plain_loading() -> float:
    """Seconds for transformers alone to be imported and to load the model."""
    load = f"AutoModelForCausalLM.from_pretrained({DEFAULT_MODEL!r}, dtype='float32')"
    code = f"import os; from transformers import AutoModelForCausalLM; {load}; os._exit(0)"
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
    return time.perf_counter() - began


def _page(version: Version, address: str, name: str, study: str) -> str:
    name = name if (version.root / "pages/Find.py").exists() else PAGES[study][name]
    return f"{address}/{name}?task={study}"


def _processor_time(server: psutil.Process) -> pd.Series:
    browser = [child for child in psutil.Process().children(recursive=True) if "chrom" in child.name()]
    sides = {"processor time of the server": [server], "processor time of the browser": browser}
    return pd.Series({name: sum(sum(one.cpu_times()[:2]) for one in some) for name, some in sides.items()})


def _later_clicks(page: Page, name: str, server: psutil.Process) -> dict[str, float]:
    units, before = ("24.9", "26.2", "24.10"), _processor_time(server)
    medians = pd.DataFrame(clicking(page, unit) for unit in units).median()
    each = (_processor_time(server) - before) / len(units)
    return {f"{name}: {wait}": took for wait, took in (*medians.items(), *each.items())}


def _peak(server: psutil.Process) -> dict[str, float]:
    status = Path(f"/proc/{server.pid}/status")
    found = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    return {"the server's peak memory, in GB": int(found[1]) * 1024 / 1e9} if found else {}


def session(page: Page, version: Version, root: Path, only_clicks: bool) -> dict[str, float]:
    """Time a new server. Only the first round's store is new, and lacks the self-check and the means."""
    start = "a later start" if any(root.iterdir()) else "a new store"
    with served(version, root) as (address, server):
        find = _page(version, address, "Find", "arithmetic")
        found = opening(page, "the first page", find)
        page.wait_for_timeout(1000 * _READING)
        found |= {f"first click, {start}: {name}": took for name, took in clicking(page, "24.2").items()}
        found |= _later_clicks(page, "later clicks", server) | _peak(server)
        if only_clicks:
            return found
        if version.root == PACKAGE:  # A click acts at every position. In release a212b1c it acts at the last.
            opening(page, "", f"{find}&at=last")
            clicking(page, "24.2")
            found |= _later_clicks(page, "later clicks at the last position", server)
        for study, names in PAGES.items():
            for name in names:
                found |= opening(page, f"{name}, {study}", _page(version, address, name, study))
        for run in Store(root).runs() if version.root == PACKAGE else ():
            if is_example(run) and run.study in PAGES:
                large = enlarged(run, Store(root))
                for name in PAGES[run.study]:
                    found |= opening(page, f"{name}, {run.study}, 32B", f"{address}/{name}?run={large}")
                shutil.rmtree(Store(root).run_folder(large))
        return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="COMMIT", help="also run this earlier commit, in turn")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only-clicks", action="store_true", help="leave out the other pages")
    options, rows = parser.parse_args(), []
    with (
        versions(options.against) as found,
        tempfile.TemporaryDirectory() as root,
        sync_playwright() as playwright,
    ):
        browser = playwright.chromium.launch(
            executable_path=os.environ.get("LESION_BROWSER") or shutil.which("chromium"),
            args=["--disable-gpu"],  # or it emulates one, on the cores that the model needs
        )
        for _ in range(options.rounds):
            if not options.only_clicks:
                print(f"Plain transformers loads the model in {plain_loading():.1f} s.")
            for version in found:
                with browser.new_page(viewport={"width": 1280, "height": 800}) as page:
                    page.set_default_timeout(120_000)
                    store = Path(root) / version.name
                    store.mkdir(exist_ok=True)
                    times = session(page, version, store, options.only_clicks)
                    print(
                        version.name, {name: round(took, 2) for name, took in times.items()}, file=sys.stderr
                    )
                    rows += [(version.name, *item) for item in times.items()]
    table = pd.DataFrame(rows, columns=["version", "wait", "seconds"])
    medians = table.pivot_table("seconds", "wait", "version", "median", sort=False)
    if options.against:
        medians["ratio"] = medians["now"] / medians[options.against]
    print(medians.round(2).to_string())


if __name__ == "__main__":
    main()
