"""A stage's sentence from a run's settings as they are stored."""

from typing import Any

from lesion.core.runs.run import Tables
from lesion.core.studies import registry
from lesion.core.studies.sentences import interval
from lesion.core.studies.settings import from_record

__all__ = ["finding", "interval"]


def finding(stage: str, tables: Tables, settings: dict[str, Any]) -> str | None:
    study = "typos" if "typos" in settings else "pairs" if "rows" in settings else "arithmetic"
    return registry.finding(stage, tables, from_record({"study": study, "settings": settings}))
