"""A run as a folder of ordinary files."""

import os
import tempfile
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

from lesion.core.charts.catalogue import captions, figures
from lesion.core.data.reading.cells import visible
from lesion.core.errors import LesionError, NotDrawn
from lesion.core.export import archive, formats, ownership, swap
from lesion.core.export.local_paths import text_without_paths
from lesion.core.export.report import report
from lesion.core.runs.files import draft_in, json_bytes, writing
from lesion.core.runs.run import Run


def _replaceable(folder: Path, names: Iterable[str], keep: Collection[Path] = ()) -> set[str]:
    """The earlier export's files, or an error if one of `names` is taken by any other file."""
    kept = {Path(path).expanduser().resolve() for path in keep}
    ours = {name for name in ownership.our_files(folder) if (folder / name).resolve() not in kept}
    if clashes := [name for name in names if os.path.lexists(folder / name) and name not in ours]:
        more = f" and {len(clashes) - 1} more" if len(clashes) > 1 else ""
        raise LesionError(
            f"Exporting would overwrite {folder / clashes[0]}{more}, which Lesion did not write, or which was "
            "changed since or is this run's input. Choose another folder, or move what is yours out of this one. "
            "A stored run is not computed again."
        )
    return ours


def prepare(folder: Path) -> None:
    """Find out before a long run that its results can be written."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        swap.recover(folder)
    _replaceable(folder, ["run.json"])


def _pictures(run: Run, missing: dict[str, str]) -> Iterator[tuple[str, bytes]]:
    """Yield the figures and the report. A figure or a format that fails goes into `missing`, with the reason."""
    drawn: dict[str, dict[str, bytes]] = {}
    for name, chart in figures(run).items():
        try:
            images = formats.as_images(chart)
        except NotDrawn as error:
            missing[name] = str(error)
            continue
        try:
            images["one-column.pdf"] = formats.as_image(chart, "pdf", 1)
        except NotDrawn as error:
            images["one-column.pdf"] = error
        for kind, image in images.items():
            if isinstance(image, NotDrawn):
                missing[f"{name}.{kind}"] = str(image)
            else:
                drawn.setdefault(name, {})[kind] = image
                yield f"figures/{name}.{kind}", image
    if drawn:
        listed = "".join(f"{name}\n{caption}\n\n" for name, caption in captions(run).items() if name in drawn)
        yield "figures/captions.txt", visible(text_without_paths(listed, run.record)).encode()
    yield "report.html", report(run, lambda name: drawn.get(name, {}).get("svg", formats.NOT_DRAWN)).encode()


def export_run(
    run: Run, folder: Path | str, keep: Collection[Path] = (), tell: Callable[[str], None] = warnings.warn
) -> None:
    """Write `run.json`, a CSV for each table, each figure as SVG, PDF and PNG, a report and an archive.

    The export is built aside, and then replaces what is unchanged of an earlier one in the folder. It touches
    no other file, and none of those in `keep`. If figures cannot be drawn, the rest is written and `tell`
    is given a sentence that names them.
    """
    folder, record, packed = Path(folder).expanduser(), run.record, archive.pack(run)
    prepare(folder)
    checksums: dict[str, str | None] = {}
    missing: dict[str, str] = {}
    with writing(folder), draft_in(folder) as draft:
        for files in (formats.tables_of(run), _pictures(run, missing), [("run.zip", packed)]):
            for name, data in files:
                path = draft / "new" / name
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(data)
                checksums[name] = ownership.checksum(path)
        if not set(record["stages"]) <= set(run.record["stages"]):
            raise LesionError(f"The run {run.id} was deleted while it was exported. Run it again.")
        if missing:
            record["missing_figures"] = list(missing)
        (draft / "new" / "run.json").write_bytes(json_bytes(ownership.sealed(record, checksums)))
        swap.swap_in(draft, folder, lambda: _replaceable(folder, [*checksums, "run.json"], keep))
    if missing:
        reasons = " ".join(dict.fromkeys(missing.values()))
        tell(f"The rest is in {folder}, but these figures are missing: {', '.join(missing)}. {reasons}")
