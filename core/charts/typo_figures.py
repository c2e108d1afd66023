"""The figures of the typo study."""

import pandas as pd

from lesion.core.charts import contrasts, maps, plots, published, tokens
from lesion.core.charts.figure import Figure, FigureData, collector, of_first
from lesion.core.charts.style import Chart
from lesion.core.stages.sentences import counted, largest_rows, unit_names
from lesion.core.stages.tables import labelled
from lesion.core.tasks.typos.blocks import split_words

FIGURES: dict[str, Figure] = {}
figure = collector(FIGURES, published.TYPO_PAPER)

_DEPTH = ("relative depth", "share of the typo neurons")


def conditions(table: pd.DataFrame) -> pd.DataFrame:
    choice = table["choice"].map(
        {"none": "nothing", "top": "typo", "random": "random", "matched": "layer-matched"}
    )
    return table.assign(condition=choice + " " + table["units"].replace("none", "ablated"))


def input_labels(samples: pd.DataFrame, number: int) -> dict[str, list[str]]:
    row = samples[samples["sample"] == number].iloc[0]
    return {name: list(row[f"{name}_tokens"]) for name in ("clean", "typo", "split")}


def _with_split(units: pd.DataFrame) -> pd.DataFrame:
    """Add a tooltip that says how much of each unit's change also happens with a split and no typo."""
    return units.assign(text=split_words(units))


@figure("neurons", after="Figure 3")
def delta_distribution(view: FigureData) -> Chart:
    """A neuron's Δ is its mean activation on inputs with a typo, less the larger of its means on the clean
    and the split inputs. A split input is the clean text cut into as many tokens as the typo has."""
    return plots.histogram(view["neurons"], "Δ of every neuron")


@figure("neuron_layers", after="Figure 3")
def neuron_layers(view: FigureData) -> Chart:
    """Where the typo neurons are: those whose activation rises most with a typo, beyond clean and split
    inputs. Intervals leave out one block of samples at a time."""
    return plots.curves(view["neuron_layers"], "depth", "share", "Typo neurons by layer", _DEPTH)


@figure("neuron_bands")
def neuron_bands(view: FigureData) -> Chart:
    """Where the typo neurons are: those whose activation rises most with a typo. Early layers are the first
    fifth of the model, and late ones the last fifth."""
    return plots.dots(view["neuron_bands"], "share", "band", "Typo neurons by band", _DEPTH[1])


@figure("neurons", clickable=True)
def strongest_neurons(view: FigureData) -> Chart:
    """The neurons with the largest Δ: the rise of their activation with a typo, beyond clean and split
    inputs. They were picked because they are the largest on these
    samples, so on new samples they may be smaller."""
    rows = _with_split(view["neurons"].nlargest(14, "delta"))
    return plots.dots(
        rows.assign(unit=unit_names(rows)),
        "delta",
        "unit",
        "The strongest typo neurons",
        "Δ",
        ".1f",
        off=view.off,
    )


@figure("heads", clickable=True, after="Figure 5")
def heads(view: FigureData) -> Chart:
    """A head's score is how far its attention is from uniform, and its Δ is that score with a typo, less the
    larger of its scores on clean and split inputs. Blue heads look more narrowly with a typo than on both of
    those. Red heads look more widely than on at least one, so they may do the same with a split and no typo."""
    return maps.head_map(_with_split(view["heads"]), "delta", "Δ of every head", "Δ", ".3f", view.off)


@figure("heads", clickable=True)
def strongest_heads(view: FigureData) -> dict[str, Chart]:
    """The heads with the largest |Δ|: the change, with a typo, of how far their attention is from uniform.
    They were picked because they are the largest on these
    samples, so on new samples they may be smaller. The second chart shows how far
    a typo moves each from its clean score, and how far a split with no typo does. Where the two dots are close,
    the head responds to the cutting into tokens, and not to the misspelling."""
    rows = _with_split(largest_rows(view["heads"], "delta", 10))
    moved = {name: rows.assign(change=rows[name] - rows["clean"]) for name in ("typo", "split")}
    changes = labelled("input", moved).drop(columns=["low", "high"])
    axis = "change from the score on clean inputs"
    return {
        "delta": plots.dots(rows, "delta", "unit", "The strongest typo heads", "Δ", ".3f", off=view.off),
        "split": plots.dots(
            changes, "change", "unit", "With a typo, and with only a split", axis, ".3f", "input"
        ),
    }


