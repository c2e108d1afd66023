"""The `patch` stage: every head's direct effect on the answer."""

import numpy as np
import pandas as pd

from lesion.core.methods.effects import effect_columns, shown_metric, unit_columns
from lesion.core.model.answers import LAST, Query
from lesion.core.model.units import parse_receivers
from lesion.core.runs.run import Tables
from lesion.core.stages import columns as c
from lesion.core.stages.block_sums import BLOCK_SUMS, block_sums
from lesion.core.stages.pairs import baseline
from lesion.core.stages.pairs.predictions import top_tokens
from lesion.core.stages.pairs.ranking import (
    EXACT_UNITS,
    PairStudy,
    head_effects,
    patched_heads,
    run_scaling,
    sweep_cost,
)
from lesion.core.stages.pairs.receivers import into
from lesion.core.stages.pairs.settings import PatchSettings
from lesion.core.stages.pairs.wording import Wording
from lesion.core.stages.sentences import counted, largest_rows, paragraphs
from lesion.core.stages.stage import NARROW_INTERVALS, Stage, Table
from lesion.core.stages.tables import labelled
from lesion.core.stats.intervals import Bootstrap, largest


def _predictions(study: PairStudy) -> pd.DataFrame:
    """Figure 1: what the intact model says after a few prompts, and after their counterfactuals."""
    samples = study.identify[:4]
    queries = [Query(ids, s.pair.answer) for s in samples for ids in (s.pair.prompt, s.pair.counterfactual)]
    scores = study.answers("Reading predictions", queries)
    paired = {name: values.reshape(len(samples), 2, -1) for name, values in scores.items()}
    texts = {n: f"{s.facts['prompt']}\n{s.facts['counterfactual']}" for n, s in enumerate(samples)}
    return top_tokens(study.tokens, paired, texts, ("prompt", "counterfactual"))


def patch(study: PairStudy) -> Tables:
    if named := study.settings.paths_end_at:
        exact = EXACT_UNITS if study.settings.estimate else None
        (heads,) = into(study, study.identify, parse_receivers(named), exact).values()
        return {"heads": heads}
    samples, patched = study.identify, patched_heads(study)
    leading = largest(np.abs(patched["change"].mean(axis=0)), EXACT_UNITS)
    units = unit_columns(study.shape, "head").iloc[patched["senders"][leading]].reset_index(drop=True)
    change = patched["change"][:, leading]
    per_sample = pd.DataFrame({"sample": [sample.number for sample in samples]})
    per_sample = per_sample.assign(reference=patched["reference"], other=patched["other"])
    tables = {
        "heads": head_effects(study),
        "head_blocks": block_sums("head", patched, study.bootstrap(samples).group_of),
        "predictions": _predictions(study),
        "head_samples": per_sample.merge(units, how="cross").assign(change=change.ravel()),
        # With these, a stored run's knockouts can be tried live.
        "means": pd.DataFrame(
            [
                (kind, layer, rows[LAST])
                for kind, means in study.means_at("last").items()
                for layer, rows in enumerate(means)
            ],
            columns=["kind", "layer", "values"],
        ),
    }
    if "template" in samples[0].facts:
        templates = np.array([sample.facts["template"] for sample in samples])
        by_template = {}
        for name in dict.fromkeys(templates):
            rows = np.flatnonzero(templates == name)
            part = {
                "change": change[rows],
                "reference": patched["reference"][rows],
                "other": patched["other"][rows],
            }
            columns = effect_columns(part, run_scaling(study), Bootstrap(len(rows), study.settings.seed))
            by_template[name] = units.assign(**columns, n=len(rows), scale=run_scaling(study).scale)
        tables["heads_by_template"] = labelled("template", by_template)
    return tables


def _sides(tables: Tables, settings: PatchSettings, wording: Wording) -> str:
    """Return the sentence on the two plain runs, which every effect is read against."""
    over = f"This was measured on {counted(tables['heads']['n'].iloc[0], 'pair')}."
    if "head_samples" not in tables or not wording.metric.signed:
        return over
    sides = tables["head_samples"].drop_duplicates("sample")[["reference", "other"]].mean()
    prompt, other = (f"{value:z.2f}".replace("-", "−") for value in sides[:: -1 if settings.reverse else 1])
    return (
        f"{over} With no patch, {wording.metric.words} averages {prompt} on the prompts and {other} on the "
        "counterfactuals."
    )


