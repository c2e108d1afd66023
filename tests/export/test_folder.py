"""An export touches only what Lesion wrote, and outlives its renderer."""

import json
import re
import shutil
import subprocess
import sys

import altair as alt
import pandas as pd
import pytest
from faults import contents, hidden
from hypothesis import example, given, settings
from hypothesis import strategies as st

from lesion.core import LesionError, export_run, figures, load_model, open_run, run_pairs
from lesion.core.errors import NotDrawn
from lesion.core.export import folder, formats, renderer
from lesion.core.runs.run import Run
from lesion.core.runs.store import Store

pytestmark = pytest.mark.slow


@pytest.fixture
def run(fixtures):
    return open_run(fixtures / "export-format-1/run.zip")


def samples_only(run):
    return Run(Store().run_folder(run.id), ["samples"])


@pytest.fixture
def undrawn(monkeypatch):
    """For speed, where the figures do not matter."""
    monkeypatch.setattr(folder, "_pictures", lambda *_: [("figures/heads.svg", b"<svg/>")])


@pytest.fixture
def released(fixtures, tmp_path):
    """An export of Lesion 0.1, which has no checksums."""
    return shutil.copytree(fixtures / "export-format-1", tmp_path / "released")


@pytest.mark.parametrize(
    "record",
    [
        {"files": ["data.txt"]},
        {"format": 1, "id": "pairs-000000000000", "files": ["data.txt", "run.zip"]},
        {"files": ["data.txt"], "sha256": {"data.txt": "0"}, "seal": "0"},
        ["data.txt"],
    ],
)
def test_another_tools_folder_is_left_alone(run, fixtures, tmp_path, record):
    out = tmp_path / "theirs"
    out.mkdir()
    shutil.copy(fixtures / "export-format-1/run.zip", out)
    (out / "run.json").write_text(json.dumps(record))
    (out / "data.txt").write_text("theirs")
    before = contents(out)
    with pytest.raises(LesionError, match=r"would overwrite .*run\.json"):
        export_run(run, out)
    assert contents(out) == before and not hidden(out)


def test_an_export_without_checksums_is_left_alone(run, released, undrawn):
    before = contents(released)
    with pytest.raises(LesionError, match="would overwrite"):
        export_run(run, released)
    assert contents(released) == before


@pytest.mark.parametrize("name", ["heads.csv", "figures/heads.svg", "run.json"])
def test_an_edited_file_is_neither_overwritten_nor_removed(run, tmp_path, undrawn, name):
    export_run(run, out := tmp_path / "out")
    text = (out / name).read_text()
    (out / name).write_text(text.replace('"seed": 0', '"seed": 1') + "\n")
    before = contents(out)
    with pytest.raises(LesionError, match=f"would overwrite .*{name}, which"):
        export_run(run, out)
    assert contents(out) == before and not hidden(out)
    if name == "heads.csv":
        export_run(samples_only(run), out)
        assert (out / name).read_bytes() == before[name]
        assert not (out / "means.csv").exists()


def test_a_link_is_the_users(run, undrawn, tmp_path):
    export_run(run, out := tmp_path / "out")
    (out / "heads.csv").rename(tmp_path / "moved.csv")
    (out / "heads.csv").symlink_to(tmp_path / "moved.csv")
    with pytest.raises(LesionError, match=r"would overwrite .*heads\.csv"):
        export_run(run, out)


def bars(*labels):
    return alt.Chart(pd.DataFrame({"label": labels, "n": 1})).mark_bar().encode(y="label:N", x="n:Q")


def test_control_characters_are_drawn_as_marks():
    drawn = formats.as_images(bars("a\x0bb", "\x00", "\uffff").properties(title="\x1b"))
    assert all(mark in drawn["svg"].decode() for mark in ("a‹U+000B›b", "‹U+0000›", "‹U+FFFF›", "‹U+001B›"))
    assert drawn["png"].startswith(b"\x89PNG") and drawn["pdf"].startswith(b"%PDF")


