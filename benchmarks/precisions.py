"""How each precision ranks heads and typo neurons, against float32; and its time and memory."""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.stats import spearmanr

from lesion.core import load_model
from lesion.core.data import sources
from lesion.core.data.pairs import tokenise_pairs
from lesion.core.engine import hardware
from lesion.core.methods.patching import patch_to_logits
from lesion.core.model.spec import DEFAULT_MODEL
from lesion.core.runs.store import PACKAGE
from lesion.core.stats.intervals import largest, top_count

from . import fastest, ours, workloads
from .clock import Clock, megabytes
from .peers import Transformers
from .scores import Job

PAIRS = PACKAGE / "tests/fixtures/addition-pairs.csv"
#: Each entry's precision, and the type to which the replay rounds differences, whatever this device is faster at.
#: The first entry of a precision rounds nothing, and so equals float32 with the same weights.
ENTRIES = {
    "float32": ("float32", None),
    "bfloat16, exact": ("bfloat16", None),
    "bfloat16, differences": ("bfloat16", torch.bfloat16),
    "8bit, exact": ("8bit", None),
    "8bit, differences": ("8bit", torch.int8),
    "4bit, exact": ("4bit", None),
    "4bit, differences": ("4bit", torch.bfloat16),
}


def lesions(name: str, precision: str, rounding: torch.dtype | None, words: Job | None) -> dict[str, Any]:
    hardware.rounding_type = lambda precision, device: rounding
    model, found = load_model(name, precision=precision, device="cpu"), sources.load(PAIRS)
    pairs = [row.pair for row in tokenise_pairs(model.info, found.rows, found.lines, add_spaces=True)]
    words = words or workloads.jobs(model, {"sweep": 8, "deltas": 16, "screening": 1})["deltas"]
    clock = Clock()
    heads = patch_to_logits(model, pairs)["change"].mean(axis=0)
    seconds = clock.read()["seconds"]
    return {
        "heads": heads,
        "neurons": ours.deltas(model, words, clock)[: model.shape.count("neuron")],
        "seconds": seconds,
        "weights, MB": sum(weight.nbytes for weight in model.net.parameters()) / 1e6,
        "process, MB": megabytes("VmHWM"),
        "words": words,
        "pairs": pairs,
    }


@torch.no_grad()
def plain_bfloat16(name: str, pairs: list[Any]) -> np.ndarray:
    """The peers' fastest sweep on a model that computes in bfloat16. Its logits at least are in float32."""
    peer = Transformers(name)
    peer.net.bfloat16()
    peer.net.model.rotary_emb.__init__(peer.net.config)
    job = {
        "prompts": [list(pair.prompt) for pair in pairs],
        "counterfactuals": [list(pair.counterfactual) for pair in pairs],
        "answers": [pair.answer[0] for pair in pairs],
    }
    replay = fastest._Replay(peer, job)
    replay.unembedding = replay.unembedding.float()
    return replay.exact(list(range(len(peer.layers) * peer.heads))).numpy()


def agreement(kind: str, values: np.ndarray, exact: np.ndarray) -> dict[str, float]:
    """Heads are ranked by their effect's magnitude, and typo neurons by Δ."""
    count, size = (top_count(0.005, len(exact)), np.positive) if kind == "neurons" else (10, np.abs)
    shared = np.isin(largest(size(values), count), largest(size(exact), count))
    return {f"{kind}: ranks": spearmanr(values, exact).statistic, f"{kind}: top {count}": shared.sum()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="of the Llama family")
    name, rows = parser.parse_args().model, {}
    exact: dict[str, Any] = {}
    unrounded: dict[str, np.ndarray] = {}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for entry, way in ENTRIES.items():
            found = pool.submit(lesions, name, *way, exact.get("words")).result()
            exact = exact or found
            same = unrounded.setdefault(way[0], found["heads"])
            rows[entry] = (
                agreement("heads", found["heads"], exact["heads"])
                | agreement("heads, same weights", found["heads"], same)
                | {"largest error, share": np.abs(found["heads"] - same).max() / np.abs(same).max()}
                | agreement("neurons", found["neurons"], exact["neurons"])
                | {key: found[key] for key in ("seconds", "weights, MB", "process, MB")}
            )
        plain = pool.submit(plain_bfloat16, name, exact["pairs"]).result()
    rows["plain bfloat16"] = agreement("heads", plain, exact["heads"])
    print(pd.DataFrame(rows).T.to_string(float_format="{:.4g}".format, na_rep=""))


if __name__ == "__main__":
    main()
