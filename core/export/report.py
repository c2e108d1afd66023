"""One HTML page with a run's findings, figures and methods. It has no script and needs no network."""

import base64
import html
from collections.abc import Callable

from lesion.core.charts.catalogue import captions, catalogue, figures
from lesion.core.data.reading.cells import visible
from lesion.core.export.formats import svg_or_notice
from lesion.core.export.local_paths import text_without_paths
from lesion.core.export.methods import methods_paragraph
from lesion.core.glossary import terms_in
from lesion.core.requests.matching import outdated
from lesion.core.runs.integrity import require_whole
from lesion.core.runs.run import Run, stage_tables
from lesion.core.tasks.registry import TASKS, findings, from_record

_STYLE = """
body { font: 16px/1.55 system-ui, sans-serif; max-width: 54rem; margin: 2rem auto; padding: 0 1rem;
  color: #1a1a1a; background: #fff }
img { max-width: 100% } figure { margin: 1.5rem 0 } figcaption, .note, small { color: #555; font-size: .9rem }
h2 { margin-top: 2.5rem } p { white-space: pre-wrap }
"""


def report(run: Run, svg: Callable[[str], bytes] | None = None) -> str:
    """Return a run's report as HTML. `svg` can supply figures that are already drawn."""
    if svg is None:
        require_whole(run)
    record, charts, listed, captioned = run.record, figures(run), catalogue(run.study), captions(run)

    def escape(text: str) -> str:
        return html.escape(text_without_paths(text, record))

    parts = [f"<h1>{escape(run.title)}</h1>", "<h2>Methods</h2>", f"<p>{escape(methods_paragraph(run))}</p>"]
    parts += [f'<p class="note">{escape(lack)}</p>' for lack in outdated(run)]
    said = findings(run)
    for stage, tables in stage_tables(run).items():
        known = TASKS[run.study].stages.get(stage)
        parts.append(f"<h2>{escape(known.question if known else stage)}</h2>")
        if sentence := said.get(stage):
            answer, *evidence = map(escape, sentence.splitlines())
            cases = known.cases(run, from_record(record)) if known else []
            rest = [*map(escape, cases), *evidence]
            parts += [f"<p><b>{answer}</b></p>", *(f"<p>{paragraph}</p>" for paragraph in rest)]
        parts += [f'<p class="note">{escape(note)}</p>' for note in record["notes"].get(stage, [])]
        if "dropped" in tables and len(run["samples"]) + len(run["dropped"]) > 1:
            dropped = "; ".join(f"{row.count} {row.reason}" for row in run["dropped"].itertuples()) or "none"
            parts.append(f"<p>{len(run['samples']):,} samples were kept. Dropped: {escape(dropped)}.</p>")
        for name in (name for name in charts if listed[name].tables[0] in tables):
            image = base64.b64encode(svg(name) if svg else svg_or_notice(charts[name])).decode()
            caption = escape(captioned[name])
            parts.append(
                f'<figure><img alt="{name}" '
                f'src="data:image/svg+xml;base64,{image}"><figcaption>{caption}</figcaption></figure>'
            )
    used = terms_in(" ".join([*said.values(), *(captioned[name] for name in charts)]))
    parts += [
        "<h2>Glossary</h2>",
        *(f"<p><b>{escape(term.name)}.</b> {escape(term.meaning)}</p>" for term in used),
    ]
    versions = ", ".join(f"{name} {number}" for name, number in record["versions"].items())
    parts.append(
        f"<hr><small>{escape(f'Run {run.id}, made ' + record['created'][:10] + f' with {versions}.')}</small>"
    )
    head = f'<meta charset="utf-8"><title>{escape(run.title)}</title><style>{_STYLE}</style>'
    return visible(
        f'<!doctype html>\n<html lang="en"><head>{head}</head><body>\n'
        + "\n".join(parts)
        + "\n</body></html>\n"
    )
