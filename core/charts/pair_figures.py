"""The figures of arithmetic and of the user's own pairs."""

import pandas as pd

from lesion.core.charts import circuit as drawing
from lesion.core.charts import contrasts, maps, plots, published, tokens
from lesion.core.charts.figure import Figure, FigureData, collector, of_first
from lesion.core.charts.style import Chart
from lesion.core.data.papers import arithmetic
from lesion.core.stages.sentences import largest_rows, unit_names
from lesion.core.stages.tables import labelled

FIGURES: dict[str, Figure] = {}
figure = collector(FIGURES, published.ADDITION_PAPER)

CHOICES = {
    "none": "nothing out",
    "top": "key heads out",
    "random": "random heads out",
    "matched": "layer-matched heads out",
}


def _worded(table: pd.DataFrame) -> pd.DataFrame:
    """Return the table with each template's own words in the place of its name."""
    texts = {
        t.name: f"{t.text}…"
        for task in ("addition", "unseen", "subtraction")
        for t in arithmetic.templates(task)
    }
    return table.assign(template=table["template"].replace(texts))


def _named(table: pd.DataFrame) -> pd.DataFrame:
    return table.assign(condition=table["choice"].map(CHOICES))


@figure("heads", clickable=True, after="Figure 3")
def heads(view: FigureData) -> Chart:
    """Each cell is one head. Its colour shows what patching that head alone does to the answer's score, while
    every other head is held fixed. Red is a fall, and blue a rise."""
    target = view.settings.get("receiver") or "the logits"
    return maps.head_map(
        view["heads"],
        "effect",
        "Each head's direct effect" if target == "the logits" else f"Each head's effect through {target}",
        "effect",
        view.form,
        view.off,
        view.limit(view["heads"]),
    )


@figure("heads", clickable=True)
def strongest_heads(view: FigureData) -> Chart:
    """The heads with the largest path-patching effects, of either sign. They were picked because they are the
    largest on these samples, so on new samples they may be smaller."""
    rows = largest_rows(view["heads"], "effect", 12)
    return plots.dots(rows, "effect", "unit", "The strongest heads", view.measure, view.form, off=view.off)


@figure("heads_by_template", "heads", clickable=True)
def heads_by_template(view: FigureData) -> Chart:
    """The path-patching effects of the two strongest heads, within each template that has samples. Samples of
    one template are not independent, so an effect should hold in many."""
    table, top = view["heads_by_template"], largest_rows(view["heads"], "effect", 2)["unit"]
    rows = table.assign(unit=unit_names(table)).query("unit in @top", local_dict={"top": list(top)})
    rows = _worded(rows.sort_values("template", kind="stable"))
    return plots.dots(
        rows,
        "effect",
        "template",
        "The two strongest heads, by template",
        view.measure,
        view.form,
        "unit",
        view.off,
    )


@figure("predictions", after="Figure 1")
def predictions(view: FigureData) -> Chart:
    """The intact model's five likeliest next tokens after a prompt, and after its counterfactual."""
    return tokens.top_tokens(view["predictions"], "Prompts and their counterfactuals")


@figure("templates")
def templates(view: FigureData) -> Chart:
    """How the intact model does on each template, over all the prompts that screening tried: whether the
    answer is its first choice, the answer's probability, and the probability of any digit from 1 to 9."""
    table = _worded(view["templates"])
    measures = {
        "accuracy": plots.bounded(table, "accuracy", ""),
        "probability of the answer": plots.bounded(table, "probability", "probability_"),
        "probability of any digit": plots.bounded(table, "digits", "digits_"),
    }
    return plots.dots(
        labelled("measure", measures),
        "value",
        "template",
        "The intact model, by template",
        "share",
        colour="measure",
    )


