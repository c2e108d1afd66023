"""The commands `runs` and `sets`. Each imports what it needs when it is run, so that `--help` is quick."""

import sys
from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from lesion.core.cli.output import JSON_HELP, show
from lesion.core.errors import LesionError
from lesion.core.model.spec import DEFAULT_MODEL, ModelSpec
from lesion.core.model.spelling import as_settings, format_change, format_members
from lesion.core.model.units import format_units


def list_runs(arguments: Namespace) -> None:
    from lesion.core.runs import space
    from lesion.core.runs.run import folder_of
    from lesion.core.runs.store import is_example

    store, lines, rows = arguments.store, [], []
    for run in store.runs():
        record, size = run.record, space.bytes_in([folder_of(run)])
        shown = "example" if is_example(run) else space.readable(size)
        lines.append(
            f"{run.id}  {record['created'][:10]}  {run.title}  ({', '.join(record['stages'])})  {shown}"
        )
        facts = {name: record[name] for name in ("id", "study", "created", "model", "stages")}
        rows.append(facts | {"title": run.title, "bytes": size, "example": is_example(run)})
    show(arguments, "\n".join(lines), lambda: rows)
    # Only runs go to stdout, a line each, for the scripts that read it.
    for run_id, files in store.damaged().items():
        print(
            f"{run_id} is damaged in {', '.join(files)}. Run it again, import a good copy, or delete it.",
            file=sys.stderr,
        )
    usage = space.usage(store)
    offer = f" `lesion runs clean` frees {space.readable(usage.freeable)}." if usage.freeable else ""
    sys.stdout.flush()
    print(f"{usage} It is at {store.root}.{offer}", file=sys.stderr)


def export(arguments: Namespace) -> None:
    from lesion.core.export import archive, folder

    run, path = arguments.store.find(arguments.id), Path(arguments.path).expanduser()
    if path.suffix.lower() == ".zip":
        archive.save(run, path)
    else:
        folder.export_run(run, path, tell=lambda sentence: print(f"lesion: {sentence}", file=sys.stderr))


def import_run(arguments: Namespace) -> None:
    from lesion.core.export import archive

    run = archive.unpack(Path(arguments.path), arguments.store)
    show(arguments, run.id, lambda: {"id": run.id})


def clean(arguments: Namespace) -> None:
    from lesion.core.runs import space

    freed = space.free(arguments.store, arguments.older_than)
    text = f"Freed {space.readable(freed)}. {space.usage(arguments.store)}"
    show(arguments, text, lambda: {"freed_bytes": freed})


def _set_data(named: Any) -> dict[str, Any]:
    return {"name": named.name, "model": named.model, **as_settings(named.change), "note": named.note}


def list_sets(arguments: Namespace) -> None:
    from lesion.core.runs import sets

    saved = sets.saved(arguments.store)
    lines = [
        f"{one.name}  {one.model}  {format_members(one.change)}  {format_change(one.change)}" for one in saved
    ]
    show(arguments, "\n".join(lines), lambda: list(map(_set_data, saved)))


def delete_set(arguments: Namespace) -> None:
    from lesion.core.runs import sets

    sets.delete(arguments.store, arguments.name)


