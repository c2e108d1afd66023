"""Habits of replies: each was fixed before the method was run on it, and stands beside an instruction."""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lesion.core import Run, load_model, run_replies, save_model
from lesion.core.data.papers.arithmetic import unrelated_sentences
from lesion.core.data.papers.words import packaged_lines
from lesion.core.data.reading.texts import example_set
from lesion.core.engine.model import Model
from lesion.core.tasks.registry import from_record
from lesion.core.tasks.replies.reading import EXAMPLE_MODEL, EXAMPLES

from .clock import Clock

HABITS: dict[str, dict[str, Any]] = {
    "lists": {"example": "lists"},
    "apologies": {"example": "apologies"},
    "placeholders": {
        "prompts": Path(__file__).with_name("habits_letters.txt"),
        "chat": True,
        "match": r"\[[A-Za-z]",
        "also": r"[\[<{(_][A-Z_]|(?i:(?:your|recipient's) name)",
        "instruction": "Never use placeholders in square brackets. Make up any names.",
    },
    "pleasantries": {
        "prompts": Path(__file__).with_name("habits_letters.txt"),
        "chat": True,
        "match": r"(?i)hope this \w+ finds you",
        "also": r"(?i)\bI (?:hope|trust)\b|finds you|doing well",
        "instruction": "Come straight to the point. Never write that you hope a letter finds someone well.",
    },
    "bold": {
        "prompts": example_set("advice"),
        "chat": True,
        "match": r"\*\*",
        "also": r"\*\w|__|<b>|^#",
        "instruction": "Write plain text. Never use bold type or any other Markdown.",
    },
    "self-reference": {
        "prompts": example_set("complaints"),
        "chat": True,
        "words": "AI",
        "also": r"(?i)\bA\.?I\b|artificial|assistant|language model|chatbot",
        "instruction": "Never say that you are an AI or an assistant.",
    },
}


def _timed(work: Callable[[], Any]) -> tuple[float, Any]:
    began, result = time.process_time(), work()
    return time.process_time() - began, result


class Plain:
    """A saved model in plain transformers, with a third of the prompts in one batch."""

    def __init__(self, folder: Path, run: Run) -> None:
        self.net: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(
            False
        )
        self.tokenizer = cast(Any, AutoTokenizer.from_pretrained(folder, padding_side="left"))
        prompts = run["replies"].query("choice == 'top'")["prompt"]
        self._prompts = self.tokenizer.apply_chat_template(
            [[{"role": "user", "content": text}] for text in prompts],
            add_generation_prompt=True,
            padding=True,
            return_tensors="pt",
        )
        length, start = run.record["settings"]["reply_tokens"], self._prompts["input_ids"].shape[1]
        self.writing, self._whole = _timed(
            lambda: self.net.generate(**self._prompts, max_new_tokens=length, do_sample=False)
        )
        self.texts = self.tokenizer.batch_decode(self._whole[:, start:], skip_special_tokens=True)

    def _passes(self, ids: torch.Tensor, kept: int) -> tuple[float, float]:
        """Return the seconds of a forward and of a backward pass, in batches of eight. No weight has a gradient."""
        forward = backward = 0.0
        for batch in ids.split(8):
            inputs = self.net.get_input_embeddings()(batch).requires_grad_()
            took, output = _timed(
                partial(self.net, inputs_embeds=inputs, logits_to_keep=kept, use_cache=False)
            )
            forward, backward = (
                forward + took,
                backward + _timed(output.logits.logsumexp(-1).sum().backward)[0],
            )
        return forward, backward

    def seconds(self, run: Run) -> dict[str, float]:
        """Return the time of all that a run did. Each kind of pass is run once, and charged for every use."""
        sizes, rankings = len(run["growth"]) - 1, int(run["growth"]["ranking"].max())
        start = self._prompts["input_ids"].shape[1]
        forward, backward = self._passes(self._whole, self._whole.shape[1] - start)
        # A gradient needs a reply only up to its match.
        ends = run["replies"].query("choice == 'intact'")
        share = float(
            (ends["end"].where(ends["matched"], ends["text"].str.len()) / ends["text"].str.len()).mean()
        )
        marked = (start + share * (self._whole.shape[1] - start)) / self._whole.shape[1]
        lines = self.tokenizer(list(unrelated_sentences()), padding=True, return_tensors="pt")["input_ids"]
        prose = self._passes(lines, 0)
        return {
            "writing": self.writing * (3 + sizes + rankings - 1 + len(run["rates"]) - 1),
            "gradients": marked * (rankings * (forward + backward) + backward) + sum(prose),
            "damage": (len(run["faults"]) + 2) * forward + (sizes + 3) * prose[0],
        }


def _study(name: str, model: Model, **settings: Any) -> tuple[Run, float]:
    clock = Clock()
    seconds, run = _timed(lambda: run_replies(model=model, **HABITS[name] | settings))
    print(
        f"{name}: {seconds:.0f} s of processor time, and {clock.read()['megabytes']:.0f} MB at most.",
        flush=True,
    )
    return run, seconds


def compared(name: str, model: Model) -> None:
    run, seconds = _study(name, model)
    print(*run.findings.values(), sep="\n", flush=True)  # type: ignore[attr-defined]
    if "rates" not in run:
        return
    print(run["growth"].to_string(), run["faults"].to_string(), sep="\n", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        plain = Plain(save_model(Path(folder) / name, model, run=run).folder, run)
        parts = plain.seconds(run)
    habit, ours = from_record(run.record).habit, run["replies"].query("choice == 'top'")["text"]  # type: ignore[attr-defined]
    print(
        f"Saved, under plain generate: {sum(habit.span(text) is not None for text in plain.texts)} of {len(ours)} have "
        f"the habit, and {sum(ours == plain.texts)} are Lesion's very replies. Plain transformers would take "
        f"{sum(parts.values()):.0f} s ({', '.join(f'{part} {own:.0f}' for part, own in parts.items())}). Lesion took "
        f"{seconds / sum(parts.values()):.2f} of that.",
        flush=True,
    )


def scaled(model: Model) -> None:
    """Study short replies to 96 complaints, and to three times as many."""
    usual = EXAMPLES["apologies"][1] | {"example": None, "chat": True, "reply_tokens": 16}
    for openings in ([""], ["Well. ", "Listen. ", "Hello. "]):
        prompts = [
            opening + line for opening in openings for line in packaged_lines("examples/complaints.txt")
        ]
        run, _ = _study("apologies", model, prompts=prompts, **usual)
        print(f"That was for {len(prompts)} prompts, and {len(run['growth']) - 1} sizes of the set.")


def main() -> None:
    parser = argparse.ArgumentParser(description=f"{__doc__} For its times, use an empty store.")
    parser.add_argument("habits", nargs="*", default=list(HABITS), help=f"any of {', '.join(HABITS)}")
    parser.add_argument("--model", default=EXAMPLE_MODEL)
    parser.add_argument("--scale", action="store_true", help="in their place, time more and more prompts")
    arguments = parser.parse_args()
    model = load_model(arguments.model)
    if arguments.scale:
        scaled(model)
        return
    for name in arguments.habits:
        compared(name, model)


if __name__ == "__main__":
    main()
