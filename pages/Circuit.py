"""How the units are wired: the few edges that alone do the task."""

from lesion.ui import frame
from lesion.ui.panels import edges, sections

with frame.study("Circuit", panel=edges.panel, whole=True, request=edges.with_graph) as results:
    sections.draw(results, before=dict.fromkeys(("edges", "graph"), edges.graph))
    edges.importer(results)
