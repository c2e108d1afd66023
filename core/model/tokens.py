"""Text to token ids, and token ids to bytes and labels."""

import copy
import json
import re
from collections.abc import Iterable
from functools import cached_property
from itertools import accumulate
from typing import Any

from tokenizers import Tokenizer

from lesion.core.errors import LesionError, keyword
from lesion.core.model.chat import ChatTemplate, Turns
from lesion.core.seeds import digest

Ids = tuple[int, ...]

#: The longest text that is tokenised. One of many megabytes can take the tokenizer, and the process, down.
MAX_TEXT = 1_000_000

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
_VISIBLE = str.maketrans({" ": "␣", "\n": "↵", "\t": "⇥", "\r": "␍", "\xa0": "⍽"})


def _byte_of_character() -> dict[str, int]:
    """Byte-level vocabularies spell printable bytes as themselves, and the others from U+0100 on."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + n): byte for n, byte in enumerate(others)}


_BYTE_OF = _byte_of_character()


def shown(text: str) -> str:
    """Return a token's text with its white space made visible."""
    return text.translate(_VISIBLE)


def _require_short(text: str) -> None:
    if len(text) > MAX_TEXT:
        raise LesionError(
            f"The text has {len(text):,} characters, and Lesion reads at most {MAX_TEXT:,}. Shorten it."
        )


