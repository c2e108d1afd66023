"""Text to token ids, and token ids to bytes and labels."""

import copy
import json
import re
from collections.abc import Iterable
from functools import cached_property
from itertools import accumulate
from typing import Any

from tokenizers import Tokenizer

from lesion.core.errors import LesionError
from lesion.core.model.chat import ChatTemplate
from lesion.core.seeds import digest

Ids = tuple[int, ...]

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
_VISIBLE = str.maketrans({" ": "␣", "\n": "↵", "\t": "⇥", "\r": "␍", "\xa0": "⍽"})


def _byte_of_character() -> dict[str, int]:
    """Byte-level vocabularies spell printable bytes as themselves, and the others from U+0100 on."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + n): byte for n, byte in enumerate(others)}


_BYTE_OF = _byte_of_character()


class Tokens:
    """A model's tokenizer, and one way to make a prompt of a text (see `framed`). Threads may share it."""

    def __init__(
        self, backend: Any, template: ChatTemplate | None = None, endings: Iterable[int] = ()
    ) -> None:
        description = backend.to_str()
        self._backend = Tokenizer.from_str(description)
        self._backend.no_padding()
        self._backend.no_truncation()
        self._byte_level = "ByteLevel" in json.dumps(json.loads(description)["decoder"])
        self._added = {i: token.content for i, token in self._backend.get_added_tokens_decoder().items()}
        probe = self._backend.encode("a")
        mask = probe.special_tokens_mask
        self._usual_opening: Ids = tuple(probe.ids[: mask.index(0)]) if 0 in mask else ()
        self._template, self._declared_endings = template, frozenset(endings)
        #: What `encode` puts before every text, such as BOS.
        self.opening = self._usual_opening
        self.chat = False
        self._system: str | None = None
        self._unwanted: Ids = ()
        self._views: dict[tuple[bool, str | None, bool], Tokens] = {(False, None, True): self}

    @property
    def has_template(self) -> bool:
        return self._template is not None

    def framed(self, chat: bool = False, system: str | None = None, bos: bool = True) -> "Tokens":
        """The same vocabulary under these choices, whatever this view's own are.

        With `chat`, `prompt` applies the template, which writes any BOS itself. Without `bos`, `encode`
        neither adds one nor keeps one that the text begins with.
        """
        key = (chat, system or None, bos)
        if key not in self._views:
            view = copy.copy(self)
            view.chat, view._system = chat, system
            view.opening = self._usual_opening if bos and not chat else ()
            view._unwanted = () if bos else self._bos(chat)
            view._require_framing()
            self._views[key] = view
        return self._views[key]

    def _bos(self, chat: bool) -> Ids:
        if chat and self._template and self._template.bos is not None:
            return (self._template.bos,)
        return self._usual_opening

    def _require_framing(self) -> None:
        if self._system and not self.chat:
            raise LesionError("A system message belongs to a chat. Add --chat, or leave out --system.")
        if self.chat and not self.has_template:
            raise LesionError(
                "This model's tokenizer has no chat template. Leave out --chat, or choose a chat model, such "
                "as HuggingFaceTB/SmolLM2-135M-Instruct."
            )
        greeting = self.prompt("Hello")
        if self._system and self._system.strip() not in greeting:
            raise LesionError(
                "This model's chat template drops system messages. Leave out --system, and begin each prompt "
                "with its text."
            )

    def prompt(self, text: str) -> str:
        """What the model reads for the user's `text`: in a chat the whole template, else the text itself."""
        return self._template.prompt(text, self._system) if self.chat and self._template else text

    def encode_prompt(self, text: str) -> Ids:
        return self.encode(self.prompt(text))

    def encode(self, text: str) -> Ids:
        """The ids of a text as it stands: no template is applied."""
        return self.encode_with_ends(text)[0]

    def encode_with_ends(self, text: str) -> tuple[Ids, Ids]:
        """The ids, with the opening once and no closing token, and the character at which each ends."""
        encoded = self._backend.encode(text, add_special_tokens=False)
        ids, ends = tuple(encoded.ids), tuple(end for _, end in encoded.offsets)
        if ids[: len(self._unwanted)] == self._unwanted:
            ids, ends = ids[len(self._unwanted) :], ends[len(self._unwanted) :]
        opening = () if ids[: len(self.opening)] == self.opening else self.opening
        return opening + ids, (0,) * len(opening) + ends

    @cached_property
    def endings(self) -> frozenset[int]:
        """The tokens that end a reply: the model's EOS tokens, and the one with which its template ends a turn."""
        closing = self._template.after_reply().strip() if self._template else ""
        first = self._backend.encode(closing, add_special_tokens=False).ids[:1]
        return self._declared_endings.union(filter(self.is_added, first))

    @property
    def size(self) -> int:
        """Ids below this have a text. A model's embedding may be padded beyond it."""
        return int(self._backend.get_vocab_size())

    def is_added(self, token: int) -> bool:
        """Whether a token is matched whole before any text is cut, as special tokens and users' own are."""
        return token in self._added

    def decode(self, ids: Ids) -> str:
        """The text that tokens spell, with � for an incomplete character."""
        return b"".join(map(self.piece, ids)).decode(errors="replace")

    def piece(self, token: int) -> bytes:
        """The bytes that a token stands for. They can be part of a character."""
        if token in self._added:
            content = str(self._added[token])
            return (content if self._byte_level else content.replace("▁", " ")).encode()
        spelling = self._backend.id_to_token(token)
        if spelling is None:  # embeddings are often padded past the vocabulary
            return f"<{token}>".encode()
        if self._byte_level:
            return b"".join(bytes([_BYTE_OF[c]]) if c in _BYTE_OF else c.encode() for c in spelling)
        if found := _FALLBACK_BYTE.fullmatch(spelling):
            return bytes.fromhex(found[1])
        return str(spelling).replace("▁", " ").encode()

    def text(self, token: int) -> str:
        """A token's text, with an incomplete character spelt as escaped bytes."""
        return self.piece(token).decode(errors="backslashreplace")

    def label(self, token: int) -> str:
        """A token's text with its white space made visible."""
        return self.text(token).translate(_VISIBLE)

    def labels(self, ids: Ids) -> list[str]:
        """Labels for the tokens of one text, in order. The second of a character's three pieces is `雪(2/3)`."""
        pieces = [self.piece(token) for token in ids]
        owners = [position for position, piece in enumerate(pieces) for _ in piece]
        characters = b"".join(pieces).decode(errors="surrogateescape")
        spellings = [character.encode(errors="surrogateescape") for character in characters]
        labels = [""] * len(ids)
        for spelling, end in zip(spellings, accumulate(map(len, spellings)), strict=True):
            shown = spelling.decode(errors="backslashreplace").translate(_VISIBLE)
            sharing = sorted(set(owners[end - len(spelling) : end]))
            for part, position in enumerate(sharing, start=1):
                labels[position] += shown if len(sharing) == 1 else f"{shown}({part}/{len(sharing)})"
        return labels

    def continues_word(self, token: int) -> bool:
        """Whether this token, put after a word, makes it another word."""
        first = self.piece(token).decode(errors="ignore")[:1]
        return token not in self._added and (first.isalnum() or first == "-")

    @cached_property
    def by_piece(self) -> dict[bytes, int]:
        """The ordinary token for each run of bytes. A fallback byte stands in only where none exists."""
        vocabulary = self._backend.get_vocab(with_added_tokens=False).items()
        fallbacks_first = sorted(vocabulary, key=lambda e: (not _FALLBACK_BYTE.fullmatch(e[0]), -e[1]))
        return {self.piece(token): token for _, token in fallbacks_first if token not in self._added}

    @cached_property
    def fingerprint(self) -> str:
        """Equal for models that share a vocabulary, whatever chat tokens they add, and in every view."""
        return digest(sorted(self.by_piece.items()), self._usual_opening)
