"""Remake the stored examples (`make examples`), or those of the tasks that are named. Stored work is reused."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd

from lesion.core.data.templates.builtin import TEMPLATES
from lesion.core.interface.terminal import TerminalProgress
from lesion.core.model.spec import ModelSpec
from lesion.core.requests import inputs
from lesion.core.requests.execute import run_study
from lesion.core.runs.run import Run, folder_of
from lesion.core.runs.store import EXAMPLES, Store, is_example
from lesion.core.stages.settings import Settings
from lesion.core.tasks.arithmetic.settings import ArithmeticSettings
from lesion.core.tasks.explain.settings import ExplainSettings
from lesion.core.tasks.registry import TASKS, all_stages
from lesion.core.tasks.replies import reading as habits
from lesion.core.tasks.typos.settings import TypoSettings

_LARGE = 40_000  # rows: the tables with one for every neuron or edge
_BITS = 12


def examples() -> list[tuple[Settings, ModelSpec]]:
    """The `standard` preset's samples, with less of what costs most, so that two cores make them in about an hour.

    The typo study draws two sets for each control, not five, and 19 for the test of its neurons.
    """
    ioi = TEMPLATES["ioi"]
    pairs = inputs.pair_settings(
        ioi.rows(100, hold_out=True),
        "standard",
        None,
        task=ioi.name,
        metric=ioi.metric,
        hold_out=True,
        edge_seeds=3,
    )
    return [
        (TypoSettings(samples=300, neuron_draws=19), ModelSpec()),
        (pairs, ModelSpec(ioi.model)),
        (ExplainSettings(prompt="The sum of 3 and 4 is ", answer="7"), ModelSpec()),
        (habits.read(None, "standard", {"example": "lists"})[0], ModelSpec(habits.EXAMPLE_MODEL)),
        (ArithmeticSettings.preset("standard", edge_steps=200, edge_seeds=1, total_samples=24), ModelSpec()),
    ]


def shrink(path: Path) -> None:
    """Keep 12 bits (over three digits) of each number in a large table, so that the examples fit in 10 MB."""
    table = pd.read_parquet(path)
    floats = [name for name in table.columns if table[name].dtype.kind == "f" and len(table) > _LARGE]
    for column in floats:
        mantissa, exponent = np.frexp(table[column])
        table[column] = np.ldexp(np.round(mantissa * 2**_BITS), exponent - _BITS).astype(np.float32)
    table.to_parquet(
        path,
        index=False,
        compression="zstd",
        compression_level=19,
        use_dictionary=False,
        use_byte_stream_split=floats,
        write_page_checksum=True,
    )


def keep(run: Run) -> None:
    for path in shutil.copytree(folder_of(run), EXAMPLES / run.id).glob("*/*.parquet"):
        shrink(path)


def main() -> None:
    wanted = [(settings, spec) for settings, spec in examples() if settings.study in (sys.argv[1:] or TASKS)]
    for settings, spec in wanted:
        run = run_study(settings, spec, all_stages(settings), progress=TerminalProgress(), store=Store())
        if not is_example(run):
            for old in EXAMPLES.glob(f"{run.study}-*"):
                shutil.rmtree(old)
            keep(run)


if __name__ == "__main__":
    main()