def test_a_figure_uses_none_of_the_machines_fonts():
    drawn = formats.as_images(bars("␣owl🦉", "雪↵", "❤ مرحبا"))
    assert "␣owl🦉" in drawn["svg"].decode() and "雪↵" in drawn["svg"].decode()
    used = set(re.findall(rb"/BaseFont ?/\w+\+([\w-]+)", drawn["pdf"]))
    assert used == {b"LiberationSans", b"DejaVuSans"}
    assert drawn["png"] == formats.as_image(bars("␣owl‹U+1F989›", "‹U+96EA›↵", "❤ مرحبا"), "png")


def test_a_format_that_fails_costs_no_other(run, tmp_path, monkeypatch):
    def render(spec, kind, inches=6.75, real=renderer.render):
        if kind == "pdf":
            raise NotDrawn("No PDF.")
        return real(spec, kind, inches)

    monkeypatch.setattr(renderer, "render", render)
    monkeypatch.setattr(folder, "figures", lambda run: {"heads": bars("a")})
    with pytest.warns(UserWarning, match="missing: heads.pdf, heads.one-column.pdf. No PDF.$"):
        export_run(run, out := tmp_path / "out")
    assert {path.name for path in out.glob("figures/*")} == {"heads.svg", "heads.png", "captions.txt"}


def test_a_chart_of_over_5000_rows_is_drawn():
    chart = alt.Chart(pd.DataFrame({"n": range(5001)})).mark_bar().encode(x="max(n):Q")
    assert b"5,000" in formats.as_image(chart, "svg")


def test_a_dead_renderer_costs_only_the_figure_that_killed_it(run, tmp_path, monkeypatch):
    with pytest.raises(NotDrawn, match="renderer failed"):
        renderer.render('{"mark": 3}', "svg")
    fatal = bars("a\x0bb")
    monkeypatch.setattr(formats, "visible", lambda text: text)
    monkeypatch.setattr(folder, "figures", lambda run: figures(run) | {"heads": fatal})
    with pytest.warns(UserWarning, match="these figures are missing: heads. The chart renderer died"):
        export_run(run, out := tmp_path / "out")
    assert {path.stem for path in out.glob("figures/*.png")} == set(figures(run)) - {"heads"}
    assert json.loads((out / "run.json").read_text())["missing_figures"] == ["heads"]
    assert (out / "heads.csv").exists() and open_run(out / "run.zip").id == run.id


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on address space")
def test_a_cap_on_address_space_costs_at_most_the_figures(run, tmp_path):
    command = f'ulimit -v 24000000; "$0" -m lesion.core.cli runs export {run.id} out'
    done = subprocess.run(
        ["bash", "-c", command, sys.executable], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-2000:]
    assert {"heads.csv", "run.zip", "run.json", "report.html"} <= set(contents(tmp_path / "out"))
    assert (tmp_path / "out/figures/heads.png").exists() != ("figures are missing: heads" in done.stderr)


AWKWARD = st.sampled_from(
    [*"\x00\x0b\x1b\r\n\t\x7f\x85\u2028\u202e\ufffe\ufeff'\"\\<>&.[]{}$🦉雪", "</script>", "]]>"]
)
TEXT = st.lists(AWKWARD | st.characters(exclude_categories=["Cs"]), min_size=1, max_size=8).map("".join)


@pytest.fixture(scope="module")
def model(folder_of):
    return load_model(folder_of("llama"))


def test_any_text_survives_a_run_its_figures_and_its_report(model, tmp_path):
    @settings(max_examples=3)
    @example([("a\x0bb\x00", "\x1b[0m", "\x0c!"), ("\\x0b'", '"]', "\uffff")])
    @given(st.lists(st.tuples(TEXT, TEXT, TEXT), min_size=2, max_size=4))
    def check(rows):
        rows = [tuple(f"x{cell}x" for cell in row) for row in rows]
        run = run_pairs(pd.DataFrame(rows, columns=["prompt", "counterfactual", "answer"]), model)
        export_run(run, out := tmp_path / "out")  # over the one before it
        assert {path.stem for path in out.glob("figures/*.png")} == set(figures(run))
        assert not set((out / "report.html").read_text(encoding="utf-8")) & set("\x00\x0b\x0c\x1b")
        stored = json.loads((out / "run.json").read_bytes())["settings"]["rows"]
        assert [tuple(row[:3]) for row in stored] == rows
        assert list(open_run(out / "run.zip")["samples"]["prompt"]) == [row[0] for row in rows]

    check()
