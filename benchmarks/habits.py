"""Habits of replies: three that were fixed before the method was run on any, each beside an instruction."""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lesion.core import Run, load_model, run_replies, save_model
from lesion.core.tasks.registry import from_record
from lesion.core.tasks.replies.reading import EXAMPLE_MODEL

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
}


def plain_replies(folder: Path, run: Run) -> tuple[list[str], float]:
    """Return a saved model's replies to the test prompts, from one batched `generate`, and its processor time."""
    net = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    chats = [
        [{"role": "user", "content": text}] for text in run["replies"].query("choice == 'top'")["prompt"]
    ]
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    began = time.process_time()
    written = net.generate(**batch, max_new_tokens=run.record["settings"]["reply_tokens"], do_sample=False)
    seconds = time.process_time() - began
    return tokenizer.batch_decode(
        written[:, batch["input_ids"].shape[1] :], skip_special_tokens=True
    ), seconds


def generate_calls(run: Run) -> int:
    """Return how many calls of `generate` on a third of the prompts write all the replies that a run needed."""
    growth = run["growth"]
    return 3 + len(growth) - 1 + int(growth["ranking"].max()) - 1 + len(run["rates"]) - 1


def main() -> None:
    parser = argparse.ArgumentParser(description=f"{__doc__} For its times, use an empty store.")
    parser.add_argument("habits", nargs="*", default=list(HABITS), help=f"any of {', '.join(HABITS)}")
    parser.add_argument("--model", default=EXAMPLE_MODEL)
    arguments = parser.parse_args()
    model = load_model(arguments.model)
    for name in arguments.habits:
        clock, began = Clock(), time.process_time()
        run = run_replies(model=model, **HABITS[name])
        print(f"{name}: {time.process_time() - began:.0f} s of processor time, {clock.read()}, {run.id}")
        print(*run.findings.values(), sep="\n", flush=True)  # type: ignore[attr-defined]
        if "rates" not in run:
            continue
        print(run["growth"].to_string(), run["faults"].to_string(), sep="\n", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            texts, seconds = plain_replies(save_model(Path(folder) / name, model, run=run).folder, run)
        habit, ours = from_record(run.record).habit, run["replies"].query("choice == 'top'")["text"]  # type: ignore[attr-defined]
        print(
            f"Saved, under plain generate: {sum(habit.span(text) is not None for text in texts)} of {len(texts)} have "
            f"the habit, and {sum(ours == texts)} are Lesion's very replies. That call took {seconds:.1f} s. The run "
            f"needs {generate_calls(run)} such calls, or {generate_calls(run) * seconds:.0f} s, without its gradients.",
            flush=True,
        )


if __name__ == "__main__":
    main()
