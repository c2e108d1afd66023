"""The command line: its grammar, and how it ends. What each command does is in `commands`."""

import argparse
import io
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from lesion.core.cli import commands, library_commands
from lesion.core.cli.output import JSON_HELP
from lesion.core.data.reading.texts import EXAMPLES
from lesion.core.data.templates.builtin import TEMPLATES
from lesion.core.errors import LesionError
from lesion.core.interface.terminal import tell
from lesion.core.model.spec import DEFAULT_MODEL, PRECISION_HELP, PRECISIONS
from lesion.core.runs.store import Store
from lesion.core.stages.options import Option
from lesion.core.stages.settings import FRAMING, PRESETS, Settings
from lesion.core.tasks.registry import TASKS
from lesion.core.tasks.replies.reading import EXAMPLES as HABITS

Parser = argparse.ArgumentParser
#: A flag that is not given is left out of the arguments, so that the preset's value stands.
_ABSENT = argparse.SUPPRESS


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _neurons(text: str) -> str:
    return ",".join("n" + name.removeprefix("n") for name in _names(text))


def _option(parser: Parser, option: Option) -> None:
    """A setting's flag. Its text is read by `commands`, so that a bad value gets Lesion's own message."""
    common: dict[str, Any] = {"dest": option.name, "default": _ABSENT}
    help = option.help.replace("%", "%%")
    if option.kind is bool:
        for flag, value in option.switches().items():
            said = help if value else f"Do not {help[0].lower()}{help[1:]}"
            parser.add_argument(flag, action="store_const", const=option.text(value), help=said, **common)
        return
    if option.default not in (None, "") and "\n" not in option.text(option.default):
        help += f" (default: {option.text(option.default)})"
    metavar = "|".join(option.choices) or {int: "N", float: "X", tuple: "N,N", str: "TEXT"}[option.kind]
    action = "append" if option.name in ("receiver", "add") else "store"
    parser.add_argument(option.flag, action=action, metavar=metavar, help=help, **common)


def _framing(parser: Parser) -> None:
    for name in FRAMING:
        _option(parser, Settings.options()[name])


def _prefill(parser: Parser, more: str = "") -> None:
    help = f"the start of the reply in a chat, after which the answer is scored{more}"
    parser.add_argument("--prefill", metavar="TEXT", default=_ABSENT, help=help)


def _model(parser: Parser) -> None:
    parser.add_argument(
        "--model", default=DEFAULT_MODEL, help=f"a hub id or a folder (default: {DEFAULT_MODEL})"
    )
    parser.add_argument("--precision", choices=PRECISIONS, default="auto", help=PRECISION_HELP)
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda, cuda:N or mps")
    parser.add_argument("--revision", metavar="REV", help="a branch, tag or commit of the model")


def _change(parser: Parser, run_help: str) -> None:
    """The flags that say which units are changed."""
    help = "heads, neurons or MLPs to zero, or directions to remove, such as 24.2,n30.17,d:glad"
    parser.add_argument("--zero", action="append", default=[], metavar="UNITS", help=help)
    help = "add a direction or a control vector (FILE.gguf=X) with a strength, or give d:NAME=mean; may be repeated"
    parser.add_argument("--add", action="append", default=[], dest="added", metavar="d:NAME=X", help=help)
    parser.add_argument("--set", dest="saved", metavar="NAME", help="make the change of this saved set")
    parser.add_argument("--run", metavar="RUN", help=run_help)
    parser.set_defaults(model=None)


def _prompted(parser: Parser) -> Parser:
    parser.add_argument("prompt", metavar="PROMPT")
    _model(parser)
    _framing(parser)
    _prefill(parser)
    _change(
        parser,
        "ablate as this run (an id or a run.zip) did: the units named here, or else those that it tested",
    )
    for flag, kind, example in (
        ("--zero-heads", str, "24.2,24.9"),
        ("--zero-neurons", _neurons, "30.17,31.4"),
    ):
        help = "another spelling of --zero"
        parser.add_argument(flag, dest="zero", action="append", type=kind, metavar=example, help=help)
    return parser


def _placement(parser: Parser) -> None:
    parser.add_argument("--workers", type=int, metavar="N", help="compute on N Ray actors")
    parser.add_argument("--ray", metavar="ADDRESS", help="use this Ray cluster")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="export run.json, the tables, figures and a report"
    )
    parser.add_argument("--details", action="store_true", help="print every finding whole, with its evidence")


