"""Explanations: their speed and memory, whether they name the deciding word, what they miss, and what cuts do."""

import argparse
import os
import re
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from lesion.core import explain, load_model
from lesion.core.data.papers.arithmetic import unrelated_sentences
from lesion.core.engine.edits import cut_value
from lesion.core.engine.model import Model
from lesion.core.engine.node_passes import NodePasses
from lesion.core.experiments.unrelated import unrelated_means
from lesion.core.methods import prompting
from lesion.core.methods.node_estimates import Score, estimate_graph
from lesion.core.model.nodes import Node, parse_nodes
from lesion.core.model.spec import DEFAULT_MODEL
from lesion.core.model.units import UNIT_KINDS, Unit
from lesion.core.requests.execute import run_study, runner_for
from lesion.core.runs.run import Run
from lesion.core.runs.store import Store
from lesion.core.stages.progress import Progress
from lesion.core.tasks.explain.retelling import retold
from lesion.core.tasks.explain.roles import USUAL_NODES, nodes_of
from lesion.core.tasks.explain.settings import ExplainSettings
from lesion.core.tasks.explain.words import Words, bare

from .clock import Clock
from .deciding_words import DECIDED

#: Model-written, and fixed before any was explained.
PROMPTS = (
    "The capital of Australia is the city of",
    "Water freezes when the temperature falls below",
    "The opposite of heavy is",
    "She opened the door and turned on the",
    "One, two, three, four, five,",
    "The dogs that live next to the school",
    "Shakespeare wrote a play called Romeo and",
    "Anna lent Peter her bicycle, and he thanked",
    "The days of the week are Monday, Tuesday,",
    "In Spanish, the word for water is",
    "import numpy as",
    "The largest planet in the solar system is",
    "He was not only a painter but",
    "Bees make honey, and cows give",
    "The Second World War ended in the year",
    "red apple, green pear, red apple, green",
    "Yesterday I walked to work, and today I will",
    "A doctor works in a hospital, and a teacher works in a",
    "Thank you very",
    "The Eiffel Tower stands in the centre of",
)
#: Each has twelve tokens for the default model.
_TIMED = (
    "When Mary and John went home, John gave a drink to",
    "The old brass keys to the wooden cabinet on the far left",
    "My friend said that the largest city in all of Japan is",
)


def ten_cut(model: Model) -> None:
    rows = []
    for prompt in PROMPTS:
        run = explain(prompt, model, stages=["nodes", "cuts"])
        ten = run["cuts"].query("k == 10")
        top, matched = ten["probability"].iloc[0], ten["probability"][1:]
        answer = run["answer"].iloc[0]
        rows.append(
            (prompt, answer["token"], answer["probability"], top, matched.median(), (matched > top).all())
        )
    table = pd.DataFrame(rows, columns=["prompt", "token", "intact", "top ten", "matched", "below all"])
    print(table.to_string(float_format="{:.3f}".format))
    print(f"Medians:\n{table[['intact', 'top ten', 'matched']].median().round(3).to_string()}")


def deciding_words(model: Model) -> None:
    """Count the prompts whose sentences name the deciding word, beside the word that gets most attention."""
    rows = []
    for prompt, answer, word in DECIDED:
        run = explain(prompt, model, answer=answer, stages=["nodes"])
        words, told = Words.of(run), " ".join(retold(run)[0])
        # An answer that repeats the word does not count: the sentences must give it as a word of the prompt.
        named = list(
            dict.fromkeys(re.findall(r"(?:most from|reads?|works? on|while at) (?:the \w+ )?“(.+?)”", told))
        )
        ids = tuple(run["samples"]["prompt_ids"][0].tolist())
        attention = prompting.activations(model, ids, "attention")[:, -1].nanmean((0, 1)).numpy()
        # The first token is the attention sink, and would always win. The last is where the heads stand.
        most, between = (
            bare(words.spelt[words.starts[at]]) for at in (attention.argmax(), 1 + attention[1:-1].argmax())
        )
        rows.append(
            {
                "word": word,
                "words named": ", ".join(named),
                "named": word in named,
                "named first": named[:1] == [word],
            }
            | {"most attention": most == word, "most, of the inner tokens": between == word}
            | {"count": len(named), "words": len(words.spelt), "right": run["answer"]["rank"][0] == 1}
        )
    table = pd.DataFrame(rows)
    print(table.to_string())
    print(f"Of {len(table)} prompts:\n{table.select_dtypes(bool).sum().to_string()}")
    print(f"The sentences name {table['count'].mean():.1f} of a prompt's {table['words'].mean():.1f} words.")


