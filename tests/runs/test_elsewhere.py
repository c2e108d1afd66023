"""A request that runs in a process of its own."""

import pytest

from lesion.core import LesionError
from lesion.core.model.spec import ModelSpec
from lesion.core.requests.elsewhere import run_elsewhere
from lesion.core.requests.request import Request
from lesion.core.runs.store import Store
from lesion.core.stages.progress import Progress
from lesion.core.tasks.pairs.settings import PairSettings

pytestmark = pytest.mark.thorough  # each starts a process that imports torch
SETTINGS = PairSettings(rows=(("a b", "a c", "d", ""),))


class Noting(Progress):
    def __init__(self):
        self.stages = []

    def stage(self, name, number, total):
        self.stages.append(name)


def test_it_reports_its_stages_and_leaves_its_run_in_the_store(folder_of, tmp_path):
    progress, store = Noting(), Store(tmp_path / "given")
    run_elsewhere(Request(SETTINGS, ModelSpec(folder_of("llama")), ("patch",)), store, progress, None, None)
    assert progress.stages == store.runs()[0].record["stages"] == ["samples", "patch"]


def test_its_refusal_arrives_as_a_sentence():
    with pytest.raises(LesionError, match="at least 1"):
        run_elsewhere(Request(SETTINGS, ModelSpec("unused")), Store(), Progress(), 0, None)