@figure("knockout", ablates=True, after="Figure 6a")
def knockout(view: FigureData) -> Chart:
    """Accuracy as more and more of the strongest heads are switched off, as random heads are, and with only the
    strongest left on. The heads were ranked on other prompts than these."""

    def named(table: pd.DataFrame) -> pd.DataFrame:
        names = {"effect": "top heads off", "random": "random heads off", "keep": "only the top heads on"}
        return table.assign(curve=table["order"].map(names), choice=table["order"].replace("effect", "top"))

    return plots.curves(
        named(view["knockout"]),
        "k",
        "accuracy",
        "Accuracy as heads are switched off",
        ("number of heads", "held-out accuracy"),
        colour="curve",
        meaning="choice",
        draws=named(view["knockout_draws"]).query("order == 'random'"),
    )


@figure("knockout_controls", ablates=True)
def knockout_controls(view: FigureData) -> Chart | dict[str, Chart]:
    """The key heads knocked out on held-out prompts, beside random sets of heads and sets with as many in
    each layer."""
    table = _named(view["knockout_controls"])
    title = f"Knocking out {table['k'].iloc[0]} heads"
    if "knockout_tests" in view.tables:
        return contrasts.against_draws(view.tables, "knockout", title, "key heads")
    return plots.dots(table, "accuracy", "condition", title, "held-out accuracy", meaning="choice")


@figure("knockout_tokens", ablates=True, after="Figure 7")
def knockout_tokens(view: FigureData) -> Chart:
    """The five likeliest next tokens, before and after the key heads are knocked out."""
    return tokens.top_tokens(view["knockout_tokens"], "Before and after the knockout")


@figure("unrelated", ablates=True)
def unrelated(view: FigureData) -> Chart:
    """The key heads and their controls knocked out on prose that has nothing to do with the task, a token at a
    time. The prose is model-written, unless the user gave their own."""
    if "unrelated_tests" in view.tables:
        return contrasts.against_draws(view.tables, "unrelated", "On unrelated text", "key heads")["logprob"]
    axis = "log-probability lost per token (nats)"
    return plots.dots(
        _named(view["unrelated"]), "loss", "condition", "On unrelated text", axis, ".2f", meaning="choice"
    )


@figure("circuit", ablates=True)
def smallest_set(view: FigureData) -> Chart:
    """Accuracy with only the heads of one set left on. The set was found on other prompts, so here it may keep
    less of the accuracy than was asked for."""
    table, title = view["circuit"], "Keeping only a few heads"
    if "circuit_tests" in view.tables:
        found = f"the {table['heads'].iloc[1]} found"
        return contrasts.against_draws(view.tables, "circuit", title, found)["accuracy"]
    names = table["kept"].map({"all": "all {} heads", "found": "the {} found", "random": "{} at random"})
    table = table.assign(
        condition=[name.format(count) for name, count in zip(names, table["heads"], strict=True)],
        choice=table["kept"].replace({"all": "none", "found": "top"}),
    )
    return plots.dots(table, "accuracy", "condition", title, "held-out accuracy", meaning="choice")


@figure("attention_share", clickable=True)
def attention_share(view: FigureData) -> dict[str, Chart]:
    """The share of each head's attention, from the last position, that falls on numbers. Many heads rest
    their attention on the first token, whatever it is, so sentences that begin with a digit raise every
    share."""
    return maps.head_maps(
        view["attention_share"],
        "sentences",
        "numbers",
        "Attention on numbers: {} sentences",
        "share",
        ".0%",
        view.off,
        shares=True,
    )


@figure("behaviour", clickable=True)
def key_head_attention(view: FigureData) -> Chart:
    """Each key head's mean attention from the last position to one number token and to one other token, on
    held-out sums."""
    table = view["behaviour"].query("sentences == 'addition'")
    table = plots.bounded(table, "attention", "attention_")
    sorts = table["tokens"].map({"numbers": "number", "other": "other token"})
    table = table.assign(unit=unit_names(table), tokens=sorts)
    return plots.dots(
        table,
        "value",
        "unit",
        "Where the key heads look",
        "mean attention to one token",
        colour="tokens",
        off=view.off,
    )


