"""All that the user chose, as one immutable value, and the events that give the next one.

Each field is a key of the URL, except those marked `exclude`, which last as long as the session.
"""

from collections.abc import Callable, Collection
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator

from lesion.core.data.reading.decoding import MAX_ROWS
from lesion.core.data.templates import builtin, slots
from lesion.core.methods.node_lists import SHOWN
from lesion.core.model.changes import parse_positions
from lesion.core.model.directions import Strengths, added_units, format_strengths, parse_strengths
from lesion.core.model.nodes import Node, parse_nodes
from lesion.core.model.spec import DEFAULT_MODEL, PRECISIONS, ModelSpec
from lesion.core.model.units import Kind, Unit, parse_units
from lesion.core.stages.settings import MAX_SCALE, PRESETS
from lesion.core.tasks.explain.nodes import USUAL_NODES
from lesion.core.tasks.explain.settings import MAX_TOKEN
from lesion.core.tasks.registry import TASKS

TASK_TITLES = {
    **{name: task.title for name, task in TASKS.items() if task.tests_sets and name != "pairs"},
    **{name: template.title for name, template in builtin.TEMPLATES.items()},
    "pairs": "Your own pairs",
    "direction": "Your two sets of texts",
}


def _among(options: Collection[str]) -> AfterValidator:
    def check(value: str) -> str:
        if value not in options:
            raise ValueError(value)
        return value

    return AfterValidator(check)


def _revision(text: str) -> str:
    return ModelSpec(DEFAULT_MODEL, revision=text or None).revision or ""


_Units = Annotated[frozenset[Unit], PlainValidator(parse_units)]
_Unit = Annotated[Unit | None, PlainValidator(lambda text: Unit.parse(text) if text.strip() else None)]
_Names = BeforeValidator(lambda text: [name for name in text.split(",") if name])
_Count = Annotated[int, Field(ge=0, le=10**7)]
_Word = Annotated[str, Field(pattern=r"\S", max_length=1000)]
#: A run's strongest units of a kind: from its id, the kind and how many.
Ranking = Callable[[str, Kind, int], list[Unit]]


class Upload(NamedTuple):
    """A file, and how the user said that it is to be read."""

    name: str
    data: bytes
    columns: tuple[tuple[str, str], ...] = ()
    encoding: str | None = None
    lists_as_text: bool = False
    pair_rows: bool = False


