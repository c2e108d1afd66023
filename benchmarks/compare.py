"""Lesion against TransformerLens and nnsight, on one model and the same samples, taking turns."""

import argparse
import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import spearmanr

from lesion.core import load_model
from lesion.core.model.spec import DEFAULT_MODEL

from . import limit, workloads
from .scores import Job
from .versions import versions
from .worker import NARROW, Worker, started

PEERS = ("TransformerLens", "nnsight")
#: The float32 entry of the commit that `--against` names.
EARLIER = "Lesion, earlier"
WAYS = ("fastest", "documented")
#: In logits and nats; Δ is two orders smaller.
TOLERANCES = dict.fromkeys(workloads.SIZES, 1e-3) | {"deltas": 1e-4}


def entries(
    work: str, peers: Sequence[str], workers: Collection[str], ways: Collection[str]
) -> list[tuple[str, str]]:
    """Return who does some work, and in which way. The estimate has no documented way, and is set against the sweep."""
    documented = {"estimate": [], "sweep": list(dict.fromkeys([*peers, "transformers"]))}.get(work, peers)
    theirs = [*((p, "fastest") for p in peers), *((p, "documented") for p in documented)]
    narrow = [(name, "ours") for name in NARROW if work in ("sweep", "knockout") and name in workers]
    earlier = [(EARLIER, "ours")] if EARLIER in workers else []
    return [("Lesion", "ours"), *narrow, *earlier, *(entry for entry in theirs if entry[1] in ways)]


def difference(work: str, entry: str, values: Sequence[float], expected: Sequence[float]) -> float:
    """Return the largest difference from Lesion's result, among the values that an entry computed."""
    found, wanted = np.array(values), np.array(expected)
    computed = ~np.isnan(found)
    largest = float(np.abs(found - wanted)[computed].max()) if computed.any() else np.inf
    if not largest <= TOLERANCES[work]:
        raise SystemExit(
            f"{entry} differs from Lesion on {work} by {largest:.2g}, so their times do not compare."
        )
    return largest


def top_ten_found(estimated: Sequence[float], exact: Sequence[float]) -> int:
    return int((~np.isnan(estimated))[np.argsort(-np.abs(exact))[:10]].sum())


def one_round(
    workers: Mapping[str, Worker],
    jobs: Mapping[str, Job],
    peers: Sequence[str],
    number: int,
    whole: bool,
    ways: Collection[str] = WAYS,
) -> list[dict[str, Any]]:
    rows = []
    for work, job in jobs.items():
        order = entries(work, peers, workers, ways)
        turn = number % len(order)  # so that no entry always follows the same one
        results = {
            entry: workers[entry[0]](entry[1], work, job, whole) for entry in order[turn:] + order[:turn]
        }
        expected = job["effects"] if work == "estimate" else results["Lesion", "ours"]["values"]
        for library, way in order:
            result = results[library, way]
            values = result.pop("values")
            if library in NARROW:
                result["ranks"] = spearmanr(values, expected).statistic
            else:
                result["difference"] = difference(work, f"{library} ({way})", values, expected)
            result["top ten"] = top_ten_found(values, expected) if work == "estimate" else None
            rows.append({"round": number, "work": work, "library": library, "way": way, **result})
            print(
                f"round {number + 1}, {work}, {library} ({way}): {result['seconds']:.2f} s", file=sys.stderr
            )
    return rows