@figure("attention", "samples", after="Figure 10")
def attention(view: FigureData) -> Chart:
    """The strongest typo head's attention on one sample's text: clean, with a typo, and spelt rightly but
    split into as many tokens as the typo has."""
    rows = of_first(view["attention"])
    labels = input_labels(view["samples"], rows["sample"].iloc[0])
    return tokens.attention_maps(rows, labels, f"Attention of head {unit_names(rows).iloc[0]}")


@figure("stability")
def stability(view: FigureData) -> Chart:
    """The share of the typo units chosen on one half of the samples that the other half chooses too."""
    table = view["stability"].drop(columns=["low", "high"])
    names = [f"{row.kind}s (chance: {row.chance:.1%})" for row in table.itertuples()]
    return plots.dots(table.assign(kind=names), "overlap", "kind", "Stability between halves", "overlap")


@figure("ablation", ablates=True, after="Tables 1 and 3")
def ablation(view: FigureData) -> Chart:
    """Accuracy without the typo neurons or the typo heads, on samples that took no part in choosing them,
    beside random sets and sets of other units from the same layers. A split input is spelt rightly, and cut
    into as many tokens as the typo has."""
    return plots.dots(
        conditions(view["ablation"]),
        "accuracy",
        "condition",
        "Accuracy under ablation",
        "held-out accuracy",
        colour="input",
        draws=conditions(view["ablation_draws"]).query("choice in ('random', 'matched')"),
    )


@figure("ablation_tests", ablates=True)
def ablation_tests(view: FigureData) -> dict[str, Chart]:
    """The typo neurons and the typo heads ablated on held-out samples with typos, beside random sets and sets with
    as many units in each layer."""
    return contrasts.against_draws(view.tables, "ablation", "Ablation with typos", "typo {units}")


@figure("specificity", ablates=True)
def specificity(view: FigureData) -> dict[str, Chart]:
    """Specificity is what an ablation costs inputs with a typo, less what it costs clean ones, on held-out
    samples. Above zero, the units matter more when there is a typo."""
    table = conditions(view["specificity"])
    measures = {"accuracy": ("accuracy", ".0%"), "logprob": ("log-probability (nats)", ".2f")}
    return {
        measure: plots.dots(
            table[table["measure"] == measure],
            "specificity",
            "condition",
            f"Specificity in {name}",
            "extra loss with a typo",
            form,
            meaning="choice",
        )
        for measure, (name, form) in measures.items()
    }


@figure("curve", after="Figure 2")
def curve(view: FigureData) -> Chart:
    """Each typo goes into the text's next most important token, until it has no more, so
    a short text takes fewer than were asked for. The split input has the same token counts and no
    misspelling, so it shows what the cutting alone costs."""
    table = view["curve"].sort_values("input", ascending=False, kind="stable")
    made = "curve_typos" in view.tables
    table = table.merge(view["curve_typos"][["typos", "made"]]) if made else table
    return plots.curves(
        table,
        "made" if made else "typos",
        "accuracy",
        "Accuracy against the number of typos",
        ("typos made, on average" if made else "typos asked for", "accuracy"),
        colour="input",
    )


@figure("many_layers", after="Figures 6 and 7")
def many_layers(view: FigureData) -> Chart:
    """Where the typo neurons are with few typos and with many. A short text takes fewer
    typos than were asked for."""
    table, few, many = view["many_layers"], counted(view.settings["typos"], "typo"), view.settings["many"]
    names = [
        f"{few}: the top neurons",
        f"{many} typos: the top neurons",
        f"{many} typos: all that clear the same bar",
    ]
    table = table.assign(view=table["view"].map(dict(zip(table["view"].unique(), names, strict=True))))
    return plots.curves(table, "depth", "share", "Few typos and many", _DEPTH, colour="view")


@figure("many_neurons", after="Figure 6")
def many_distribution(view: FigureData) -> Chart:
    """Each neuron's Δ with many typos: the rise of its activation beyond clean and split inputs. A short text takes
    fewer typos than were asked for."""
    return plots.histogram(view["many_neurons"], f"Δ of every neuron, with {view.settings['many']} typos")


@figure("many_heads", "heads", clickable=True, after="Figures 5 and 8")
def many_heads(view: FigureData) -> dict[str, Chart]:
    """Each head's Δ, the change of how far its attention is from uniform, with few typos and with many, on
    one colour scale. A short text takes fewer
    typos than were asked for."""
    both = labelled("t", {view.settings["typos"]: view["heads"], view.settings["many"]: view["many_heads"]})
    return maps.head_maps(
        _with_split(both), "t", "delta", "Δ of every head (typos: {})", "Δ", ".3f", view.off
    )


