"""Finding a model's files, and saying why that failed. A token, if any, stays with huggingface_hub.

The cache is always read first, and transformers is only ever given a folder. So a downloaded model makes no
request, and keeps its commit when the hub has a newer one.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download, metadata_load, try_to_load_from_cache

from lesion.core.errors import LesionError, first_line
from lesion.core.model import folders
from lesion.core.model.formats import GGUF, Format, format_of
from lesion.core.model.spec import DEFAULT_MODEL, IN_MEMORY, MOVED, local_folder

_CONFIG, _ADAPTER_CONFIG = "config.json", "adapter_config.json"
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_VOCABULARIES = ("vocab.json", "tokenizer.model", "tokenizer.json")
_TOKENIZER = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    *_VOCABULARIES,
)
_GENERATION_CONFIG = "generation_config.json"
_CARD = "README.md"
_ONE_GGUF = "To study a GGUF file, put it on this machine and give its path."
_EXACT = "[0-9a-f]{40}"
#: How the revision ends of an adapter on an embedding that is tied to the unembedding, or the other way round.
#: Results that are stored without it are of a model with the adapter on both.
_UNTIED = "+untied"
#: What the families call their embedding and their unembedding.
_ENDS = (
    *("model.embed_tokens", "model.language_model.embed_tokens", "language_model.model.embed_tokens"),
    *("transformer.wte", "gpt_neox.embed_in", "lm_head", "language_model.lm_head", "embed_out"),
)


def _wait(headers: Any) -> str:
    """Return in words how long the hub asks us to wait, when it limits requests. Either of two headers says so."""
    found = re.search(r"\bt=(\d+)", headers.get("ratelimit", ""))
    seconds = found[1] if found else headers.get("retry-after", "")
    return f"{seconds} seconds" if seconds.isdigit() else "a few minutes"


def _explain(name: str, error: BaseException, state: str) -> str:
    causes = []
    cause: BaseException | None = error
    while cause is not None and cause not in causes:
        causes.append(cause)
        cause = cause.__cause__

    def because(*kinds: type) -> bool:
        return any(isinstance(cause, kinds) for cause in causes)

    responses = [response for cause in causes if (response := getattr(cause, "response", None)) is not None]
    headers = {response.status_code: response.headers for response in responses}
    if 429 in headers:
        return (
            f"{name} {state}, and the hub is limiting this machine's requests (429). Wait "
            f"{_wait(headers[429])} and try again; `hf auth login` raises the limit."
        )
    if because(errors.GatedRepoError):
        return (
            f"{name} is gated. Accept its terms at https://huggingface.co/{name}, run `hf auth login` in a "
            "terminal, and try again."
        )
    if because(errors.RevisionNotFoundError):
        return (
            f"{name} has no such revision on the hub. Check its branches and tags, or leave the revision out."
        )
    if because(errors.HFValidationError):
        return f"{name} is neither a folder nor a hub id. Check the path, or give an id like {DEFAULT_MODEL}."
    if because(errors.RepositoryNotFoundError) or headers.keys() & {401, 403, 404}:
        return (
            f"The hub has no model {name} that you may read. Check its spelling; if it is private or gated, "
            "ask for access on its page and run `hf auth login`."
        )
    if headers:
        return f"{name} {state}, and the hub answers with an error ({max(headers)}). Try again later."
    in_transport = any(type(cause).__module__.startswith("httpx") for cause in causes)
    if in_transport or because(errors.LocalEntryNotFoundError, errors.OfflineModeIsEnabled, ConnectionError):
        return (
            f"{name} {state}, and the hub cannot be reached. Connect to the network and try again, or give a "
            "folder that holds the model."
        )
    return (
        f"{name} could not be loaded: {first_line(error)}. Check that its files are whole and that there "
        f"is room on the disk, or try {DEFAULT_MODEL}."
    )


@contextmanager
def explained(name: str, state: str = "is not downloaded") -> Iterator[None]:
    """Raise any error in reading a checkpoint as a `LesionError` that gives the cause and a remedy."""
    try:
        yield
    except LesionError:
        raise
    except Exception as error:
        raise LesionError(_explain(name, error, state)) from error


def _download(name: str, filename: str, revision: str | None) -> str | None:
    """A file's path, or `None` if the model has no such file."""
    try:
        return str(hf_hub_download(name, filename, revision=revision))
    except errors.EntryNotFoundError as error:
        # A mirror answers a bare 404, which the library takes for a broken connection.
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if response is None or response.status_code != 404:
            raise
        return None


