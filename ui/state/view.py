"""All that the user chose, as one immutable value, and the events that give the next one.

Each field is a key of the URL, except those marked `exclude`. The change, the settings and the uploads have keys of
their own, and the Ray address lasts as long as the session.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, InstanceOf, PlainValidator

from lesion.core.data.reading.decoding import MAX_ROWS
from lesion.core.data.templates import builtin, slots
from lesion.core.methods.node_lists import SHOWN
from lesion.core.model.changes import Change
from lesion.core.model.nodes import Node, parse_nodes
from lesion.core.model.positions import sample_names
from lesion.core.model.spec import DEFAULT_MODEL, PRECISIONS, ModelSpec
from lesion.core.model.units import Kind, Unit
from lesion.core.stages.settings import PRESETS
from lesion.core.tasks.explain.roles import USUAL_NODES
from lesion.core.tasks.explain.settings import MAX_TOKEN
from lesion.ui.state.tasks import TASK_TITLES


def _among(options: Collection[str]) -> AfterValidator:
    def check(value: str) -> str:
        if value not in options:
            raise ValueError(value)
        return value

    return AfterValidator(check)


def _revision(text: str) -> str:
    return ModelSpec(DEFAULT_MODEL, revision=text or None).revision or ""


_Unit = Annotated[Unit | None, PlainValidator(lambda text: Unit.parse(text) if text.strip() else None)]
_Names = BeforeValidator(lambda text: [name for name in text.split(",") if name])
_Count = Annotated[int, Field(ge=0, le=10**7)]
_Word = Annotated[str, Field(pattern=r"\S", max_length=1000)]
#: The value of `data` that stands for the file or the template on Own data.
OWN = "own"
#: The settings that name a model's units, or another model with its tokenizer.
_OF_A_MODEL = ("receiver", "importance_from", "samples_from")
#: The settings that can name a position of a task's samples.
_POSITIONS = ("where", "neurons_at")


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
    data: str = ""  # `OWN`, or a stored run whose own rows are used
    run: str = ""  # a stored run to show, in the place of all the above

    # What is done to the model. `ui/state/changing.py` alters it, and gives it its keys in the URL.
    change: InstanceOf[Change] | None = Field(default=None, exclude=True)
    #: The run whose strongest units the sliders chose, and how many of each kind.
    ranking: str = ""
    heads: _Count = 0
    neurons: _Count = 0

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
    node: Annotated[Node | None, PlainValidator(Node.parse)] = None  # whose card is open
    cuts: Annotated[frozenset[Node], PlainValidator(parse_nodes)] = frozenset()
    length: Annotated[int, Field(ge=1, le=1000)] = 40  # of a reply, in tokens
    head: _Unit = None
    neuron: _Unit = None

    # Own data.
    source: Literal["pairs", "prompts", "template", "words", "texts", "habit"] = "pairs"
    name: Annotated[str, Field(max_length=60)] = ""  # of the direction to find
    toward: str = ""  # the class to which it points
    told_by: Literal["words", "match", "loops"] = "words"  # how a habit is told
    habit: str = ""  # its words, or its pattern
    reply_start: str = ""  # what the replies begin with, in a chat
    uploads: dict[str, Upload] = Field(default={}, exclude=True)  # by what each is for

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
        return self.with_change(None).replace(unit=None, chart="", word=0, sample=0, input="typo")

    @property
    def active(self) -> frozenset[Unit]:
        """The units that are switched off, scaled, or kept alone."""
        return self.change.units if self.change else frozenset()

    def with_change(self, change: Change | None) -> Self:
        """Make this very change, in the place of any other."""
        return self.replace(change=change, ranking="", heads=0, neurons=0)

    def with_upload(self, slot: str, upload: Upload | None) -> Self:
        others = {name: kept for name, kept in self.uploads.items() if name != slot}
        return self.replace(uploads=others if upload is None else others | {slot: upload})

    def replace(self, **fields: Any) -> Self:
        """Return this view with some fields changed, and nothing else."""
        return self.model_copy(update=fields)

    def with_setting(self, name: str, value: Any, usual: Any) -> Self:
        """Change a setting. At its `usual` value it is left out, so that it follows the preset."""
        others = {key: given for key, given in self.settings.items() if key != name}
        return self.replace(settings=others if value == usual else others | {name: value})

    def without_settings(self, names: Collection[str]) -> Self:
        return self.replace(
            settings={name: value for name, value in self.settings.items() if name not in names}
        )

    def with_model(self, name: str) -> Self:
        """Choose a model. The units are cleared, since one model's mean nothing in another."""
        if name == self.model:
            return self
        return self.without_units().replace(model=name, revision="")

    def without_units(self) -> Self:
        view = self.cleared().without_settings(_OF_A_MODEL).asking()
        return view.replace(head=None, neuron=None, graph="", cut=frozenset(), edges=None)

    def with_task(self, task: str) -> Self:
        return self.without_named_positions().replace(
            task=task,
            data="",
            graph="",
            unit=None,
            chart="",
            sample=0,
            example=0,
            word=0,
            cut=frozenset(),
            edges=None,
        )

    def cleared(self) -> Self:
        """Switch everything back on."""
        return self.with_change(None).replace(unit=None, chart="")

    def without_named_positions(self) -> Self:
        """Other samples name other positions. What acts at a name is put back, and the rest of the change stays."""
        view = self.without_settings(
            [name for name in _POSITIONS if sample_names(self.settings.get(name) or "all")]
        )
        if (change := self.change) is None or not (change.named_positions or sample_names(change.positions)):
            return view
        placed = {unit: at for unit, at in change.placed.items() if not sample_names(at)}
        change = change.steering(one for one in change.directions if not sample_names(one.positions))
        change = replace(change, positions="all") if sample_names(change.positions) else change
        change = change.placing(placed)
        return view.with_change(None if change.is_empty else change)

    def asking(self, **fields: Any) -> Self:
        """Change what the Playground explains. The nodes of one prompt mean nothing in another, so none stays cut."""
        return self.replace(**{"token": 0, "cuts": frozenset(), "node": None, "explained": ""} | fields)

    def with_cut_toggled(self, part: str) -> Self:
        """Cut an edge or a node, or put it back. Putting an edge back also puts back its two ends."""
        ends = (
            self.cut & {name.partition(":")[0] for name in part.split("->")} if "->" in part else frozenset()
        )
        return self.replace(cut=self.cut - ends - {part} if ends else self.cut ^ {part})
