"""The same methods on the user's own pairs, template or words."""

from lesion.ui import frame
from lesion.ui.panels import own

with frame.page("Own_data", whole=True, form=own.form_of):
    if own.source():
        request = own.options()
        own.tokens(request)
        own.run(request)