def _study(add: Any, study: str) -> Parser:
    kind = TASKS[study]
    parser: Parser = add(kind.command, kind.help, partial(commands.study, study))
    _model(parser)
    _placement(parser)
    parser.set_defaults(preset="quick", stages=None)
    if kind.tests_sets:
        parser.add_argument("--preset", choices=PRESETS, default="quick")
        names = [name for name, stage in kind.stages.items() if name != "samples" and not stage.given]
        help = "any of " + ", ".join(names) if names else _ABSENT
        parser.add_argument("--stages", type=_names, metavar="A,B", help=help)
        parser.add_argument("--set", metavar="NAME", help="test this saved set of units against its controls")
    for option in kind.settings.options().values():
        if option.name != "words":  # its flag takes a file too
            _option(parser, option)
    return parser


def _reading(parser: Parser, column: str = "answer") -> None:
    parser.add_argument(
        "--column",
        action="append",
        metavar=f"{column}=NAME",
        help="which column of the file is which; may be repeated",
    )
    parser.add_argument(
        "--encoding", metavar="NAME", default=_ABSENT, help="the file's, in the place of a guess"
    )


def _studies(add: Any) -> None:
    """Every task has a command. Those that read the user's data have flags for that too."""
    parsers = {study: _study(add, study) for study in TASKS}
    patch, typos = parsers["pairs"], parsers["typos"]
    patch.add_argument(
        "source", nargs="?", type=Path, metavar="PAIRS", help="a pairs file, or a .toml template"
    )
    patch.add_argument(
        "--task", choices=TEMPLATES, default=_ABSENT, help="a built-in task, in the place of a file"
    )
    patch.add_argument(
        "--samples",
        type=int,
        metavar="N",
        default=_ABSENT,
        help="pairs to draw from a template (default: 64)",
    )
    _reading(patch)
    _prefill(patch, "; {slots} take each side's values")
    help = "give a row with no counterfactual the prompt of one with another answer"
    patch.add_argument("--pair-rows", action="store_true", default=_ABSENT, help=help)

    prompts = parsers["prompts"]
    prompts.add_argument("source", type=Path, metavar="PROMPTS", help="a file of prompts with their answers")
    _reading(prompts)
    _prefill(prompts, "; {slots} take the values of the file's columns")
    help = "keep an answer such as ['a', 'b'] as that text, and not as a set"
    for study in (patch, prompts):
        study.add_argument("--lists-as-text", action="store_true", default=_ABSENT, help=help)

    for study in (parsers[name] for name, task in TASKS.items() if "graph" in task.stages):
        study.add_argument(
            "--graph",
            type=Path,
            metavar="graph.json",
            default=_ABSENT,
            help="measure this circuit, in MIB's format",
        )

    typos.add_argument(
        "--words",
        dest="source",
        metavar="FILE|wordnet|starter",
        help="words, or your own prompts and answers (default: starter)",
    )
    typos.add_argument("--task", choices=TEMPLATES, default=_ABSENT, help="put typos into a built-in task")
    _reading(typos)

    explain = parsers["explain"]
    explain.add_argument("prompt", metavar="PROMPT")
    for flag, help in (
        ("--answer", "what to explain (default: the model's own reply)"),
        ("--versus", "what to contrast it with (default: the ten likeliest other tokens)"),
    ):
        explain.add_argument(flag, metavar="TEXT", default=_ABSENT, help=help)
    help = "which token of the answer or the reply, from 0; the earlier ones join the prompt"
    explain.add_argument("--token", type=int, metavar="N", default=_ABSENT, help=help)
    _prefill(explain)

    direction = parsers["direction"]
    help = "the texts that have the behaviour, one a line or in a table; or one table with a column class"
    direction.add_argument("source", nargs="?", type=Path, metavar="WITH", help=help)
    direction.add_argument("second", nargs="?", type=Path, metavar="WITHOUT", help="the texts that lack it")
    direction.add_argument("--name", help="the direction is saved as d:NAME")
    direction.add_argument(
        "--toward", metavar="CLASS", default=_ABSENT, help="the class that has the behaviour"
    )
    direction.add_argument(
        "--example", choices=EXAMPLES, default=_ABSENT, help="two packaged sets, in the place of files"
    )
    help = "replace a direction that has this name already, and delete its run"
    direction.add_argument("--replace", action="store_true", help=help)
    help = "test this direction or control vector on the texts, and find none"
    direction.add_argument("--add", action="append", default=_ABSENT, metavar="FILE.gguf=X", help=help)
    _reading(direction, "text")

    replies = parsers["replies"]
    help = "prompts that bring the habit out, one a line or in a table"
    replies.add_argument("source", nargs="?", type=Path, metavar="PROMPTS", help=help)
    for flag, metavar, help in (
        (
            "--words",
            "A,B",
            "whole words or phrases that tell the habit, in any case; a * stands for any letters",
        ),
        ("--match", "REGEX", "a pattern that tells the habit; ^ and $ are the start and the end of a line"),
    ):
        replies.add_argument(flag, metavar=metavar, help=help)
    replies.add_argument("--loops", action="store_true", help="the habit is that a reply repeats itself")
    help = "packaged prompts and their habit, in the place of a file"
    replies.add_argument("--example", choices=HABITS, default=_ABSENT, help=help)
    help = "only show some replies with their matches marked, and the habit's rate"
    replies.add_argument("--preview", dest="stages", action="store_const", const=["samples"], help=help)
    _reading(replies, "text")