def summary(rows: list[dict[str, Any]]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return every entry's median, and the ratios."""
    keys, worst = (
        ["work", "way", "library"],
        {"megabytes": "max", "difference": "max", "top ten": "min", "ranks": "min"},
    )
    table = pd.DataFrame(rows, columns=[*keys, "seconds", *worst]).groupby(keys, sort=False)
    times = table["seconds"].agg(seconds="median", least="min", most="max").join(table.agg(worst))

    def best(work: str, way: str, column: str = "seconds") -> float:
        own = times.query("work == @work and way == @way and library != @EARLIER and library not in @NARROW")[
            column
        ]
        return float(
            (own.drop("transformers", level="library", errors="ignore") if len(own) > 1 else own).min()
        )

    ratios = [
        {
            "work": work,
            "× documented": best(taught, "documented") / best(work, "ours"),
            "× fastest": best(work, "fastest") / best(work, "ours"),
            "share of documented memory": best(work, "ours", "megabytes")
            / max(best(taught, "documented", "megabytes"), 1),
        }
        for work in times.index.unique("work")
        for taught in ["sweep" if work == "estimate" else work]
    ]
    return times, pd.DataFrame(ratios).set_index("work")


def within_rounds(rows: list[dict[str, Any]]) -> pd.DataFrame:
    """Return the faster peer's time over Lesion's. It is taken within each round, where a machine's drift cancels."""
    table, keys = pd.DataFrame(rows), ["work", "round"]
    theirs = table.query("way == 'fastest'").groupby(keys)["seconds"].min()
    ours = table.query("way == 'ours'").join(theirs.rename("theirs"), on=keys)
    ratios = (ours["theirs"] / ours["seconds"]).groupby([ours["work"], ours["library"]], sort=False)
    return ratios.agg(["median", "min", "max"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="of the Llama family")
    parser.add_argument("--python", default=".venv-peers/bin/python", help="the peers' interpreter")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--only", nargs="+", choices=TOLERANCES, default=list(TOLERANCES), help="pieces of work"
    )
    parser.add_argument("--whole", action="store_true", help="run every turn of the documented loops")
    parser.add_argument("--against", metavar="COMMIT", help="run this earlier commit too, in float32")
    parser.add_argument("--precisions", nargs="*", choices=NARROW.values(), default=list(NARROW.values()))
    parser.add_argument("--ways", nargs="*", choices=WAYS, default=WAYS, help="the peers' entries")
    options = parser.parse_args()

    model = load_model(options.model, precision="float32", device="cpu")
    jobs = workloads.jobs(model)
    shape, operations = model.shape, limit.sweep_operations(model, jobs["sweep"])
    jobs = {work: job for work, job in jobs.items() if work in options.only}
    del model
    rows = []
    with ExitStack() as stack:
        ours = ["Lesion", *(name for name, precision in NARROW.items() if precision in options.precisions)]
        theirs = [
            *(PEERS if options.ways else []),
            *(["transformers"] if "documented" in options.ways else []),
        ]
        pythons = dict.fromkeys(ours, sys.executable) | dict.fromkeys(theirs, options.python)
        workers = {
            name: stack.enter_context(started(python, name, options.model))
            for name, python in pythons.items()
        }
        for earlier in stack.enter_context(versions(options.against))[1:]:
            workers[EARLIER] = stack.enter_context(
                started(sys.executable, "Lesion", options.model, earlier.root)
            )
        rate = limit.matmul_rate(shape) if "sweep" in jobs else 0.0
        for number in range(options.rounds):
            rows += one_round(workers, jobs, PEERS, number, options.whole, options.ways)

    times, ratios = summary(rows)
    print(times.to_string(float_format="{:.4g}".format, na_rep=""), end="\n\n")
    print(ratios.to_string(float_format="{:.2f}".format), end="\n\n")
    if "fastest" in options.ways:
        print("× fastest, within rounds", within_rounds(rows).round(2).to_string(), sep="\n", end="\n\n")
    if "sweep" in jobs:
        seconds = times["seconds"].to_dict()
        taken = seconds["sweep", "ours", "Lesion"]
        reached = operations / taken
        if plain := seconds.get(("sweep", "documented", "transformers")):
            print(f"The sweep is {plain / taken:.1f}× a plain transformers loop.")
        print(
            f"float32 reaches {reached / 1e9:.0f} GFLOP/s, {reached / rate:.0%} of the best matmul's {rate / 1e9:.0f}."
        )


if __name__ == "__main__":
    main()
