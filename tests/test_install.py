"""The wheel, installed outside the checkout."""

import os
import shutil
import subprocess
import sys
import urllib.request
import zipfile

import pytest

from lesion.core.runs.store import PACKAGE

pytestmark = pytest.mark.slow
SHIPPED = ("core", "ui", "pages", ".streamlit", "cache/examples")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source, ignored = tmp_path_factory.mktemp("source"), shutil.ignore_patterns("__pycache__")
    for name in SHIPPED:
        shutil.copytree(PACKAGE / name, source / name, ignore=ignored)
    for name in ("app.py", "__init__.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(PACKAGE / name, source)
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", source / "dist", source], check=True
    )
    return next((source / "dist").glob("*.whl"))


def test_the_wheel_holds_every_module_page_setting_and_example(wheel):
    files = (path for name in SHIPPED for path in (PACKAGE / name).rglob("*"))
    expected = {
        f"lesion/{path.relative_to(PACKAGE).as_posix()}"
        for path in files
        if path.is_file() and path.suffix != ".pyc"
    }
    held = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert held == expected | {"lesion/app.py", "lesion/__init__.py"}


def test_the_installed_package_runs_both_studies_and_the_app(wheel, tmp_path, trained, words_file, serve):
    site = tmp_path / "site"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, wheel], check=True
    )
    script = f"""
from lesion.core import cli
from lesion.core.runs import store
assert str(store.PACKAGE) == {str((site / "lesion").resolve())!r}
assert store.PACKAGE not in store.default_root().parents and len(store.Store().runs()) == 5
assert cli.main(["arithmetic", "--model", {trained!r}, "--samples", "8", "--stages", "knockout"]) == 0
assert cli.main(["typos", "--model", {trained!r}, "--words", {str(words_file)!r}, "--stages", "deltas"]) == 0
"""
    environment = {
        "PYTHONPATH": str(site),
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
        "LESION_CACHE": "" if sys.platform == "linux" else str(tmp_path),
    }
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=os.environ | environment, check=True)
    address, _ = serve([site / "bin" / "lesion", "app"], "--port", environment)
    assert (
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{address}/_stcore/health").read()
        == b"ok"
    )
