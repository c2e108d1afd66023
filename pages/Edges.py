"""The few edges that alone do the task."""

from lesion.ui import frame
from lesion.ui.panels import edges

with frame.study("Edges", panel=edges.panel, whole=True, request=edges.with_graph) as results:
    stage = "graph" if results.request.settings.as_json()["graph"] else "edges"
    edges.graph(results)
    if results.finding(stage):
        results.figures(*(("imported_faithfulness",) if stage == "graph" else ("faithfulness", "edge_cuts")))
    elif results.partial:
        results.figures("faithfulness", "imported_faithfulness")
    edges.importer(results)
