"""The user's prompts as samples. None is screened away, since a set may be tested for causing an error."""

from dataclasses import replace

from lesion.core.data.pairs import Tokenised
from lesion.core.data.reading.cells import shown
from lesion.core.experiments.samples import Sample
from lesion.core.runs.run import Tables
from lesion.core.seeds import digest
from lesion.core.stages.samples import samples_stage
from lesion.core.stages.sentences import counted, framing
from lesion.core.stages.stage import Sizes, Table
from lesion.core.stages.study import Study, once
from lesion.core.tasks.pairs.samples import reading_notes
from lesion.core.tasks.prompts.reading import tokenise
from lesion.core.tasks.prompts.settings import PromptSettings

PromptStudy = Study[PromptSettings]
_PLAIN = samples_stage(PromptSettings.inputs)


def sizes(settings: PromptSettings, heads: float) -> Sizes:
    count = len(settings.rows)
    return Sizes(count, count, heads, 2 + sum(len(row[0]) for row in settings.rows) / count / 4)


@once
def _tokenised(study: PromptStudy) -> list[Tokenised]:
    return tokenise(study.info, study.settings)


def fingerprint(study: PromptStudy) -> str:
    """Return a digest of the rows' tokens. Bad rows are refused here, before the weights are loaded."""
    return digest([row.pair for row in _tokenised(study)])


def build(study: PromptStudy) -> list[Sample]:
    samples = []
    for number, (row, texts) in enumerate(zip(_tokenised(study), study.settings.rows, strict=True)):
        facts = {
            "prompt": texts[0],
            "answer": shown(texts[2]),
            "wrong_answer": shown(texts[3]),
            "row": row.line,
        }
        sample = Sample.of_pair(number, row.pair, digest(row.pair.prompt), (), facts)
        samples.append(replace(sample, inputs={"prompt": row.pair.query}))
    return samples


def _tables(study: PromptStudy) -> Tables:
    study.notes += reading_notes(study, _tokenised(study))
    wrongs = [row[3] != "" for row in study.settings.rows]
    if any(wrongs) and not all(wrongs):
        study.note(
            "Only some rows have a wrong answer, so the logit difference is not measured. Give each row one."
        )
    return _PLAIN.compute(study)


def _finding(tables: Tables, settings: PromptSettings) -> str:
    correct = tables["samples"]["correct"]
    kept = "" if correct.all() else " Those that it gets wrong are tested too."
    return f"The model gets {correct.sum():,} of {counted(len(correct), 'prompt')} right.{kept}"


def _methods(tables: Tables, settings: PromptSettings) -> str:
    first, start = tables["samples"].iloc[0], settings.chats[0][0][1] if settings.chats else ""
    begun = f" Each reply was begun for the model, the first with {start!r}." if start else ""
    return (
        f"We used {counted(len(tables['samples']), 'prompt')} supplied by the user, whether or not the model answers "
        f"them. The first was {first['prompt']!r}, and its answer {first['answer']!r:.80}.{framing(settings)}{begun}"
    )


_ROW = {"answer": "The right one, or a JSON list of them", "wrong_answer": "Likewise, or empty"}
SAMPLES = replace(
    _PLAIN,
    compute=_tables,
    tables={
        **_PLAIN.tables,
        "samples": Table(
            "The prompts", {**_PLAIN.tables["samples"].columns, **_ROW, "row": "Its row in the file"}
        ),
    },
    finding=_finding,
    methods=_methods,
)
