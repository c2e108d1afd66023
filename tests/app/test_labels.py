"""A label says what made a result."""

from lesion.core.runs import sets
from lesion.core.runs.store import Store
from lesion.core.tasks.arithmetic.settings import ArithmeticSettings
from lesion.ui.panels.labels import set_name


def test_a_run_has_a_saved_sets_name_only_if_it_makes_that_change(store):
    sets.save(Store(), "doubled", "m", ArithmeticSettings(units="1.2", scale_by=2).set_change)
    assert set_name(ArithmeticSettings(units="1.2", scale_by=2), "m") == "the set “doubled” (1.2)"
    assert set_name(ArithmeticSettings(units="1.2"), "m") == "the set 1.2"