class Tokens:
    """A model's tokenizer, and one way to make a prompt of a text (see `framed`). Threads may share it."""

    def __init__(
        self,
        backend: Any,
        template: ChatTemplate | None = None,
        endings: Iterable[int] = (),
        bos: int | None = None,
    ) -> None:
        """`bos` is the tokenizer's BOS token, whether or not it adds it."""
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
        #: The BOS token, or what the tokenizer opens every text with. It is empty if there is neither.
        self.bos: Ids = self._usual_opening or (() if bos is None else (bos,))
        #: What `encode` puts before every text, such as BOS.
        self.opening = self._usual_opening
        self.chat = self._thinking = False
        #: The start of the assistant's reply, with which every prompt ends.
        self.prefill = ""
        self._earlier: Turns = ()
        self._unwanted: Ids = ()
        self._views: dict[tuple[bool, str, bool | None, str, bool], Tokens] = {
            (False, "", None, "", False): self
        }

    @property
    def has_template(self) -> bool:
        return self._template is not None

    @property
    def has_bos(self) -> bool:
        """Whether a prompt in this view begins with BOS."""
        bos = self._written_bos(self.chat) or self.bos
        return bool(bos) and self.encode_prompt("Hello")[: len(bos)] == bos

    def framed(
        self,
        chat: bool = False,
        system: str | None = None,
        bos: bool | None = None,
        prefill: str | None = None,
        thinking: bool = False,
    ) -> "Tokens":
        """Return a view of the same vocabulary that makes prompts with these choices, and not with this view's.

        With `chat`, `prompt` applies the template, and ends with `prefill`, the start of the reply. With
        `bos=None` a prompt has BOS if the tokenizer or the template gives it one. With `True` it always has.
        With `False`, `encode` neither adds one nor keeps one that the text begins with.
        """
        key = (chat, system or "", bos, prefill or "", thinking)
        if key not in self._views:
            view = copy.copy(self)
            view.chat, view.prefill, view._thinking = chat, prefill or "", thinking
            view._earlier = (("system", system),) if system else ()
            view.opening = self.bos if bos else self._usual_opening if bos is None and not chat else ()
            view._unwanted = self._written_bos(chat) if bos is False else ()
            if bos and not self.bos:
                raise LesionError(
                    f"This model's tokenizer has no BOS token to add. Leave out {keyword('bos')}. To keep a word out "
                    "of the first position, begin every prompt with the same other word."
                )
            view._require_framing()
            self._views[key] = view
        return self._views[key]

    def within(self, earlier: Turns, reply_start: str) -> "Tokens":
        """Return this view with the earlier turns of one prompt's chat, and its own prefill if it has one."""
        if not earlier and not reply_start:
            return self
        if self._earlier and any(role == "system" for role, _ in earlier):
            raise LesionError(f"it has a system message of its own; leave out {keyword('system')}")
        view = copy.copy(self)
        view._earlier, view.prefill = self._earlier + earlier, reply_start or self.prefill
        return view

    def _written_bos(self, chat: bool) -> Ids:
        """Return the BOS token that the template or the tokenizer adds by default."""
        if chat and self._template and self._template.bos is not None:
            return (self._template.bos,)
        return self._usual_opening

    def _require_framing(self) -> None:
        chat, system, prefill, thinking = map(keyword, ("chat", "system", "prefill", "thinking"))
        if self._earlier and not self.chat:
            raise LesionError(f"A system message belongs to a chat. Turn on {chat}, or leave out {system}.")
        if self.prefill and not self.chat:
            raise LesionError(
                f"A prefill is the start of the reply in a chat. Turn on {chat}, or end the prompt with that text."
            )
        if self.chat and not self.has_template:
            raise LesionError(
                f"This model's tokenizer has no chat template. Turn off {chat}, or choose a chat model, such "
                "as HuggingFaceTB/SmolLM2-135M-Instruct."
            )
        if self._thinking and not (self.chat and self._template and self._template.can_think):
            raise LesionError(
                "Thinking belongs to a chat with a model whose template has thoughts, such as Qwen3's. Turn on "
                f"{chat}, or turn off {thinking}."
            )
        if self._thinking and self.prefill:
            raise LesionError(
                f"A prefill begins the answer, which leaves no room to think. Leave out {prefill} or {thinking}."
            )
        self.prompt("Hello")  # a template that fails does so here

    def prompt(self, text: str) -> str:
        """What the model reads for the user's `text`: in a chat the whole template, else the text itself."""
        _require_short(text)
        if not (self.chat and self._template):
            return text
        if mark := self._template.mark_in(text):
            raise LesionError(
                f"The text is in the model's chat template already, as it holds {mark!r}, and would be wrapped "
                f"again. Turn off {keyword('chat')}, or give only the user's message."
            )
        return self._template.prompt(text, self._earlier, self.prefill, self._thinking)

    def before_answer(self, text: str) -> str:
        """The running text that an answer continues: the user's `text`, or in a chat the start of the reply."""
        return self.prefill if self.chat else text

    def as_answer(self, text: str) -> str:
        """Return an answer's text as it follows a prompt. The template may put a space before a reply, or trim it."""
        starts_reply = self.chat and text and not (self.prefill or self._thinking)
        return self._template.as_reply(text) if starts_reply and self._template else text

    def encode_prompt(self, text: str) -> Ids:
        return self.encode(self.prompt(text))

    def encode(self, text: str) -> Ids:
        """The ids of a text as it stands: no template is applied."""
        return self.encode_with_ends(text)[0]

    def encode_with_ends(self, text: str) -> tuple[Ids, Ids]:
        """Return a text's ids, and the character at which each token ends.

        The ids begin with `opening`, which is not repeated if the text has it. No EOS token is added.
        """
        _require_short(text)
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
        return shown(self.text(token))

    def labels(self, ids: Ids) -> list[str]:
        """Labels for the tokens of one text, in order. The second of a character's three pieces is `雪(2/3)`."""
        pieces = [self.piece(token) for token in ids]
        owners = [position for position, piece in enumerate(pieces) for _ in piece]
        characters = b"".join(pieces).decode(errors="surrogateescape")
        spellings = [character.encode(errors="surrogateescape") for character in characters]
        labels = [""] * len(ids)
        for spelling, end in zip(spellings, accumulate(map(len, spellings)), strict=True):
            text = shown(spelling.decode(errors="backslashreplace"))
            sharing = sorted(set(owners[end - len(spelling) : end]))
            for part, position in enumerate(sharing, start=1):
                labels[position] += text if len(sharing) == 1 else f"{text}({part}/{len(sharing)})"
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
        """A digest of the vocabulary. It leaves out added tokens, so a chat model has that of its base model."""
        return digest(sorted(self.by_piece.items()), self._usual_opening)