def _read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text(encoding="utf-8"))


def _base_model(card: Path) -> str | None:
    """Return the one model that a card names as its base."""
    with suppress(Exception):  # a stranger's card can hold anything
        base = (metadata_load(card) or {})["base_model"]
        (name,) = [base] if isinstance(base, str) else base
        return name if is_id(name) else None
    return None


def _instead(original: str | None) -> str:
    named = f"the original model, {original}" if original else "the model that it was made from"
    return f"Choose {named}, which Lesion can store in 8bit or 4bit."


@dataclass(frozen=True)
class Source:
    """One revision of a model or an adapter, and the folder that holds as much of it as is here."""

    name: str
    folder: Path
    commit: str | None = None  # on the hub; a folder has none
    gguf: str | None = None  # the file in the folder that is the whole model, if it is a GGUF file

    @cached_property
    def revision(self) -> str:
        """The commit, or a digest of the folder's files, for which its weights may have to be read."""
        return self.commit or folders.folder_revision(self.path)

    @property
    def is_adapter(self) -> bool:
        return not self.gguf and not (self.folder / _CONFIG).is_file()

    @property
    def path(self) -> Path:
        return self.folder / self.gguf if self.gguf else self.folder

    @property
    def config(self) -> dict[str, Any]:
        """The content of its configuration file. A GGUF file has none, and only transformers reads its header."""
        return {} if self.gguf else _read(self.folder / (_ADAPTER_CONFIG if self.is_adapter else _CONFIG))

    @property
    def format(self) -> Format | None:
        """The format in which it is published quantised, if it is."""
        return GGUF if self.gguf else format_of(self.config)

    @property
    def is_quantised(self) -> bool:
        return self.format is not None

    def original(self) -> str | None:
        """Return the model of which this is a quantised or converted copy, if its card or configuration says."""
        with suppress(LesionError), explained(self.name):
            if not self.gguf and self._obtain(_CARD) and (found := _base_model(self.folder / _CARD)):
                return found
        stated = str(self.config.get("_name_or_path", ""))
        return stated if "/" in stated and is_id(stated) and stated != self.name else None

    def instead(self) -> str:
        """Return the sentence that sends the user from this copy to the model that it was made of."""
        return _instead(self.original())

    def require_readable(self) -> None:
        if self.format and not self.format.reader:
            raise LesionError(
                f"{self.name} is published in {self.format.label}, which Lesion cannot turn back into plain "
                f"weights. {self.instead()}"
            )

    @property
    def has_tokenizer(self) -> bool:
        return bool(self.gguf) or any((self.folder / name).is_file() for name in _VOCABULARIES)

    @property
    def is_downloaded(self) -> bool:
        """Whether all of the weights are here. An index of shards does not mean that they are."""
        return bool(self.weight_files()) and not self._lacking()

    def weight_files(self) -> list[str]:
        """Return the names of the files of weights. The list is empty until the one file, or their index, is here."""
        if self.gguf:
            return [self.gguf]
        for name in _ADAPTER_WEIGHTS if self.is_adapter else _WEIGHTS:
            if (path := self.folder / name).is_file():
                return sorted(set(_read(path)["weight_map"].values())) if path.suffix == ".json" else [name]
        return []

    def _lacking(self) -> list[str]:
        return [name for name in self.weight_files() if not (self.folder / name).is_file()]

    def _obtain(self, filename: str) -> bool:
        """Download a file unless it is here. Returns whether there is one."""
        path = self.folder / filename
        if path.is_file() or local_folder(self.name):
            return path.is_file()
        # The cache also remembers which files a commit does not have.
        if try_to_load_from_cache(self.name, filename, revision=self.revision) is None:
            _download(self.name, filename, self.revision)
        return path.is_file()

    def fetch(self, filename: str) -> Path:
        if not self._obtain(filename):
            raise LesionError(f"{self.name} has no {filename}. Copy or download the whole model again.")
        return self.folder / filename

    def fetch_tokenizer(self) -> None:
        if self.is_downloaded and (self.has_tokenizer or self.is_adapter):
            return
        with explained(self.name, "lacks its tokenizer here" if self.is_downloaded else "is not downloaded"):
            for name in _TOKENIZER:
                self._obtain(name)

    def generation_endings(self) -> Any:
        """The `eos_token_id` at which transformers' `generate` stops, if the model has a file that gives one."""
        if not self.is_downloaded:
            self._obtain(_GENERATION_CONFIG)
        if self.gguf or not (path := self.folder / _GENERATION_CONFIG).is_file():
            return None
        try:
            return _read(path).get("eos_token_id")
        except (ValueError, AttributeError) as error:
            raise LesionError(
                f"The {_GENERATION_CONFIG} of {self.name} is damaged ({first_line(error)}). Mend or remove it."
            ) from error

    def fetch_weights(self) -> None:
        names = _ADAPTER_WEIGHTS if self.is_adapter else _WEIGHTS
        with explained(self.name):
            if not self.weight_files() and not any(map(self._obtain, names)):
                raise LesionError(
                    f"{self.name} has no weights that transformers can read ({names[0]}). {self.instead()} {_ONE_GGUF}"
                )
            count, lacking = len(self.weight_files()), self._lacking()
        for done, name in enumerate(lacking, start=count - len(lacking)):
            with explained(self.name, f"is only partly downloaded ({done} of {count} files of weights)"):
                self.fetch(name)


