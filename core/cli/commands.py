"""What each command does. Torch is imported only by those that need a model."""

import sys
import warnings
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from lesion.core.cli.output import rows_of, run_data, show
from lesion.core.data import sources
from lesion.core.data.reading.cells import visible
from lesion.core.errors import LesionError
from lesion.core.interface.terminal import TerminalProgress, summary, tell, with_flags
from lesion.core.model.spec import DEFAULT_MODEL, ModelSpec
from lesion.core.model.spelling import tidy_members
from lesion.core.model.units import Unit
from lesion.core.requests import inputs
from lesion.core.requests.asked_change import asked_change
from lesion.core.requests.request import Request
from lesion.core.requests.rerun import request_to_rerun
from lesion.core.runs import imported, sets
from lesion.core.runs.files import read_versioned, writing
from lesion.core.runs.run import Run, model_of
from lesion.core.runs.store import PACKAGE
from lesion.core.stages.sentences import SUGGEST_CHAT, counted, interval, largest_rows
from lesion.core.stages.settings import FRAMING, Settings
from lesion.core.tasks.arguments import READING
from lesion.core.tasks.diff import diff_finding
from lesion.core.tasks.registry import TASKS, chosen_stages


def _spec(arguments: Namespace) -> ModelSpec:
    return ModelSpec(
        DEFAULT_MODEL if arguments.model is None else arguments.model,
        arguments.precision,
        arguments.device,
        arguments.revision,
    )


def _execute(arguments: Namespace, request: Request, keep: Sequence[Path] = ()) -> Run:
    settings, spec, stages = request.settings, request.spec, request.stages
    chosen_stages(settings, stages)
    from lesion.core.export import folder

    if arguments.out:
        folder.prepare(arguments.out.expanduser())
    from lesion.core.requests.execute import run_study

    run = run_study(
        settings,
        spec,
        stages,
        progress=TerminalProgress(),
        workers=arguments.workers,
        ray=arguments.ray,
        store=arguments.store,
    )
    show(arguments, with_flags(summary(run, arguments.details, "add --details")), partial(run_data, run))
    if arguments.out:
        folder.export_run(run, arguments.out, keep=keep, tell=tell)
        print(f"Exported to {arguments.out}", file=sys.stderr if arguments.json else sys.stdout)
    return run


def _given(arguments: Namespace, kind: type[Settings]) -> dict[str, Any]:
    """The settings whose flags were given, and the choices for reading a file."""
    flags = vars(arguments)
    data = [name for name, field in kind.model_fields.items() if not field.title and name != "source"]
    given = {
        name: flags[name]
        for name in (*data, "task", "samples", "toward", "example", *READING)
        if name in flags
    }
    for name, option in kind.options().items():
        if name in flags:
            text = ",".join(flags[name]) if isinstance(flags[name], list) else flags[name]
            given[name] = option.parse(text.replace("\\n", "\n") if name in ("prompt", "system") else text)
    if flags.get("column"):
        given["columns"] = sources.named_columns(arguments.column)
    if flags.get("set"):
        if "units" in given:
            raise LesionError("--set and --units both say which units to test. Give one of them.")
        named = sets.find(arguments.store, arguments.set, _spec(arguments).name)
        if named.note:
            tell(named.note)
        given = named.settings_among(kind.options()) | given
    return given


def study(task: str, arguments: Namespace) -> None:
    source, given = vars(arguments).get("source"), _given(arguments, TASKS[task].settings)
    if "add" in vars(arguments):
        given["add"] = imported.with_files_kept(arguments.store, ",".join(arguments.add))
    settings, found = inputs.read_settings(task, source, arguments.preset, arguments.stages, given)
    for sentence in (*found.notes, *found.hints) if found else settings.reading:
        tell(sentence)
    stages = None if arguments.stages is None else tuple(arguments.stages)
    read = [Path(path) for path in (source, vars(arguments).get("second")) if path]
    _execute(arguments, Request(settings, _spec(arguments), stages), read)


def rerun(arguments: Namespace) -> None:
    record = read_versioned(arguments.record)
    request = request_to_rerun(arguments.record, arguments.store, arguments.device, tell)
    again = _execute(arguments, request).record
    for part, name in (
        ("data_hash", "data"),
        ("methods", "versions of Lesion's methods"),
        ("versions", "libraries"),
    ):
        if "id" in record and record.get(part, again[part]) != again[part]:
            print(
                f"Note: the {name} differ from the original run's, so the numbers may too.", file=sys.stderr
            )


def _changed(arguments: Namespace) -> tuple[ModelSpec, dict[str, Any]]:
    """Return the model, and the arguments that say how it is changed. A run or a saved set brings its own model."""
    from lesion.core.export import archive

    spec, zero = _spec(arguments), tidy_members(",".join(arguments.zero))
    run = archive.opened(arguments.run, arguments.store) if arguments.run else None
    if arguments.model is None and run is not None:
        spec = model_of(run, arguments.device)
    elif arguments.model is None and arguments.saved:
        spec = replace(spec, name=sets.find(arguments.store, arguments.saved).model)
    return spec, {"zero": zero, "add": ",".join(arguments.added), "set": arguments.saved, "run": run}


def _probe(arguments: Namespace, function: Callable[..., Any], **options: Any) -> Any:
    """Call `ask` or `generate` on the prompt, with the units and the framing that the flags give."""
    (spec, changed), framing = _changed(arguments), _given(arguments, Settings)
    from lesion.core.loading import loading

    info = loading.describe(spec)
    asked_change(
        arguments.store, info, *changed.values()
    )  # so that it is refused before the weights are read
    info.tokens.framed(**framing)
    if info.tokens.has_template and "chat" not in framing:
        tell(SUGGEST_CHAT)
    tell(loading.announcement(info))
    model = loading.load(info)
    with warnings.catch_warnings(record=True) as notes:
        table = function(arguments.prompt, model, **changed, **options, **framing)
    for note in notes:
        tell(note.message)
    return table