@figure("behaviour_tokens", after="Figures 5 and 9")
def attention_rows(view: FigureData) -> Chart:
    """The strongest head's attention from the last position to each token, in three kinds of sentence."""
    rows = of_first(view["behaviour_tokens"])
    return tokens.last_rows(rows, f"Where head {unit_names(rows).iloc[0]} looks from the last position")


@figure("behaviour_tokens", after="Figure 4")
def attention_scatter(view: FigureData) -> Chart:
    """The strongest head's attention to each token of the held-out sums, against what it writes in that
    token's direction. A head that copies what it looks at has points that rise to the right."""
    rows = of_first(view["behaviour_tokens"])
    return tokens.attention_scatter(rows, f"What head {unit_names(rows).iloc[0]} reads and writes")


@figure("transfer", ablates=True, after="Figure 8")
def transfer(view: FigureData) -> Chart | dict[str, Chart]:
    """Addition's key heads, knocked out on sums in unseen templates and on subtraction, beside random sets of
    heads and sets with as many in each layer. Only prompts that the intact model answers count."""
    title = "Addition's heads on other tasks"
    if "transfer_tests" in view.tables:
        return contrasts.against_draws(
            view.tables, "transfer", title, "{task}", {"unseen": "unseen addition"}
        )
    return plots.dots(
        _named(view["transfer"]), "accuracy", "task", title, "accuracy", colour="condition", meaning="choice"
    )


@figure("transfer_templates", ablates=True, after="Figures 12 and 13")
def transfer_templates(view: FigureData) -> Chart:
    """Addition's key heads and random heads, knocked out on each unseen template. One that the model never
    answers has no row."""
    table = _worded(view["transfer_templates"].query("choice in ('top', 'random')"))
    return plots.dots(
        _named(table),
        "accuracy",
        "template",
        "Transfer, by template",
        "accuracy",
        colour="condition",
        meaning="choice",
    )


@figure("transfer_tokens", ablates=True, after="Figure 8")
def transfer_tokens(view: FigureData) -> Chart:
    """The five likeliest next tokens on unseen sums and on subtraction, before and after addition's key heads
    are knocked out."""
    table = view["transfer_tokens"]
    turn = table.groupby("task")["prompt"].transform(lambda prompts: prompts.factorize()[0])
    return tokens.top_tokens(
        table.loc[turn.sort_values(kind="stable").index], "Before and after, on other tasks"
    )


@figure("operation_heads", clickable=True, after="Figure 15")
def operations(view: FigureData) -> dict[str, Chart]:
    """Each head's path-patching effect on each operation that the model can do, on one colour scale."""
    return maps.head_maps(
        view["operation_heads"], "operation", "effect", "Heads for {}", "effect", view.form, view.off
    )


@figure("operation_overlap")
def operation_overlap(view: FigureData) -> Chart:
    """The share of their key heads that each two operations have in common. It has no interval, and
    other samples may give another share."""
    table = view["operation_overlap"].drop(columns=["low", "high"])
    axis = f"share of the top {table['units'].iloc[0]} (chance: {table['chance'].iloc[0]:.0%})"
    return plots.dots(
        table.assign(pair=table["first"] + " and " + table["second"]),
        "overlap",
        "pair",
        "Shared key heads",
        axis,
    )


@figure("receivers", clickable=True, after="Figure 10")
def receivers(view: FigureData) -> dict[str, Chart]:
    """What each earlier head does to the metric through one input of a key head: its queries, keys or
    values."""
    table = view["receivers"]
    table = table.assign(
        path="the "
        + table["input"].map({"q": "queries", "k": "keys", "v": "values"})
        + " of head "
        + table["receiver"]
    )
    return maps.head_maps(
        table, "path", "effect", "Paths into {}", "effect", ".4f" if view.form == ".3f" else ".2%", view.off
    )


