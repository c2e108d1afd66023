"""Total effects, at each named position."""

from lesion.ui import frame

with frame.study("Positions", "head") as results:
    if results.finding("total"):
        results.figures("total_heads", "strongest_totals", "total_mlps")