def _in_folder(folder: Path, revision: str | None) -> Source:
    if folder.is_dir() and not any((folder / name).is_file() for name in (_CONFIG, _ADAPTER_CONFIG)):
        remedy = _ONE_GGUF if any(folder.glob("*.gguf")) else "Choose one written by save_pretrained."
        raise LesionError(f"The folder {folder} has no {_CONFIG}. {remedy}")
    if revision and not re.fullmatch(_EXACT, revision):
        raise LesionError(
            f"{folder} is a folder, and only a model on the hub has revisions such as {revision!r}. Give the "
            "folder of that checkpoint, and leave the revision out."
        )
    source = (
        Source(str(folder), folder)
        if folder.is_dir()
        else Source(str(folder), folder.parent, gguf=folder.name)
    )
    if revision and revision not in folders.earlier_revisions(folder) and revision != source.revision:
        raise LesionError(f"The files in {folder} have changed since this run was made. Run the study again.")
    return source


def _in_cache(name: str, revision: str | None) -> Source | None:
    """Return what the hub's cache has of a model, under its id or an old one. A whole download comes first."""
    ids = [name, *(old for old, new in MOVED.items() if new == name)]
    found = [
        Source(spelling, Path(path).parent, Path(path).parent.name)
        for spelling in ids
        for file in (_CONFIG, _ADAPTER_CONFIG)
        if isinstance(path := try_to_load_from_cache(spelling, file, revision=revision), str)
    ]
    return max(found, key=lambda source: source.is_downloaded, default=None)


def is_id(name: str) -> bool:
    """Return whether a name has the form of an id on the hub, and is no folder."""
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)) and not local_folder(name)


