"""Which units do the job."""

from lesion.ui import frame
from lesion.ui.panels import examples, sections

with frame.study("Find") as results:
    sections.draw(results, after={"total": examples.positions, "positions": examples.positions})
    examples.all_samples(results)
