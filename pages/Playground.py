"""One prompt, typed by hand."""

from lesion.ui import frame
from lesion.ui.panels import playground

with frame.page("Playground", panel=True, whole=True) as page:
    page.panel = playground.panel
    playground.prompts()
    playground.views()
