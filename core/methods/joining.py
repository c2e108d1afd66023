"""How a routine declares that several of its shards can be computed in one call, and cut apart again."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

Routine = TypeVar("Routine", bound=Callable[..., Any])


class RowForEach(NamedTuple):
    """Decorates a routine whose arrays have one row for each item of one argument."""

    argument: str
    #: The arrays that have no such rows, and are the same for all items.
    shared: tuple[str, ...] = ()
    #: Given a call's arguments, returns false if its items affect each other's rows.
    when: Callable[[Mapping[str, Any]], bool] = lambda arguments: True

    def __call__(self, routine: Routine) -> Routine:
        vars(routine)["rows"] = self
        return routine


def rows_of(routine: Callable[..., Any], arguments: Mapping[str, Any]) -> RowForEach | None:
    """Return what a routine has declared, if that holds for these arguments."""
    rows: RowForEach | None = getattr(routine, "rows", None)
    return rows if rows and arguments[rows.argument] and rows.when(arguments) else None
