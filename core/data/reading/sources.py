"""The old place of `lesion.core.data.sources`, until its importers have moved."""

from lesion.core.data.sources import *  # noqa: F403