def _others(heads: pd.DataFrame, wording: Wording) -> str:
    """Return the sentences on how the effect is spread over the heads."""
    among = "" if heads["exact"].all() else ", counting estimates"
    among = f", among the {heads['exact'].sum()} that were patched" if heads["effect"].isna().any() else among
    effects, signed = heads["effect"].fillna(0), wording.metric.signed
    helping = np.sort(wording.support(effects).clip(lower=0) if signed else effects.abs())[::-1]
    if not helping.any():
        return "No head supports the answer."
    count = int(np.searchsorted(np.cumsum(helping), helping.sum() / 2)) + 1
    whole = "the heads' work for the answer" if signed else "the heads' effect on the prediction"
    said = f"Half of {whole} comes from {count:,} of the {len(heads):,} heads{among}."
    if len(notable := wording.notable(heads)) > 1:
        roles = wording.roles(notable, 5)
        return f"{said} {roles[0].upper()}{roles[1:]}."
    leading = largest_rows(heads, "effect", 5)
    others = leading[1:][leading["effect"].abs()[1:] >= leading["effect"].abs().max() / 10]
    return said + (
        f" Next come {wording.named(others, 4)}, whose effects are small or uncertain." if len(others) else ""
    )


def _finding(tables: Tables, settings: PatchSettings) -> str:
    heads, wording = tables["heads"], Wording(tables, settings)
    if heads["raw"].abs().max() < 1e-5:
        return "No head changes the answer. Check that the counterfactuals differ from their prompts."
    most = (
        f"matters most through {settings.paths_end_at}" if settings.paths_end_at else "matters most directly"
    )
    return paragraphs(
        f"{wording.largest(heads, most, 'other head')} {baseline.rarely_answers(tables)}",
        _others(heads, wording),
        _sides(tables, settings, wording),
    )


def _methods(tables: Tables, settings: PatchSettings) -> str:
    heads, metric = tables["heads"], shown_metric(tables, settings.as_json())
    source, target = ("reference", "counterfactual") if settings.reverse else ("counterfactual", "reference")
    receiver = settings.paths_end_at
    path = f"every position, into {receiver}" if receiver else "the last position"
    sentences = [
        f"On {counted(heads['n'].iloc[0], 'pair')}, each head's {source} output was path-patched into the {target} "
        f"run at {path}, with all other heads frozen and MLPs recomputed.",
        f"An effect is {metric.effect_words}.",
    ]
    if not heads["exact"].all():
        sentences.append(
            f"All heads were ranked by a gradient estimate, and only the strongest {heads['exact'].sum()} "
            "computed exactly."
        )
    return " ".join(sentences)


PATCH = Stage(
    name="patch",
    question="Which heads carry the answer?",
    compute=patch,
    tables={
        "heads": Table("Each head's direct effect", c.HEAD | c.ESTIMATED),
        "head_blocks": BLOCK_SUMS,
        "predictions": Table("What the intact model says after the first four pairs", c.TOP_TOKENS),
        "head_samples": Table(
            f"Each pair's change for the {EXACT_UNITS} heads of largest effect",
            c.SAMPLE
            | {"reference": "The metric in the run that is patched", "other": "The metric in the other run"}
            | c.HEAD
            | {"change": "What the patch adds to `reference`"},
        ),
        "means": Table(
            "Each layer's mean values at the last position, which a knockout there puts in",
            {"kind": c.UNIT["kind"]} | c.LAYER | {"values": "The units' columns, one after another"},
        ),
        "heads_by_template": Table(
            "Those heads' effects in each template of arithmetic",
            {"template": "Its name"} | c.HEAD | c.EFFECT,
        ),
    },
    cost=lambda settings, sizes: sizes.identify * sweep_cost(settings, sizes),
    finding=_finding,
    methods=_methods,
    changes=(NARROW_INTERVALS,),
)