def generate(arguments: Namespace) -> None:
    from lesion.core.interface import prompts

    table = _probe(
        arguments,
        prompts.generate,
        tokens=arguments.tokens,
        scale=arguments.scale,
        temperature=arguments.temperature,
        seed=arguments.sampling_seed,
    )
    replies = []
    for row in table.itertuples():
        cut = "" if row.finished else f", cut off after {counted(row.tokens, 'token')}"
        replies.append(f"[{row.condition}{cut}]\n{visible(row.text)}\n")
    show(arguments, "\n".join(replies), lambda: table.to_dict("records"))


def ask(arguments: Namespace) -> None:
    from lesion.core.interface import prompts

    table = _probe(arguments, prompts.ask, top=arguments.top)
    text = "\n".join(f"{row.probability:7.2%}  {row.token!r}" for row in table.itertuples())
    show(arguments, text, lambda: table.to_dict("records"))


def save_model(arguments: Namespace) -> None:
    spec, changed = _changed(arguments)
    names = (*FRAMING, "prefill", "side_text", "related")
    given = {name: value for name, value in _given(arguments, Settings).items() if name in names}
    from lesion.core.interface import saving

    saved = saving.save_model(
        arguments.out,
        spec,
        **changed,
        **given,
        scale=arguments.scale,
        ablation=arguments.ablation,
        tell=tell,
    )
    report = with_flags(saved.report)
    text = visible(f"{report}\nSaved to {saved.folder}. Its README.md has the code that loads it.")
    show(arguments, text, lambda: {"folder": str(saved.folder), "error": saved.error, "report": report})


def unit(arguments: Namespace) -> None:
    from lesion.core.data.corpus import corpus_of
    from lesion.core.inspect.card_words import as_text
    from lesion.core.interface import prompts
    from lesion.core.loading import loading
    from lesion.core.runs.checks import load_checked

    chosen, corpus = Unit.parse(arguments.unit), corpus_of(arguments.text, arguments.encoding)
    info = loading.describe(_spec(arguments))
    info.shape.require([chosen])
    tell(loading.announcement(info))
    print(
        f"The examples come from {counted(len(corpus.texts), 'text')}, which are read once for all units.",
        file=sys.stderr,
    )
    model = load_checked(info, arguments.store)
    card = prompts.describe_unit(arguments.unit, model, text=arguments.text, encoding=arguments.encoding)
    show(arguments, visible(as_text(card)), lambda: card)


def check(arguments: Namespace) -> None:
    from lesion.core.loading import loading
    from lesion.core.loading.self_check import require_sound, run_check

    info = loading.describe(_spec(arguments))
    tell(loading.announcement(info))
    model = loading.load_weights(info)
    comparisons, shape = run_check(model), info.shape
    # With --json the lines go to stderr, where they show how far a long check has come.
    say = partial(print, file=sys.stderr if arguments.json else sys.stdout, flush=True)
    say(
        f"{info.identity.name} in {info.identity.precision}: {shape.layers} layers of {shape.heads} "
        f"heads and {shape.neurons} neurons"
    )
    for found in comparisons:
        say(
            f"{'ok    ' if found.passed else 'FAILED'} {found.name} (error {found.error:.1e}, limit "
            f"{found.tolerance:g})"
        )
    stages = []
    if arguments.stages and all(found.passed for found in comparisons):
        from lesion.core.requests.crosscheck import against_cpu

        for agreement in against_cpu(model):
            say(agreement)
            stages.append(agreement._asdict() | {"passed": bool(agreement.passed)})
    checks = [asdict(found) | {"passed": bool(found.passed)} for found in comparisons]
    show(arguments, "", lambda: {"model": asdict(info.identity), "checks": checks, "stages": stages})
    require_sound(model, comparisons)
    if not all(stage["passed"] for stage in stages):
        raise LesionError(
            f"Some stages on {info.device} disagree with the CPU. Use the CPU, and report this."
        )


def diff(arguments: Namespace) -> None:
    from lesion.core.export.formats import as_csv
    from lesion.core.interface.studies import diff_runs

    table = diff_runs(*arguments.runs)
    finding = with_flags(diff_finding(table))
    largest = [
        f"{row['unit']:>10}  {row['first']:+z.4f} to {row['second']:+z.4f}: {interval(row, 'difference', '+.4f')}"
        for _, row in largest_rows(table, "difference", 10).iterrows()
    ]
    show(arguments, "\n".join([finding, *largest]), lambda: {"finding": finding, "units": rows_of(table)})
    if arguments.out:
        if (path := arguments.out.expanduser()).exists():
            raise LesionError(f"{path} exists, and is not replaced. Give another name.")
        with writing(path):
            path.write_bytes(as_csv(table))


def app(arguments: Namespace) -> None:
    options = {"port": arguments.port, "address": arguments.address}
    flags = [f"--server.{name}={value}" for name, value in options.items() if value is not None]
    if arguments.address not in (None, "127.0.0.1", "localhost"):  # it must also answer to that name
        flags.append(
            f"--server.allowedHosts={'*' if arguments.address in ('0.0.0.0', '::') else arguments.address}"
        )
    from streamlit.web import cli

    cli.main(["run", str(PACKAGE / "app.py"), *flags], prog_name="streamlit")
