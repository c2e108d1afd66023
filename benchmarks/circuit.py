"""The search for GPT-2's circuit of indirect objects: one seed of the stage, and EAP-IG against AutoCircuit."""

import argparse
import json
import os
import subprocess
import tempfile

import numpy as np
import pandas as pd

from lesion.core import load_model, run_pairs
from lesion.core.data.builtin import TEMPLATES
from lesion.core.engine.model import Model
from lesion.core.experiments.samples import read_targets
from lesion.core.methods.search import eap_ig
from lesion.core.model.graph import graph_of
from lesion.core.runs.run import Run
from lesion.core.runs.shards import chunks
from lesion.core.runs.store import PACKAGE
from lesion.core.stages.circuits.evaluator import SHARD
from lesion.core.stages.circuits.stored import edge_table

from .clock import Clock, megabytes

_PAIRS = 2 * SHARD


def one_seed(model: Model) -> None:
    clock = Clock()
    run_pairs(task="ioi", model=model, samples=100, stages=["edges"], edge_seeds=1)
    print(
        f"One seed took {clock.read()['seconds']:.0f} s. The process peaked at {megabytes('VmHWM'):.0f} MB."
    )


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
    options, model = (
        parser.parse_args(),
        load_model(TEMPLATES["ioi"].model, precision="float32", device="cpu"),
    )
    with tempfile.TemporaryDirectory() as os.environ["LESION_CACHE"]:
        if options.python:
            run = run_pairs(task="ioi", model=model, stages=[])
            against_autocircuit(model, run, options.python, options.rounds)
        else:
            one_seed(model)


if __name__ == "__main__":
    main()
