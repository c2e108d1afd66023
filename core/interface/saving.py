"""Saving a changed model as a plain transformers checkpoint."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from lesion.core.engine.model import Model
from lesion.core.errors import LesionError, keyword, listed_in_words
from lesion.core.experiments.spared_text import related_prompts, whole_lines
from lesion.core.export import archive, card_findings, checking, checkpoint, companions, holding
from lesion.core.export.loading_code import for_folder, loading_code
from lesion.core.export.model_card import change_sentence, model_card
from lesion.core.export.weights import Layout, WeightEdits
from lesion.core.interface.documenting import with_arguments
from lesion.core.interface.prompts import load_model
from lesion.core.loading import loading
from lesion.core.model.changes import Change
from lesion.core.model.info import ModelInfo
from lesion.core.model.names import made_with
from lesion.core.model.spec import DEFAULT_MODEL, GB, ModelSpec
from lesion.core.requests import inputs
from lesion.core.requests.asked_change import Added, Units, asked_change
from lesion.core.runs.checks import load_checked
from lesion.core.runs.files import draft_in, flush, writing
from lesion.core.runs.run import Run
from lesion.core.runs.store import Store
from lesion.core.tasks.registry import from_record

Tell = Callable[[str], None]


class SavedModel(NamedTuple):
    folder: Path
    #: How far its logits are from those of the change made by hooks, as a share of their standard deviation.
    error: float
    #: The sentences of its model card.
    report: str
    #: Python that loads it with plain transformers, and gives the replies that Lesion gave.
    code: str


def require_free(out: Path, info: ModelInfo) -> None:
    if os.path.lexists(out) and (out.is_symlink() or not out.is_dir() or any(out.iterdir())):
        raise LesionError(f"{out} is in the way, and is not replaced. Choose a new folder, or an empty one.")
    if checkpoint.source_of(info).folder.resolve() in out.resolve().parents:
        raise LesionError(f"{out} lies within the original model's folder. Choose another place.")


def _about_weights(edits: WeightEdits) -> list[str]:
    said = []
    if "tie_word_embeddings" in edits.settings:
        said.append("The unembedding keeps its original values, so it is no longer tied to the embedding.")
    if biases := [name for name, value in edits.settings.items() if value]:
        said.append(
            f"The change needs biases that the original lacks, so the configuration now turns on "
            f"{listed_in_words(sorted(biases))}. A program that ignores those biases does not run this change."
        )
    if edits.widened:
        said.append(
            "The edited weights are stored in float32, as the original's type would have rounded them."
        )
    return said


def _about_loading(info: ModelInfo) -> list[str]:
    precision, size = info.identity.precision, f"{4 * info.identity.parameters / GB:.1f} GB of memory"
    rounding = (
        "Loaded in 16 bits, which is transformers' default for most models, it rounds its arithmetic too"
    )
    if precision == "float32":
        return [
            f"That code gives the replies that Lesion gave, and takes {size}. {rounding}, so a reply can differ."
        ]
    return [
        f"That code gives the replies that Lesion gives in float32, and takes {size}. A reply can differ from the "
        f"one that Lesion gave in {precision}. {rounding}. In less memory, give this folder to Lesion as a model, in "
        f"{precision}."
    ]


def save_change(
    out: Path,
    info: ModelInfo,
    load: Callable[[], Model],
    change: Change,
    store: Store,
    *,
    run: Run | None = None,
    framing: Mapping[str, Any] | None = None,
    side_text: str = "",
    related: str = "",
    tell: Tell = lambda sentence: None,
) -> SavedModel:
    """Save a change that weights hold, whose directions have their vectors. A mean is one for all positions.

    Everything that can be refused is refused before `load` is called. The model that it gives, in whatever precision,
    is the only one that is ever in memory: the weights are edited and checked from the disk.
    """
    framing, layout = dict(framing or {}), Layout(info)
    require_free(out, info)
    holding.require_held(layout, change, one_mean=True)
    source, edits, tokens = info.sources[0], WeightEdits(layout, change), info.tokens.framed(**framing)
    prose, asked = whole_lines(info, side_text, framing.get("bos")), related_prompts(info, tokens, related)
    with writing(out), draft_in(out.absolute().parent) as draft:
        tell(change_sentence(change))
        model = load()
        checkpoint.require_room(info, edits.growth, draft.parent)
        runner = card_findings.OneMeanRunner(model, store, tell)
        measured = [card_findings.on_prose(runner, change, prose, own=bool(side_text))]
        measured += card_findings.on_related(runner, change, asked, tokens, framing.get("system"))
        unquoted = []
        if run is not None and (why := card_findings.why_not_quoted(run, info, change, store)):
            unquoted.append(f"The run {run.id} {why}, so the model card does not quote it.")
        elif run is not None:
            measured.append(card_findings.quoted(run))
        means = runner.means_for(change)
        studied = checking.as_studied(model, change, means)
        del model, runner
        loading.release_memory()

        tell("Writing the weights")
        draft.mkdir()
        left_out = companions.copy(source, draft)
        checkpoint.configure(draft, edits.settings)
        checkpoint.write(edits.tensors(checkpoint.Tensors(source), means), draft, tell)
        tell("Loading it again with plain transformers")
        error, checked = checking.check(draft, info, change, means, studied)
        code = loading_code(info, tokens, framing.get("system"), draft)
        changed = [change_sentence(change), *_about_weights(edits)]
        sections = {
            "changed": changed,
            "loading": _about_loading(info),
            "measured": measured,
            "checked": checked,
        }
        relative = for_folder(code, f"./{out.absolute().name}")  # a bare name could be a model on the hub
        card = model_card(info, change, companions.licence(source), relative, sections)
        (draft / "README.md").write_text(card, encoding="utf-8", errors="backslashreplace")
        flush(draft)
        require_free(out, info)
        if out.exists():
            out.rmdir()
        draft.rename(out)
    report = "\n".join([*changed, *measured, *unquoted, *checked, *left_out])
    return SavedModel(out, error, report, for_folder(code, str(out.absolute())))


@with_arguments("side_text", "related", "system", "prefill", "thinking", "bos")
def save_model(
    out: str | Path,
    model: Any = DEFAULT_MODEL,
    *,
    zero: Units = (),
    add: Added = None,
    set: str | None = None,
    scale: float = 0.0,
    ablation: str = "zero",
    run: Run | str | Path | None = None,
    side_text: Any = "",
    related: Any = "",
    chat: bool | None = None,
    system: str | None = None,
    prefill: str | None = None,
    thinking: bool | None = None,
    bos: bool | None = None,
    tell: Tell = lambda sentence: None,
) -> SavedModel:
    """Write the model into a new folder, with a change in its weights and a model card, and check it.

    Weights act at every position. A change that they cannot hold is refused, with the nearest one that they can.
    The result has the `folder`, the `error` of its logits, the card's `report`, and the `code` that loads it.

    Arguments:
        out: A new or empty folder.
        model: A hub id, a folder, or what `load_model` gave. Side effects are measured in its precision. The weights
            that are saved are always the checkpoint's own.
        zero: The heads, neurons and MLPs to zero, and the directions to remove, such as "24.2,n30.17,d:glad".
        add: The directions to add, such as {"d:glad": 2}. A bias adds them at a text's first token too.
        set: The name of a saved set, whose own change is saved.
        scale: Multiply the units of `zero` by this, and not by 0.
        ablation: With "mean", the units of `zero` take one mean, over unrelated sentences.
        run: A run, its id or its run.zip. If nothing else names a change, the one that it tested is saved. The card
            quotes it only if it tested this very change on this model.
        chat: Whether the related prompts and the card's code use the chat template. By default they do as the run
            did, and with no run they do not.
        tell: A function that is given each step, as a sentence.
    """
    named = ModelSpec(str(model)) if isinstance(model, str | Path) else model
    held = None if isinstance(named, ModelSpec) else load_model(named)
    info, store = held.info if held else loading.describe(named), Store()
    checkpoint.source_of(info)
    if ablation not in ("zero", "mean") or (ablation == "mean" and scale):
        raise LesionError(
            "Units in a saved model are zeroed, scaled or given their mean. Choose one of those."
        )
    stored = run if isinstance(run, Run | None) else archive.opened(run, store)
    spelt_out = bool(zero or add)
    asked = asked_change(store, info, zero, add, set, None if spelt_out or set else stored, scale)
    if (change := asked.change).does_nothing:
        raise LesionError(
            f"This changes nothing. Name units to zero ({keyword('zero')}), a direction to add ({keyword('add')}), "
            f"or a saved set ({keyword('set')})."
        )
    if spelt_out:
        change = holding.at_first_token(replace(change, action="mean") if ablation == "mean" else change)
    else:
        holding.require_held(Layout(info), change)
        if ablation == "mean":
            raise LesionError(
                f"A saved set or a run says how its units are changed. To give them a mean instead, name them with "
                f"{keyword('zero')}."
            )
    if asked.note:
        tell(asked.note)
    given = {"chat": chat, "system": system, "prefill": prefill, "thinking": thinking, "bos": bos}
    follows = stored is not None and made_with(stored.record, info.identity) and chat is not False
    framing = from_record(stored.record).framing if stored is not None and follows else {}
    texts = {"side_text": side_text, "related": related}
    inputs.read_side_texts(texts)

    def load() -> Model:
        if held is None:
            tell(loading.announcement(info))
        return held or load_checked(info, store)

    return save_change(
        Path(out).expanduser(),
        info,
        load,
        change,
        store,
        run=stored,
        framing=framing | {name: value for name, value in given.items() if value is not None},
        tell=tell,
        **texts,
    )
