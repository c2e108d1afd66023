"""What a study shows in Python: a progress bar, and a run that displays its findings."""

from html import escape

from tqdm.auto import tqdm

from lesion.core.runs.run import Run, asked_stages, folder_of
from lesion.core.stages.progress import Progress
from lesion.core.tasks.registry import findings
from lesion.core.terminal import summary


class ProgressBar(Progress):
    """One bar, in a notebook or on a terminal. Elsewhere, such as in a log, it prints nothing."""

    def __init__(self) -> None:
        self.bar = tqdm(disable=None, leave=False, delay=0.5, unit="sample")
        self._stage = self._label = ""

    def stage(self, name: str, number: int, total: int) -> None:
        self._stage = f"{number + 1}/{total} {name}: "

    def advance(self, label: str, done: int, total: int) -> None:
        if label != self._label or done < self.bar.n:
            self._label = label
            self.bar.set_description(self._stage + label, refresh=False)
            self.bar.reset(total)
        self.bar.update(done - self.bar.n)


class ShownRun(Run):
    """A run as the Python interface returns it."""

    def __init__(self, run: Run) -> None:
        super().__init__(folder_of(run), asked_stages(run))

    @property
    def findings(self) -> dict[str, str]:
        """Each stage's answer, in a sentence that claims no more than was measured."""
        return findings(self)

    def __str__(self) -> str:
        return summary(self)

    def _repr_html_(self) -> str:
        title, *lines = summary(self).splitlines()
        items = "".join(f"<li>{escape(line)}</li>" for line in lines)
        tables = escape(", ".join(self))
        return f'<div class="tex2jax_ignore"><b>{escape(title)}</b><ul>{items}</ul>Tables: {tables}</div>'