def parser() -> Parser:
    top = Parser(prog="lesion", description="Find the heads and neurons that do a job, and switch them off.")
    subparsers = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, help: str, act: Callable[[argparse.Namespace], None]) -> Parser:
        # No abbreviations: a later flag would make one ambiguous, and break the script that used it.
        made = subparsers.add_parser(name, help=help, description=help, allow_abbrev=False)
        made.set_defaults(act=act)
        if act is not commands.app:
            made.add_argument("--json", action="store_true", help=JSON_HELP)
        return made

    app = add("app", "start the app", commands.app)
    app.add_argument("--port", type=int)
    app.add_argument("--address", help="where to listen (default: this machine only)")
    _studies(add)

    ask = _prompted(add("ask", "show the likeliest next tokens", commands.ask))
    ask.add_argument("--top", type=int, default=10, metavar="K")
    generate = _prompted(add("generate", "show the reply, with and without some units", commands.generate))
    generate.add_argument(
        "--tokens", type=int, default=64, metavar="N", help="at most (default: %(default)s)"
    )
    help = "sample at this temperature (default: 0, the likeliest tokens)"
    generate.add_argument("--temperature", type=float, default=0.0, metavar="T", help=help)
    help = "the seed for sampling, which both replies share (default: %(default)s)"
    generate.add_argument("--seed", dest="sampling_seed", type=int, default=0, metavar="N", help=help)
    generate.add_argument(
        "--scale", type=float, default=0.0, metavar="X", help="multiply the units by this, not by 0"
    )

    save = add(
        "save-model", "write a transformers checkpoint with a change in its weights", commands.save_model
    )
    save.add_argument("out", type=Path, metavar="OUT", help="a new folder")
    _model(save)
    _change(
        save,
        "if no units are named, make the change that this run tested; the card quotes the run only if it tested "
        "this very change",
    )
    _framing(save)
    _prefill(save)
    help = "ask the related prompts as plain text, even if the run was a chat"
    save.add_argument("--no-chat", dest="chat", action="store_const", const="0", default=_ABSENT, help=help)
    save.add_argument(
        "--scale", type=float, default=0.0, metavar="X", help="multiply the units by this, not by 0"
    )
    help = (
        "mean gives the units their mean over unrelated sentences, where the model can have a bias to hold it"
    )
    save.add_argument("--ablation", choices=("zero", "mean"), default="zero", help=help)
    for name in ("side_text", "related"):
        _option(save, Settings.options()[name])

    unit = add("unit", "show what one head, neuron or MLP responds to and promotes", commands.unit)
    unit.add_argument("unit", metavar="UNIT", help="such as 24.2, n24.700 or m24")
    _model(unit)
    help = "the texts to look in (default: WordNet's sentences if they are on this machine, else the packaged ones)"
    unit.add_argument("--text", metavar="FILE|wordnet|packaged", help=help)
    unit.add_argument("--encoding", metavar="NAME", help="the file's, in the place of a guess")

    check = add("check", "run the self-check on a model", commands.check)
    _model(check)
    check.add_argument(
        "--stages", action="store_true", help="also compare every stage on the device with the CPU"
    )

    diff = add("diff", "show the paired difference of two runs on the same samples", commands.diff)
    diff.add_argument(
        "runs", nargs=2, metavar="RUN", help="an id or a run.zip; the difference is the second less the first"
    )
    diff.add_argument(
        "--out", type=Path, metavar="FILE.csv", help="write a row for every unit to this new file"
    )

    rerun = add("rerun", "make an exported run again", commands.rerun)
    rerun.add_argument("record", type=Path, metavar="run.json")
    rerun.add_argument("--device", default="auto")
    _placement(rerun)
    library_commands.add_commands(add)
    return top


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # not every console has Δ
    arguments = parser().parse_args(argv)
    try:
        arguments.store = Store()
        arguments.act(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's own last flush fails too
    except LesionError as error:
        tell(f"lesion: {error}")
        return 2
    except KeyboardInterrupt:
        print(
            "\nlesion: stopped. Finished work is kept, and the same command goes on from there.",
            file=sys.stderr,
        )
        return 130
    return 0
