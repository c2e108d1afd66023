"""A label says what made a result, in words."""

from lesion.core.model.changes import Change
from lesion.core.model.units import parse_units
from lesion.core.runs import sets
from lesion.core.runs.store import Store
from lesion.core.tasks.arithmetic.settings import ArithmeticSettings
from lesion.ui.panels.labels import set_name, settings_words


def test_a_run_has_a_saved_sets_name_only_if_it_makes_that_change(store):
    units = parse_units("1.2")
    changes = {"doubled": Change(units, "scale", amount=2), "late": Change(units, "mean", "last")}
    for name, change in changes.items():
        sets.save(Store(), name, "m", change)
    for name, change in changes.items():
        assert set_name(ArithmeticSettings().testing(change), "m").startswith(f"the set “{name}” (")
    assert "“" not in set_name(ArithmeticSettings(units="1.2"), "m")
    assert "“" not in set_name(ArithmeticSettings().testing(changes["late"]), "another model")


def test_a_change_is_said_once_and_no_setting_by_its_field():
    tested = ArithmeticSettings(units="1.2", scale_by=1.5, where="A", edge_steps=7)
    assert settings_words(tested, "m") == (
        "quick preset, steps of the circuit search 7, a test of multiplying head 1.2 by 1.5 at “A”"
    )
    assert settings_words(ArithmeticSettings(where="last"), "m").endswith(
        "units changed at the last position"
    )
