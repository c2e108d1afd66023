"""The figures of a direction."""

import altair as alt

from lesion.core.charts import maps, plots, style
from lesion.core.charts.figure import Figure, FigureData, collector
from lesion.core.charts.style import Chart
from lesion.core.tasks.direction.layers import most_different
from lesion.core.tasks.direction.removal import WAYS

FIGURES: dict[str, Figure] = {}
figure = collector(FIGURES)
_CHOICES = {"top": "the direction", "shuffled": "control directions"}
_HELD_OUT = "difference on held-out texts (standard deviations)"


def _strength(view: FigureData) -> str:
    return f"strength (1 is {view.settings.get('tested') or 'the gap between the two sets'})"


@figure("layers")
def separation(view: FigureData) -> Chart:
    """How well each layer's direction tells held-out texts apart. An AUC of 1 is perfect, and 0.5 is guessing. The
    dashed line marks the layer that was chosen for steering."""
    table = view["layers"]
    chart = plots.curves(
        table, "layer", "auc", "How well one direction separates the sets", ("layer", "AUC"), ".1f"
    )
    chosen = alt.Chart(table.query("chosen")[["layer"]]).mark_rule(color=style.RED, strokeDash=[4, 4])
    return chart + chosen.encode(x=alt.X("layer:Q", title="layer"))


@figure("neurons", clickable=True)
def differing_neurons(view: FigureData) -> Chart:
    """The neurons that differ most between the sets on the texts that found the direction, measured again on held-out
    texts. Above zero, the difference holds up."""
    rows = most_different(view["neurons"], 12)
    first, second = view.settings["labels"]
    rows["higher"] = rows["higher_in_first"].map(
        {True: f"higher in “{first}”", False: f"higher in “{second}”"}
    )
    return plots.dots(
        rows, "effect", "unit", "The neurons that differ most", _HELD_OUT, ".1f", "higher", view.off
    )


@figure("heads", clickable=True)
def differing_heads(view: FigureData) -> Chart:
    """How far each head's output differs between the sets on held-out texts, along the difference that other texts
    showed, in standard deviations within a set."""
    return maps.head_map(view["heads"], "effect", "How far each head differs", "difference", ".1f", view.off)


@figure("steering", "steering_draws")
def steering(view: FigureData) -> Chart:
    """How much likelier the direction makes the first set's held-out texts than the second's. The controls were found
    in the same way with the texts' labels shuffled or, for a vector from a file, have its numbers with random signs."""
    table, draws = (
        view[name].assign(added=view[name]["choice"].map(_CHOICES)) for name in ("steering", "steering_draws")
    )
    axes, rings = (
        (_strength(view), "change of the steering score (nats a token)"),
        draws[draws["choice"] != "top"],
    )
    title = "Steering, by strength"
    return plots.curves(
        table, "strength", "score", title, axes, ".1f", "added", meaning="choice", draws=rings
    )


@figure("steering_cost")
def steering_cost(view: FigureData) -> Chart:
    """What the same push costs on text that has nothing to do with either set. Lower is better."""
    table, axes = (
        view["steering_cost"].query("choice == 'top'"),
        (_strength(view), "log-probability lost (nats a token)"),
    )
    return plots.curves(
        table, "strength", "loss", "The cost on unrelated text", axes, ".1f", meaning="choice"
    )


@figure("removal")
def removal(view: FigureData) -> dict[str, Chart]:
    """Two ways to remove the direction. A move of −1 takes the first set's held-out texts all the way to the second
    set, and a larger one takes them past it. On unrelated text, a smaller loss is better."""
    table = view["removal"].assign(way=view["removal"]["to"].map(WAYS))

    def dots(value: str, title: str, axis: str) -> Chart:
        rows = table.assign(low=table[f"{value}_low"], high=table[f"{value}_high"])
        return plots.dots(rows, value, "way", title, axis, ".1f")

    return {
        "move": dots(
            "move", "How far the first set's texts move", "move at the last layer (−1 is the whole gap)"
        ),
        "cost": dots("loss", "The cost on unrelated text", "log-probability lost (nats a token)"),
    }