@figure("many_summary", after="Tables 2 and 5")
def many_summary(view: FigureData) -> Chart:
    """The mean and the standard deviation over all units of Δ, their response to typos. A short text takes fewer
    typos than were asked for."""
    table = view["many_summary"]
    table = table.assign(
        name=table["kind"] + "s, " + table["statistic"].replace("sd", "SD"),
        t="typos: " + table["typos"].astype(str),
    )
    return plots.dots(table, "value", "name", "Mean and SD of Δ", "Δ", ".3f", "t")


@figure("kind_overlap")
def kind_overlap(view: FigureData) -> Chart:
    """The share of typo neurons that two kinds of typo have in common. A second draw of one kind shows how
    far the typos' own randomness lowers it; that is a reference, not a ceiling."""
    table = view["kind_overlap"].drop(columns=["low", "high"]).sort_values("overlap", ascending=False)
    axis = f"share in common (chance: {table['chance'].iloc[0]:.1%})"
    return plots.dots(
        table.assign(
            pair=(table["first"] + " and " + table["second"]).str.replace(
                r"^(\w+) and \1, .*", r"two draws of \1", regex=True
            )
        ),
        "overlap",
        "pair",
        "Shared typo neurons",
        axis,
    )


@figure("kind_accuracy")
def kind_accuracy(view: FigureData) -> Chart:
    """Accuracy with each kind of typo, on samples that the model answers without one. A neighbour typo puts an
    adjacent key of a QWERTY keyboard in a letter's place."""
    return plots.dots(view["kind_accuracy"], "accuracy", "typo", "Accuracy by kind of typo", "accuracy")


@figure("damage_layers", after="Figure 4")
def damage(view: FigureData) -> Chart:
    """Typo neurons found separately on samples that the typo made wrong (damaged) and on those that it did
    not."""
    return plots.curves(
        view["damage_layers"], "depth", "share", "Damaged and undamaged samples", _DEPTH, colour="view"
    )


@figure("role_groups")
def role_groups(view: FigureData) -> Chart:
    """A group's response is undone by giving it its values from the clean text. If the answer then becomes less
    likely, the response was helping (compensation); if more likely, it was hurting (damage). The placebo gives a
    split text the values of another split, where there is no typo to undo."""
    table = view["role_groups"]
    table = table.assign(
        group=table["count"].astype(str) + " " + table["kind"] + "s, predicted " + table["role"]
    )
    measures = {
        "with a typo": plots.bounded(table, "typo_effect", "typo_").assign(meaning="typo"),
        "with a split": plots.bounded(table, "split_effect", "split_").assign(meaning="split"),
        "typo less split": plots.bounded(table, "specific", "").assign(meaning="top"),
        "layer-matched": plots.bounded(table, "matched", "matched_").assign(meaning="matched"),
        "placebo": plots.bounded(table, "placebo", "placebo_").assign(meaning="none"),
    }
    axis = "change of the answer's log-probability (nats)"
    return plots.dots(
        labelled("measure", measures),
        "value",
        "group",
        "Groups, on held-out samples",
        axis,
        ".2f",
        "measure",
        meaning="meaning",
    )


@figure("roles_tests")
def role_tests(view: FigureData) -> Chart:
    """Each group takes its clean values during a run with a typo, on held-out samples, beside sets with
    as many units in each layer. Compensation predicts a fall, and damage a rise."""
    return contrasts.against_draws(view.tables, "roles", "Groups and controls", "{role} {kind}s")["logprob"]


@figure("dose")
def dose(view: FigureData) -> dict[str, Chart]:
    """The neurons that are predicted to compensate for a typo, multiplied by a factor at every position, beside
    sets with as many in each layer. The samples took no part in choosing them, and include some that the model gets
    wrong, so accuracy can rise."""
    return contrasts.dose(view.tables, "compensation neurons")


@figure("roles", clickable=True)
def roles(view: FigureData) -> Chart:
    """A single unit takes its clean value during a run with a typo. A fall means that its response was
    compensation, and a rise that it was damage. It gets that role only if its effect on held-out samples
    survives Benjamini–Hochberg at 5%."""
    table = plots.bounded(view["roles"], "typo_effect", "typo_").sort_values("value")
    table["role"] = pd.Categorical(table["role"], ["compensation", "damage", "undecided"])
    axis = "change of the answer's log-probability (nats)"
    return plots.dots(
        table.assign(unit=unit_names(table)),
        "value",
        "unit",
        "Single units, on held-out samples",
        axis,
        ".2f",
        "role",
        view.off,
    )
