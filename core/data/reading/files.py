"""The first step of reading: a file's bytes, its format and, if it is text, that text."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from lesion.core.data.reading.decoding import MAX_BYTES, decode, too_large, unfenced
from lesion.core.data.reading.rows import Rows
from lesion.core.errors import LesionError, keyword

OTHER_ENCODING = f"To read the file in another encoding: {keyword('encoding', 'NAME')}."


class File(NamedTuple):
    format: Literal["text", "workbook", "parquet"]
    data: bytes
    text: str = ""
    encoding: str = "utf-8"


def read_bytes(path: Path | str, limit: int = MAX_BYTES) -> bytes:
    """Return a file's bytes. A file over the limit is refused without being read to its end."""
    try:
        with Path(path).expanduser().open("rb") as file:
            return file.read(limit + 1)
    except (OSError, ValueError, RuntimeError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise LesionError(f"Could not read {path}: {reason}. Check the path.") from error


def opened(data: bytes, encoding: str | None = None) -> File:
    """Return a file with its format, which is known by its content and not by its name."""
    if len(data) > MAX_BYTES:
        raise too_large("bytes")
    if data.startswith(b"PK\x03\x04"):
        return File("workbook", data)
    if data.startswith(b"PAR1\x15"):
        return File("parquet", data)
    text, encoding = decode(data, encoding)
    if "\x00" in text:
        raise LesionError(
            f"The file is not text in {encoding}. Save it as UTF-8 text, or as a Parquet or xlsx file."
        )
    return File("text", data, unfenced(text), encoding)


def encoding_note(text: str, encoding: str) -> str | None:
    """Return a sentence that names an encoding that is not Unicode, with a piece of the text to judge it by."""
    odd = None if encoding.casefold().startswith("utf") else re.search(r"[^\x00-\x7f]", text)
    if not odd:
        return None
    before = re.split(r"\W", text[max(0, odd.start() - 12) : odd.start()])[-1]
    after = re.split(r'[\n\t,;"]', text[odd.start() : odd.start() + 24])[0]
    return (
        f"The file is not Unicode, and was read as {encoding}, which gives {before + after!r}. If that is not "
        "what you typed, name the file's encoding."
    )


def with_encoding(found: Rows, text: str, encoding: str) -> Rows:
    note = encoding_note(text, encoding)
    return replace(found, encoding=encoding).noted(note, OTHER_ENCODING) if note else found
