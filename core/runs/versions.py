"""The versions of our routines. They key the store, so a changed one never reuses an old result.

A stage's version is in its own record.
"""

from typing import NamedTuple


class MethodVersion(NamedTuple):
    """Some routines' arrays changed for the same arguments. `None` stands for all routines, or all precisions."""

    routines: tuple[str, ...] | None
    precisions: tuple[str, ...] | None
    #: What to tell the user of a run that was made before it.
    before: str


#: Add to the end, and never remove one.
CHANGES: tuple[MethodVersion, ...] = (
    MethodVersion(
        None,
        ("bfloat16", "float16", "8bit"),
        "This run was made the old way, which rounded activations as well as weights. That finds the strongest "
        "heads and scrambles the ranks of the others. Run it again to rank them all.",
    ),
)


def changes_in(precision: str) -> list[MethodVersion]:
    return [change for change in CHANGES if change.precisions is None or precision in change.precisions]


def of_precision(precision: str) -> int:
    """The version of all routines together, which enters a run's id."""
    return 1 + len(changes_in(precision))


def of_routine(name: str, precision: str) -> int:
    """The version that enters a shard's key."""
    return 1 + sum(change.routines is None or name in change.routines for change in changes_in(precision))
