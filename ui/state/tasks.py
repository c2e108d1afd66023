"""What only the app needs to know of a task. A task that has no record here gets the defaults."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from lesion.core.data.templates import builtin
from lesion.core.tasks.pairs.settings import usual_metric
from lesion.core.tasks.registry import TASKS

_ENOUGH_TO_HOLD_OUT = 8


def holds_out(rows: int, chosen: Mapping[str, Any]) -> bool:
    """The app holds out half of enough pairs, unless told otherwise."""
    return bool(chosen.get("hold_out", rows >= _ENOUGH_TO_HOLD_OUT))


def _suited_to_pairs(data: Mapping[str, Any]) -> dict[str, Any]:
    """What the app does with pairs unless told otherwise."""
    if not data:
        return {}
    task = builtin.TEMPLATES.get(data.get("task", ""))
    return {
        "hold_out": holds_out(len(data["rows"]), {}),
        "metric": task.metric if task else usual_metric(data["rows"]),
    }


@dataclass(frozen=True, kw_only=True)
class AppTask:
    #: For a task that cannot run without the user's data: its name in the list of tasks, and the sources on the page
    #: Own data that can give that data.
    own_title: str = ""
    sources: tuple[str, ...] = ()
    #: Any data that its settings accept, with which the user's other choices are checked.
    any_data: Mapping[str, Any] = field(default_factory=dict)
    #: From its data to the settings that the app chooses unless the user does.
    suited: Callable[[Mapping[str, Any]], dict[str, Any]] = lambda data: {}
    #: What its tables say of a unit: an effect under patching, a Δ, how far apart it puts two sets of texts, or its
    #: effect on a habit over its cost.
    ranks_by: Literal["patching", "delta", "separation", "habit"] = "patching"
    #: Whether its samples are two sets of texts, which have no answers. The panel then steers, and does not score.
    two_sets: bool = False
    #: Whether it is about whole replies. The panel then writes them.
    writes_replies: bool = False
    #: Whether the addition paper's values can be drawn beside its own.
    follows_addition_paper: bool = False


_TASKS = {
    "arithmetic": AppTask(follows_addition_paper=True),
    "typos": AppTask(ranks_by="delta"),
    "pairs": AppTask(
        own_title="Your own pairs",
        sources=("pairs", "template"),
        any_data={"rows": (("a", "b", "c", "d"),)},
        suited=_suited_to_pairs,
    ),
    "prompts": AppTask(
        own_title="Your own prompts",
        sources=("prompts",),
        any_data={"rows": (("a", "", "c", "d"), ("b", "", "c", "d"))},
    ),
    "explain": AppTask(any_data={"prompt": "a"}),
    "direction": AppTask(
        own_title="Your two sets of texts",
        sources=("texts",),
        any_data={"name": "a", "first": tuple("abcdef"), "second": tuple("ghijkl")},
        ranks_by="separation",
        two_sets=True,
    ),
    "replies": AppTask(
        own_title="A habit of replies",
        sources=("habit",),
        any_data={"prompts": tuple("abcdefghijklmno"), "loops": True},
        ranks_by="habit",
        writes_replies=True,
    ),
}


def app_task(name: str) -> AppTask:
    return _TASKS.get(name, AppTask())


#: The sidebar's list: the tasks that make their own samples, the built-in ones, and those that need the user's data.
TASK_TITLES = {
    **{name: task.title for name, task in TASKS.items() if task.tests_sets and not app_task(name).own_title},
    **{name: template.title for name, template in builtin.TEMPLATES.items()},
    **{name: task.own_title for name, task in _TASKS.items() if task.own_title},
}
