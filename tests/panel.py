"""What the live panel computes, asked for as the `set` stage's settings."""

from lesion.core.inspect import toggles
from lesion.core.inspect.live_runner import LiveRunner
from lesion.core.model.units import format_units
from lesion.core.runs.store import Store
from lesion.core.tasks.registry import from_record


class Panel:
    def __init__(self, model, run):
        self.settings = from_record(run.record)
        self.runner = LiveRunner(model, run, self.settings.averaged_inputs, Store())

    def _asked(self, units, how):
        asked = self.settings.changed(units=units if isinstance(units, str) else format_units(units), **how)
        return toggles.on_panel_samples(asked, self.runner.samples, self.settings)

    def preview(self, units, place=0, **how):
        """A row for the intact model, and one for the changed."""
        shown = toggles.preview(self.runner, self._asked(units, how), place, self.settings.inputs[0])
        return shown.drop_duplicates("condition")

    def look(self, units, draws=0, **how):
        return list(toggles.look(self.runner, self._asked(units, how), draws))[-1].results

    def verdict(self, units, **how):
        return list(toggles.full_test(self.runner, self._asked(units, how)))[-1].verdict