def missed(model: Model) -> None:
    """Cut every head at every position, and count those of the strongest that an explanation never measured."""
    means, rows = unrelated_means(runner_for(model, Store()), None), []
    for prompt in PROMPTS[:6]:
        run = explain(prompt, model, stages=["nodes"])
        ids = tuple(run["samples"]["prompt_ids"][0].tolist())
        score, passes = Score.of(estimate_graph(model, ids, None, None, means)), NodePasses(model, ids)
        heads = [Node(unit, position) for unit in model.shape.units("head") for position in range(len(ids))]
        outcomes = passes.run([{node: cut_value(model.shape, node, means)} for node in heads])
        with model.locked():
            effects = score(model, torch.stack([one.final for one in outcomes])) - score(model, passes.intact)
        measured = set(nodes_of(run["nodes"].query("exact")))
        found = [heads[n] in measured for n in effects.abs().argsort(descending=True)[:USUAL_NODES]]
        rows.append({"prompt": prompt} | {f"of the top {k}": sum(found[:k]) for k in (1, 3, USUAL_NODES)})
    print(pd.DataFrame(rows).to_string())


def _plain_pass(model: Model, ids: list[int], cut: list[Node]) -> None:
    """One whole forward pass, with a hook that overwrites each node."""

    def overwrite(node: Node, _: Any, arguments: Any, output: Any = None) -> None:
        (arguments[0] if output is None else output)[0, node.position, model.shape.columns(node.unit)] = 0

    with ExitStack() as stack, torch.no_grad():
        for node in cut:
            kind = UNIT_KINDS[node.unit.kind]
            module = model.layers[node.unit.layer].get_submodule(kind.module(model.info.family))
            register = (
                module.register_forward_pre_hook if kind.side == "input" else module.register_forward_hook
            )
            stack.enter_context(register(partial(overwrite, node)))
        model.net(torch.tensor([ids]), use_cache=False, logits_to_keep=1)


def _plain_seconds(model: Model, run: Run, sets: list[list[Node]]) -> float:
    """Return the time of a pass for each set. They cost the same, so every tenth is run."""
    ids, clock = run["samples"]["prompt_ids"][0].tolist(), Clock()
    for _, cut in clock.sampled(sets, 10):
        _plain_pass(model, ids, cut)
    return clock.read()["seconds"]


class _Times(Progress):
    def __init__(self) -> None:
        self.began, self.at = time.perf_counter(), dict[str, float]()

    def stage(self, name: str, number: int, total: int) -> None:
        self.at[name] = time.perf_counter() - self.began

    def partial(self, tables: Callable[[], Any]) -> None:
        tables()
        self.at["first graph"] = time.perf_counter() - self.began


def speed(model: Model) -> None:
    explain("This computes the means, once for the model", model)
    rows = []
    for prompt in _TIMED:
        run = run_study(ExplainSettings(prompt=prompt), model, progress=(times := _Times()), store=Store())
        links = [
            Node(Unit.parse(str(row.sender if row.receiver == "logits" else row.receiver)), 0)
            for row in run["links"].itertuples()
        ]
        links += nodes_of(run["nodes"].dropna(subset="reads_effect"))
        graph = [[node] for node in (*nodes_of(run["nodes"].query("exact")), *links)]
        plain = _plain_seconds(model, run, graph)
        sets = {*run["cuts"]["nodes"], *run["graph_cuts"]["nodes"]}
        cuts = _plain_seconds(model, run, [list(parse_nodes(nodes)) for nodes in sets])
        rows.append(
            {
                "tokens": len(run["samples"]["prompt_ids"][0]),
                "one pass": plain / len(graph),
                "first graph": times.at["first graph"],
                "first graph, in passes": times.at["first graph"] / (plain / len(graph)),
                "measured graph": times.at["cuts"],
                "× plain hooks": plain / times.at["cuts"],
                "with the cuts": times.at["reply"],
                "× plain hooks, with the cuts": (plain + cuts) / times.at["reply"],
            }
        )
    print(pd.DataFrame(rows).T.to_string(float_format="{:.2f}".format))


def memory(model: Model) -> None:
    ids = model.tokens.encode(" ".join(unrelated_sentences() * 2))[:500]
    clock = Clock()
    run = explain(model.tokens.decode(ids), model)
    used = clock.read()
    print(
        f"{np.size(run['samples']['prompt_ids'][0])} tokens: {used['seconds']:.0f} s, {used['megabytes']:.0f} MB."
    )


WORK = {work.__name__: work for work in (speed, memory, ten_cut, deciding_words, missed)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--only", nargs="+", choices=WORK, default=list(WORK))
    options = parser.parse_args()
    model = load_model(options.model, precision="float32", device="cpu")
    with tempfile.TemporaryDirectory() as os.environ["LESION_CACHE"]:
        for work in options.only:
            WORK[work](model)


if __name__ == "__main__":
    main()