def downloaded_commit(name: str) -> str | None:
    """Return the commit at which the hub's cache has a model's main branch, if it has it."""
    with suppress(LesionError), explained(name):
        return source.commit if (source := _in_cache(name, None)) else None
    return None


def _locate(name: str, revision: str | None, download: bool) -> Source | None:
    if folder := local_folder(name):
        return _in_folder(folder, revision)
    name = MOVED.get(name.casefold(), name)
    if (cached := _in_cache(name, revision)) or not download:
        return cached
    path = _download(name, _CONFIG, revision)
    try:
        path = path or hf_hub_download(name, _ADAPTER_CONFIG, revision=revision)
    except errors.RemoteEntryNotFoundError as error:
        card = _download(name, _CARD, revision)
        raise LesionError(
            f"{name} has no {_CONFIG}, so it is no transformers checkpoint. "
            f"{_instead(_base_model(Path(card)) if card else None)} {_ONE_GGUF}"
        ) from error
    return Source(name, Path(path).parent, Path(path).parent.name)


def locate(name: str, revision: str | None, download: bool = True) -> list[Source]:
    """Return a model's source, or an adapter's followed by its base model's. Only configurations are downloaded.

    Without `download`, the list is empty unless those configurations are already here.
    """
    if revision and revision.startswith(IN_MEMORY):
        raise LesionError(
            "This run used a model held in Python's memory, which cannot be loaded by name. Go on there."
        )
    both = re.fullmatch(rf"({_EXACT})\+({_EXACT})", (revision or "").removesuffix(_UNTIED))
    with explained(name, f"is not downloaded at revision {revision}" if revision else "is not downloaded"):
        source = _locate(name, both[1] if both else revision, download)
        if source is None or not source.is_adapter:
            return [source] if source else []
        config = source.config
    if not (base_name := config.get("base_model_name_or_path")):
        raise LesionError(
            f"{name} names no base model. Set base_model_name_or_path in its {_ADAPTER_CONFIG}."
        )
    try:
        with explained(base_name):
            base = _locate(base_name, both[2] if both else config.get("revision"), download)
        if base and base.is_adapter:
            raise LesionError("That is an adapter too. Merge it into its own base model first.")
    except LesionError as error:
        raise LesionError(f"{name} is an adapter on {base_name}. {error}") from error
    return [source, base] if base else []


def _adapts_a_tied_end(sources: list[Source]) -> bool:
    """Whether there is an adapter on the embedding or the unembedding, of a model that may tie the two."""
    if len(sources) < 2 or sources[1].config.get("tie_word_embeddings") is False:
        return False
    config = sources[0].config
    targets = config.get("target_modules") or []
    if isinstance(targets, str):
        return any(re.fullmatch(targets, end) for end in _ENDS)
    targets = [*targets, *(name.removesuffix(".weight") for name in config.get("target_parameters") or [])]
    return any(f".{end}".endswith(f".{target}") for end in _ENDS for target in targets)


def _ending(sources: list[Source]) -> str:
    return _UNTIED if _adapts_a_tied_end(sources) else ""


def revision_of(sources: list[Source]) -> str:
    """Return the revision with which `locate` finds exactly these files again."""
    return "+".join(source.revision for source in sources) + _ending(sources)


def folders_have(name: str, revision: str, since: datetime | None = None) -> bool:
    """Return whether the folders of a model, and of any adapter's base, are known to have this revision.

    It is false for a model that is in no folder. `since` is as in `folders.has_revision`.
    """
    with suppress(LesionError), explained(name):
        sources, parts = locate(name, None, download=False), revision.removesuffix(_UNTIED).split("+")
        if len(parts) != len(sources) or "+".join(parts) + _ending(sources) != revision:
            return False
        return not all(source.commit for source in sources) and all(
            part == source.commit if source.commit else folders.has_revision(source.path, part, since)
            for source, part in zip(sources, parts, strict=True)
        )
    return False
