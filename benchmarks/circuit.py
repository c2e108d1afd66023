"""The search for GPT-2's circuit of indirect objects: one seed of the stage, and EAP-IG against AutoCircuit."""

import argparse
import json
import os
import subprocess
import tempfile
from itertools import product

import numpy as np
import pandas as pd

from lesion.core import load_model, run_pairs
from lesion.core.data.templates.builtin import TEMPLATES
from lesion.core.engine.model import Model
from lesion.core.experiments.samples import read_targets
from lesion.core.methods.search import eap_ig
from lesion.core.model.graph import graph_of
from lesion.core.runs.run import Run
from lesion.core.runs.shards import chunks
from lesion.core.runs.store import PACKAGE
from lesion.core.stages.edges.evaluator import SHARD
from lesion.core.stages.edges.stored import edge_table

from .clock import Clock, megabytes
from .versions import versions

_PAIRS = 2 * SHARD


_ONE_SEED = """
import json, resource, time
from lesion.core import load_model
from lesion.core import run_pairs

model, began = load_model({name!r}, precision="float32", device="cpu"), time.perf_counter()
run = run_pairs(task="ioi", model=model, samples=100, stages=["edges"], edge_seeds=1, seed={seed})
found = {{"seconds": time.perf_counter() - began, "peak MB": resource.getrusage(0).ru_maxrss / 1000}}
curve = run["faithfulness"].query("order == 'learned' and edges in (32, 64, 162, 324)")
print(json.dumps(found | dict(zip(curve["edges"].tolist(), curve["faithfulness"].tolist()))))
"""


def one_seed(name: str, commit: str | None, rounds: int) -> None:
    """Time the stage in a process of its own, and give its faithfulness at some sizes. Each round has a new seed."""
    rows = []
    with versions(commit) as found:
        for seed, version in product(range(rounds), found):
            figures = version.measured("-c", _ONE_SEED.format(name=name, seed=seed))
            rows.append({"version": version.name, "seed": seed} | figures)
    print(pd.DataFrame(rows).round(2).to_string(index=False))


def against_autocircuit(model: Model, run: Run, python: str, rounds: int) -> None:
    pairs = [sample.pair for sample in read_targets(run["targets"])]
    pairs = [pair for pair in pairs if len(pair.prompt) == len(pairs[0].prompt)][:_PAIRS]
    job = {
        "prompts": [pair.prompt for pair in pairs],
        "counterfactuals": [pair.counterfactual for pair in pairs],
        "answers": [pair.answer[0] for pair in pairs],
        "wrong": [pair.wrong for pair in pairs],
        "batch": SHARD,
    }
    rows, command = [], [python, "-m", "benchmarks.autocircuit"]
    for _ in range(rounds):
        clock = Clock()
        scores = sum(eap_ig(model, shard, "logit-diff")["scores"] for shard in chunks(pairs, SHARD))
        row = clock.read() | {"process": megabytes("VmHWM")}
        best = edge_table(graph_of(model.info), np.argsort(-np.abs(scores))[:3])
        rows.append(row | {"library": "Lesion", "best": list(best["sender"] + "->" + best["receiver"])})
        said = subprocess.check_output(command, input=json.dumps(job), text=True, cwd=PACKAGE)
        rows.append(json.loads(said) | {"library": "AutoCircuit"})
    summary = {"seconds": "median", "megabytes": "max", "process": "max", "best": "first"}
    print(pd.DataFrame(rows).groupby("library").agg(summary).to_string(float_format="{:.4g}".format))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", help="an interpreter with requirements-autocircuit.txt, to compare with")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--against", metavar="COMMIT", help="also run this earlier commit's stage, in turn")
    options, name = parser.parse_args(), TEMPLATES["ioi"].model
    if not options.python:
        one_seed(name, options.against, options.rounds)
        return
    model = load_model(name, precision="float32", device="cpu")
    with tempfile.TemporaryDirectory() as os.environ["LESION_CACHE"]:
        run = run_pairs(task="ioi", model=model, stages=[])
        against_autocircuit(model, run, options.python, options.rounds)


if __name__ == "__main__":
    main()