class View(BaseModel):
    model_config = ConfigDict(frozen=True)

    # What to compute with.
    model: _Word = DEFAULT_MODEL
    revision: Annotated[str, AfterValidator(_revision)] = ""
    precision: Annotated[str, _among(PRECISIONS)] = "auto"
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:[0-9]+)?)$")] = "auto"
    workers: Annotated[int, Field(ge=0, le=1024)] = 0
    ray: str = Field(default="", exclude=True)  # a link must not choose where this machine connects

    # What to compute.
    task: Annotated[str, _among(TASK_TITLES)] = "arithmetic"
    size: Annotated[str, _among(PRESETS)] = "quick"
    settings: dict[str, Any] = Field(
        default={}, exclude=True
    )  # what differs from the preset; each has its own key
    count: Annotated[int, Field(ge=1, le=MAX_ROWS)] = slots.DEFAULT_COUNT  # of pairs drawn from a template
    data: str = ""  # a stored run whose own rows are used
    run: str = ""  # a stored run to show, in the place of all the above

    # The ablations: the top units of the run `ranking`, with `off` added and `on` taken away.
    ranking: str = ""
    heads: _Count = 0
    neurons: _Count = 0
    off: _Units = frozenset()
    on: _Units = frozenset()
    scale: Annotated[float, Field(ge=0, le=MAX_SCALE)] | None = None
    #: The strengths of those directions in `off` that are added, and not removed.
    added: Annotated[str, AfterValidator(lambda text: format_strengths(parse_strengths(text)))] = ""
    only: bool = False  # whether those units are the ones kept, and all others of their kind are ablated
    action: Literal["", "mean", "resample", "zero"] = ""  # how they are ablated, if not as the settings say
    at: Annotated[str, Field(max_length=1000), AfterValidator(parse_positions)] = (
        ""  # likewise, at which positions
    )

    # What is looked at.
    unit: _Unit = None  # whose details are open
    chart: str = ""  # the panel in which it was clicked
    word: _Count = 0  # of a typo head's attention maps
    example: _Count = 0
    sample: _Count = 0  # of the live panel
    input: Literal["typo", "clean", "split"] = "typo"
    texts: Literal["", "wordnet", "packaged", "own"] = ""  # in which a unit's card looks for examples

    # Edges.
    graph: Annotated[str, Field(pattern=r"^[0-9a-f]{0,16}$")] = (
        ""  # an imported circuit, by its name in the store
    )
    edges: _Count | None = None
    cut: Annotated[frozenset[str], _Names] = frozenset()

    # Playground.
    text: str = "The sum of 3 and 4 is "
    other: str = "The sum of 1 and 2 is "
    answer: str = "7"
    show: str = "why"
    versus: str = ""
    prefill: str = ""
    token: Annotated[int, Field(ge=0, le=MAX_TOKEN)] = 0  # of the reply, or of the answer, to explain
    explained: str = ""  # a stored explanation that was opened
    nodes: Annotated[int, Field(ge=1, le=SHOWN)] = USUAL_NODES  # how many its graph shows
    cuts: Annotated[frozenset[Node], PlainValidator(parse_nodes)] = frozenset()
    length: Annotated[int, Field(ge=1, le=1000)] = 40  # of a reply, in tokens
    head: _Unit = None
    neuron: _Unit = None

    # Own data.
    source: Literal["pairs", "template", "words", "texts"] = "pairs"
    name: Annotated[str, Field(max_length=60)] = ""  # of the direction to find
    toward: str = ""  # the class to which it points
    file: Annotated[str, Field(max_length=200)] = ""  # the last upload's name, to say that a reload lost it
    template: str | None = Field(default=None, exclude=True)
    uploads: dict[str, Upload] = Field(default={}, exclude=True)  # by source

    # Runs.
    selected: str = ""
    named: str = ""  # a saved set
    tested_on: str = ""

    # Compare.
    compared: Annotated[tuple[str, ...], _Names] | None = None
    papers: Annotated[tuple[str, ...], _Names] | None = None
    published: bool = True
    shared: _Count = 0
    shared_top: Annotated[int, Field(ge=1, le=50)] = 10

    @property
    def study(self) -> str:
        return "pairs" if self.task in builtin.TEMPLATES else self.task

    def top(self, kind: Kind) -> int:
        return self.heads if kind == "head" else self.neurons

    def without_live(self) -> Self:
        """Return this view without the fields that only the live panel and the details show."""
        return self.cleared().replace(word=0, sample=0, input="typo")

    def _ranked(self, ranking: Ranking) -> frozenset[Unit]:
        return frozenset(
            [*ranking(self.ranking, "head", self.heads), *ranking(self.ranking, "neuron", self.neurons)]
        )

    def active(self, ranking: Ranking) -> frozenset[Unit]:
        """The units that are switched off, scaled, or kept alone."""
        return (self._ranked(ranking) | self.off) - self.on

    @property
    def strengths(self) -> Strengths:
        return tuple(item for item in parse_strengths(self.added) if added_units((item,)) <= self.off)

    def steered(self, unit: Unit, strength: float | None) -> Self:
        """Add a direction with a strength, or with `None` remove it. At a strength of 0 it is left alone."""
        others = {name: value for name, value in self.strengths if name != unit.name}
        added = format_strengths(
            tuple(sorted((others | ({unit.name: strength} if strength else {})).items()))
        )
        return self.replace(off=self.off - {unit} if strength == 0 else self.off | {unit}, added=added)

    def with_session_of(self, other: "View") -> Self:
        """This view, with what no URL holds taken from another."""
        return self.replace(ray=other.ray, template=other.template, uploads=other.uploads)

    def replace(self, **fields: Any) -> Self:
        """Return this view with some fields changed, and nothing else."""
        return self.model_copy(update=fields)

    def with_setting(self, name: str, value: Any, usual: Any) -> Self:
        """Change a setting. At its `usual` value it is left out, so that it follows the preset."""
        others = {key: given for key, given in self.settings.items() if key != name}
        return self.replace(settings=others if value == usual else others | {name: value})

    def with_model(self, name: str) -> Self:
        """Choose a model. The units are cleared, since one model's mean nothing in another."""
        if name == self.model:
            return self
        return self.without_units().replace(model=name, revision="")

    def without_units(self) -> Self:
        return self.cleared().replace(head=None, neuron=None, graph="", cut=frozenset(), cuts=frozenset())

    def with_task(self, task: str) -> Self:
        return self.replace(
            task=task,
            data="",
            at="",
            graph="",
            unit=None,
            chart="",
            sample=0,
            example=0,
            word=0,
            cut=frozenset(),
            edges=None,
        )

    def toggled(self, unit: Unit, ranking: Ranking, chart: str = "") -> Self:
        if unit.is_direction:
            return self.steered(unit, 0 if unit in self.off else None)
        off, on = self.off - {unit}, self.on - {unit}
        if unit not in self.active(ranking):
            off |= {unit}
        elif unit in self._ranked(ranking):
            on |= {unit}
        return self.replace(off=off, on=on, unit=unit, chart=chart)

    def toggled_at(self, unit: Unit, position: str, ranking: Ranking, chart: str) -> Self:
        """The event of a click on a unit at one position. One that is off elsewhere stays off, and moves there."""
        moves = unit in self.active(ranking) and position != self.at
        view = self.replace(unit=unit, chart=chart) if moves else self.toggled(unit, ranking, chart)
        return view.replace(at=position if view.active(ranking) else "")

    def with_top(self, run: str, kind: Kind, count: int, ranking: Ranking) -> Self:
        """Switch off exactly a run's strongest units of one kind. Units of other kinds stay as they are."""
        view = self if run == self.ranking else self.spelt_out(ranking)
        view = view.replace(
            off=frozenset(unit for unit in view.off if unit.kind != kind),
            on=frozenset(unit for unit in view.on if unit.kind != kind),
            **{f"{kind}s": count},
        )
        return view.replace(ranking=run if view.heads or view.neurons else "")

    def with_only(self, units: Collection[Unit]) -> Self:
        return self.replace(ranking="", heads=0, neurons=0, off=frozenset(units), on=frozenset())

    def spelt_out(self, ranking: Ranking) -> Self:
        """The same ablations, each by name, so that they depend on no run."""
        return self.with_only(self.active(ranking))

    def cleared(self) -> Self:
        return self.with_only(()).replace(
            scale=None, added="", only=False, action="", at="", unit=None, chart=""
        )

    def with_node_toggled(self, node: Node, chart: str) -> Self:
        return self.replace(cuts=self.cuts ^ {node}, unit=node.unit, chart=chart)

    def asking(self, **fields: Any) -> Self:
        """Change what the Playground explains. The nodes of one prompt mean nothing in another, so none stays cut."""
        return self.replace(**{"token": 0, "cuts": frozenset(), "unit": None, "explained": ""} | fields)

    def with_cut_toggled(self, part: str) -> Self:
        """Cut an edge or a node, or put it back. Putting an edge back also puts back its two ends."""
        ends = (
            self.cut & {name.partition(":")[0] for name in part.split("->")} if "->" in part else frozenset()
        )
        return self.replace(cut=self.cut - ends - {part} if ends else self.cut ^ {part})