@figure("mlps", clickable=True)
def mlps(view: FigureData) -> Chart:
    """The change of the metric when a whole MLP's output at the last position is taken from the other prompt
    of a pair, with every head frozen."""
    rows = view["mlps"].assign(unit=unit_names(view["mlps"]), position="last")
    return maps.position_map(rows, "Each MLP's direct effect", view.form, view.off)


@figure("neurons", clickable=True)
def strongest_neurons(view: FigureData) -> Chart:
    """The neurons with the largest effects, among the 32 that a gradient estimate ranked first
    and that were then patched exactly. On new samples, their effects may be smaller."""
    rows = largest_rows(view["neurons"], "effect", 16)
    at = f", by total effect at “{view.settings['neurons_at']}”" if "position" in rows else ""
    return plots.dots(
        rows, "effect", "unit", "The strongest neurons" + at, view.measure, view.form, off=view.off
    )


@figure("neuron_knockout", ablates=True)
def neuron_knockout(view: FigureData) -> Chart:
    """Held-out accuracy without the neurons that help the answer most, without as many random or layer-
    matched neurons, and without single MLPs."""

    def name(row: pd.Series) -> str:
        if row["units"] == "neurons":
            return f"{row['k']} {row['choice'].replace('matched', 'layer-matched')} out"
        return "nothing out" if row["units"] == "none" else f"MLP {row['units'][1:]} out"

    table, draws = view["neuron_knockout"], view["neuron_knockout_draws"]
    return plots.dots(
        table.assign(condition=table.apply(name, axis=1)),
        "accuracy",
        "condition",
        "Knocking out neurons and MLPs",
        "held-out accuracy",
        meaning="choice",
        draws=draws.assign(condition=draws.apply(name, axis=1)).query("choice in ('random', 'matched')"),
    )


@figure("neurons_tests", ablates=True)
def neuron_tests(view: FigureData) -> dict[str, Chart]:
    """The neurons that help the answer most, knocked out on held-out prompts, beside random sets of neurons and
    sets with as many in each layer."""
    return contrasts.against_draws(view.tables, "neurons", "Knocking out neurons", "top {count} neurons")


@figure("dose")
def dose(view: FigureData) -> dict[str, Chart]:
    """The key heads' outputs multiplied by a factor, beside sets with as many heads in each layer. The prompts
    played no part in choosing the heads, and include some that the model gets wrong, so accuracy can rise."""
    return contrasts.dose(view.tables, "key heads")


@figure("neuron_grid")
def neuron_grid(view: FigureData) -> Chart:
    """The strongest neuron's activation at the last token. Diagonal stripes follow the sum; rows or columns
    follow one operand. Sums of ten or more are outside the study's samples."""
    return maps.neuron_grid(of_first(view["neuron_grid"], "neuron"))


@figure("heads", "mlps", clickable=True)
def circuit(view: FigureData) -> Chart:
    """Each box is one measured path with its effect, and its line is as wide as that effect. On the left are
    paths from an earlier head into the queries (Q), keys (K) or values (V) of a key head; the others go from
    a head or an MLP (m) to the logits. Depth runs downward. These are the largest of many, not a complete
    circuit."""
    return drawing.circuit(view.tables, view.form, view.off)


@figure("counterfactual_heads", clickable=True)
def counterfactuals(view: FigureData) -> dict[str, Chart]:
    """Each head's path-patching effect with two kinds of counterfactual. “Operands” keeps the sentence and
    changes the numbers; “words” keeps the numbers and swaps the words that ask for a sum."""
    return maps.head_maps(
        view["counterfactual_heads"],
        "counterfactual",
        "effect",
        "With {} counterfactuals",
        "effect",
        view.form,
        view.off,
    )


