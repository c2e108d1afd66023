import csv
import gc
import os
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import hypothesis
import pytest
import tiny
import torch
import transformers
from filelock import FileLock
from reference import Reference
from tab import served

from lesion.core import load_model, run_arithmetic, run_pairs, run_prompts, run_typos
from lesion.core.export import formats
from lesion.core.interface.notebook import ShownRun
from lesion.core.loading import qwen_chatglm
from lesion.core.model.tokens import Tokens
from lesion.core.runs.store import Store, is_example
from lesion.core.tasks.registry import TASKS

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=60, database=None
)
hypothesis.settings.register_profile("fuzz", deadline=None, max_examples=10_000, database=None)
hypothesis.settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))
transformers.logging.disable_progress_bar()
# Each test process, and what it starts, keeps to its share: threads that outnumber the cores spin for each other.
CORES = max(1, torch.get_num_threads() // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1")))
os.environ["OMP_NUM_THREADS"] = str(CORES)
torch.set_num_threads(1)  # tiny models only lose by more


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    """Every test has an empty store of its own."""
    monkeypatch.setenv("LESION_CACHE", str(tmp_path / "store"))
    return tmp_path / "store"


@pytest.fixture(autouse=True)
def threads(request):
    torch.set_num_threads(CORES if request.node.get_closest_marker("real") else 1)


@pytest.fixture
def undrawn(monkeypatch):
    """Exports get blank figures, for a test of their tables. Drawing takes most of an export's time."""
    monkeypatch.setattr(
        formats, "as_images", lambda chart, kinds=formats.IMAGES, columns=2: dict.fromkeys(kinds, b"")
    )


@pytest.fixture(scope="session")
def fixtures():
    return Path(__file__).parent / "fixtures"


@pytest.fixture(scope="session")
def lacking():
    """Skips a test for want of a program or of data. CI installs them all, so there it fails."""
    return pytest.fail if os.environ.get("CI") else pytest.skip


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    return cache(lambda family: tiny.save(tiny.random_net(family), tmp_path_factory.mktemp(family)))


@pytest.fixture(
    scope="session",
    params=[
        name if name in ("gpt2", "llama", "gemma2") else pytest.param(name, marks=pytest.mark.slow)
        for name in tiny.AWKWARD
    ],
)
def both(request, folder_of):
    """Our model and the reference, for each family."""
    return load_model(folder_of(request.param)), Reference(folder_of(request.param))


@pytest.fixture
def llama(folder_of):
    return load_model(folder_of("llama"))


@pytest.fixture(
    scope="session", params=["bytes", "bytes with BOS, digits grouped", "sentencepiece", "tiktoken"]
)
def tokens(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    if request.param == "sentencepiece":
        return Tokens(tiny.llama_style(folder))
    if request.param == "tiktoken":
        (folder / "qwen.tiktoken").write_bytes(tiny.tiktoken_file())
        return Tokens(qwen_chatglm.FORMATS["qwen"].tokenizer(folder / "qwen.tiktoken"))
    return Tokens(
        tiny.byte_level() if request.param == "bytes" else tiny.byte_level(bos=True, split_digits=False)
    )


@pytest.fixture(scope="session")
def made_once(tmp_path_factory):
    """Gives a folder that all test processes share. The first to ask fills it."""
    base = tmp_path_factory.getbasetemp()
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def folder(name, fill):
        with FileLock(base / f"{name}.lock"):
            if not (base / f"{name}.done").exists():
                (base / name).mkdir(exist_ok=True)
                fill(base / name)
                (base / f"{name}.done").touch()
        return base / name

    return folder


@pytest.fixture(scope="session")
def trained(made_once):
    return str(made_once("trained", lambda folder: tiny.save(tiny.trained_net(), folder)))


@pytest.fixture(scope="session")
def words_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("words") / "words.csv"
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("word", "definition"), *((w.word, w.definition) for w in tiny.WORDS)])
    return path


@pytest.fixture(scope="session")
def finished(trained, words_file, made_once):
    """A store with a whole run of each study on the trained tiny model. Tests must not change it."""
    search = {"edge_steps": 20, "edge_samples": 12}
    sums = {"samples": 24, "top": 4, "side_samples": 6, "receiver_samples": 2, "receiver_exact": 3}
    typos = {"samples": 24, "typos": 3, "neuron_share": 0.05, "head_share": 0.2}

    def every(study):
        return [name for name, stage in TASKS[study].stages.items() if not stage.given]

    def fill(root):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("LESION_CACHE", str(root))
            search["related"] = ["The sum of 1 and 2 is => 3", "The sum of 2 and 2 is 4"]
            answered = run_arithmetic(trained, stages=every("arithmetic"), **sums, **search)["samples"]
            run_typos(trained, stages=every("typos"), words=words_file, **typos)
            pairs = answered[["prompt", "counterfactual", "answer", "wrong_answer"]][:10]
            run_pairs(pairs, trained, stages=every("pairs"), top=4, drop_unequal=True, **search)
            run_prompts(pairs.drop(columns="counterfactual"), trained)

    root = made_once("finished", fill)
    return {"root": root} | {run.study: ShownRun(run) for run in Store(root).runs() if not is_example(run)}


@pytest.fixture
def serve(tmp_path):
    with ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(served(tmp_path, *arguments, **options))


#: Families that share their modules' layout with another. `make test` compares only their passes with plain hooks.
ALIKE = ("qwen2", "mistral", "ministral3", "smollm3", "glm", "olmo3", "olmoe", "qwen3_moe", "gemma3_text")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    for item in items:
        given = item.callspec.params.values() if hasattr(item, "callspec") else ()
        if item.path.parent.name != "model" and any(
            isinstance(name, str) and name in ALIKE for name in given
        ):
            item.add_marker(pytest.mark.thorough)
    yield
    # The long tests go first, so that no process is left with one when the other has finished.
    items.sort(key=lambda item: not (item.get_closest_marker("real") or item.path.parent.name == "app"))


def pytest_collection_finish():
    """Spare every later collection of garbage the half million objects that the imports made."""
    gc.freeze()