def save_set(arguments: Namespace) -> None:
    from lesion.core.runs import directions, imported, sets
    from lesion.core.runs.run import shape_of
    from lesion.core.stages.sentences import change_in_words
    from lesion.core.stages.settings import Settings
    from lesion.core.tasks.ranking import top_units
    from lesion.core.tasks.registry import TASKS, from_record

    store, model = arguments.store, ModelSpec(arguments.model).name
    counts = arguments.heads, arguments.neurons
    if min(counts) < 0 or (any(counts) and not arguments.run):
        raise LesionError(
            "--heads and --neurons count a run's strongest units. Give a positive number, and --run."
        )
    add = imported.with_files_kept(store, ",".join(arguments.add))
    given = {"units": arguments.units, "add": add, "keep_only": arguments.keep_only}
    given |= {
        name: value
        for name in ("ablation", "where", "scale_by")
        if (value := vars(arguments)[name]) is not None
    }
    run, source = store.find(arguments.run) if arguments.run else None, None
    if run is not None:
        found = [*top_units(run, "head", arguments.heads), *top_units(run, "neuron", arguments.neurons)]
        given["units"], model = f"{given['units']},{format_units(found)}", run.record["model"]["name"]
        if TASKS[run.study].tests_sets:
            settings = from_record(run.record)
            source = sets.Source(run.id, dict(settings).get("mean_over"))
            given = {"ablation": settings.change().action} | given
    change = Settings(**given).set_change
    if run is not None:
        shape_of(run).require(change.units)
    if change.directions:
        change = change.with_directions(partial(directions.of_model, store, model))
    sets.save(store, arguments.name, model, change, source)
    text = f"Saved the set {arguments.name!r} of {model}. Its change is {change_in_words(change)}."
    show(arguments, text, lambda: _set_data(sets.find(store, arguments.name)))


def _action(
    actions: Any, name: str, help: str, act: Callable[[Namespace], None], *operands: str
) -> ArgumentParser:
    parser: ArgumentParser = actions.add_parser(name, help=help, description=help)
    parser.set_defaults(act=act)
    if name in ("list", "import", "clean", "save"):
        parser.add_argument("--json", action="store_true", default=SUPPRESS, help=JSON_HELP)
    for operand in operands:
        parser.add_argument(operand)
    return parser


def add_commands(add: Callable[[str, str, Callable[[Namespace], None]], ArgumentParser]) -> None:
    """`add` makes a command's parser from its name, its help and the function that carries it out."""
    command = add("runs", "list and manage stored runs", list_runs)
    runs = command.add_subparsers(dest="action")
    _action(runs, "list", "list them, with the store's size (the default)", list_runs)
    _action(runs, "export", "write one to a folder, or to a .zip", export, "id", "path")
    _action(runs, "import", "add a run.zip to the store, or mend a damaged run with it", import_run, "path")
    _action(
        runs,
        "rename",
        "give one a title",
        lambda given: given.store.rename(given.id, given.title),
        "id",
        "title",
    )
    _action(runs, "delete", "delete one", lambda given: given.store.delete(given.id), "id")
    help = "free space by deleting shards: no run is lost, but a stopped stage starts from its beginning"
    _action(runs, "clean", help, clean).add_argument(
        "--older-than", type=float, default=0, metavar="DAYS", help="keep the shards that are newer"
    )

    command = add("sets", "list and manage named sets of heads and neurons", list_sets)
    sets = command.add_subparsers(dest="action")
    _action(sets, "list", "list them (the default)", list_sets)
    _action(sets, "delete", "delete one", delete_set, "name")
    save = _action(sets, "save", "save a run's strongest units, or those you list", save_set, "name")
    save.add_argument("--run", metavar="ID")
    save.add_argument("--heads", type=int, default=0, metavar="K", help="the run's top K heads")
    save.add_argument("--neurons", type=int, default=0, metavar="K", help="the run's top K neurons")
    save.add_argument("--units", default="", metavar="24.2,n30.17")
    help = "what its units are given (default: as in --run, and else their mean)"
    save.add_argument("--ablation", choices=("mean", "resample", "zero"), help=help)
    save.add_argument("--where", metavar="last|all|NAME", help="at which positions (default: all)")
    save.add_argument("--scale-by", type=float, metavar="X", help="multiply the units by this instead")
    save.add_argument(
        "--keep-only", action="store_true", help="change every other unit of their kinds instead"
    )
    save.add_argument("--add", action="append", default=[], metavar="d:NAME=X", help="add this direction")
    save.add_argument("--model", default=DEFAULT_MODEL, help="whose units they are, without --run")