@figure("counterfactual_leak")
def leak(view: FigureData) -> Chart:
    """The share of counterfactuals after which the model still gives the original answer. Lower is better."""
    table = plots.bounded(view["counterfactual_leak"], "leak", "leak_")
    return plots.dots(
        table.assign(n=table["leak_n"]),
        "value",
        "counterfactual",
        "Counterfactuals that fail to change the answer",
        "share that still give the answer",
    )


@figure("counterfactual_knockout", ablates=True)
def counterfactual_knockout(view: FigureData) -> Chart:
    """Held-out accuracy without the key heads, and with only those. Each kind of counterfactual has its own
    samples, and picks its own key heads."""
    return plots.dots(
        view["counterfactual_knockout"],
        "accuracy",
        "heads",
        "Knockout, by counterfactual",
        "held-out accuracy",
        colour="counterfactual",
    )


@figure("positions")
def positions(view: FigureData) -> dict[str, Chart]:
    """Activation patching: a layer's input at one position takes its value from the other prompt of a pair,
    and everything after it is recomputed. Pairs are averaged only with pairs of their own length, and one of
    them gives the labels."""
    table = view["positions"].sort_values("position", kind="stable")
    lengths = table.groupby("length")["n"].first().nlargest(3).index
    return {
        str(n): maps.position_map(
            table[table["length"] == n], f"Patching by layer and position: pairs of {n} tokens", view.form
        )
        for n in lengths
    }


@figure("position_spans")
def position_spans(view: FigureData) -> Chart:
    """Activation patching: a layer's input at one named position takes its value from the other prompt of a
    pair, and everything after it is recomputed. A position is a template's slot or a stretch that differs, the
    stretch after one, or the last token."""
    return maps.position_map(view["position_spans"], "Patching by layer and named position", view.form)


def _totals(view: FigureData, kind: str) -> pd.DataFrame:
    """A kind's total effects, with all positions together first."""
    table = view["total"][view["total"]["kind"] == kind]
    return table.assign(unit=unit_names(table)).sort_values(
        "position", key=lambda at: at != "all", kind="stable"
    )


@figure("total", clickable=True)
def total_heads(view: FigureData) -> dict[str, Chart]:
    """A head's total effect is the change of the metric when its output takes its value from the other prompt of
    a pair, and everything after it is recomputed. In the map by position, each cell is its layer's head with
    the largest effect there, not their sum."""
    table = _totals(view, "head").dropna(subset="effect")
    largest = table.loc[
        table["effect"].abs().groupby([table["position"], table["layer"]], sort=False).idxmax()
    ]
    limit = view.limit(table)
    panels = {
        "by position": maps.position_map(
            largest, "Total effects of heads, by position", view.form, view.off, limit
        )
    }
    if len(everywhere := table[table["position"] == "all"]):
        title = "Total effect of each head, at all positions"
        heads = everywhere.rename(columns={"index": "head"}).drop(columns="kind")
        panels["all"] = maps.head_map(heads, "effect", title, "effect", view.form, view.off, limit, 220)
    return panels


@figure("total", clickable=True)
def total_mlps(view: FigureData) -> Chart:
    """An MLP's total effect is the change of the metric when its output takes its value from the other prompt of
    a pair, at one named position or at all, and everything after it is recomputed."""
    table = _totals(view, "mlp").dropna(subset="effect")
    return maps.position_map(
        table, "Total effects of MLPs, by position", view.form, view.off, view.limit(table)
    )


@figure("total", clickable=True)
def strongest_totals(view: FigureData) -> Chart:
    """The largest exact total effects of heads, each at one named position. They were picked because they are the
    largest on these samples, so on new samples they may be smaller."""
    table = _totals(view, "head")
    named = table[table["position"] != "all"]
    rows = largest_rows(named if named["exact"].any() else table, "effect", 14)
    rows = rows.assign(place=rows["unit"] + " at " + rows["position"], at=rows["position"])
    return plots.dots(
        rows, "effect", "place", "The strongest heads, by position", view.measure, view.form, off=view.off
    )
