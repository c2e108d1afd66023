"""From the bytes of a file to its text, and the limits on what is read."""

import re
from collections.abc import Iterator

import chardet

from lesion.core.errors import LesionError

MAX_BYTES = 100_000_000
MAX_UNPACKED = 3 * MAX_BYTES
MAX_ROWS = 200_000
MAX_COLUMNS = 1000
MAX_CELLS = 5_000_000
MAX_CHARACTERS = 131_072  # in one text, which is also the most that Python's csv module reads

#: The encodings that the app offers in the place of a wrong guess, with a label for each.
ENCODINGS = {
    "utf-8": "UTF-8",
    "utf-16": "UTF-16",
    "cp1252": "Windows-1252 (Western European)",
    "cp1250": "Windows-1250 (Central European)",
    "cp1251": "Windows-1251 (Cyrillic)",
    "cp1253": "Windows-1253 (Greek)",
    "cp1254": "Windows-1254 (Turkish)",
    "cp1255": "Windows-1255 (Hebrew)",
    "cp1256": "Windows-1256 (Arabic)",
    "cp1257": "Windows-1257 (Baltic)",
    "mac-roman": "MacRoman",
    "gb18030": "GB 18030 and GBK (Chinese)",
    "big5": "Big5 (Traditional Chinese)",
    "cp932": "Shift JIS (Japanese)",
    "cp949": "Windows-949 (Korean)",
}


def too_large(what: str) -> LesionError:
    return LesionError(
        f"The file has too many {what}. The limits are {MAX_BYTES // 10**6} MB, {MAX_ROWS:,} rows, "
        f"{MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells: cut it into smaller files."
    )


def too_long(length: int) -> str:
    return f"{length:,} characters long, and a text may have at most {MAX_CHARACTERS:,}; shorten it"


def decode(data: bytes, encoding: str | None = None) -> tuple[str, str]:
    """Return a file's text, with `\\n` for every line ending, and its encoding: the one given, or chardet's guess."""
    encoding = encoding or chardet.detect(data, max_bytes=len(data) + 1, prefer_superset=True)["encoding"]
    if not encoding:
        raise LesionError(
            "The file is not text, or is dense with control characters. Save it as CSV, TSV, JSON, JSON Lines, "
            "Parquet or xlsx; or, if it is one of those, name its encoding."
        )
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise LesionError(
            f"Line {line} is not {encoding} text. Save the file as UTF-8, or name the encoding that it has."
        ) from error
    except (LookupError, ValueError, TypeError) as error:
        raise LesionError(
            f"There is no text encoding {encoding!r}. Name one such as {', '.join(ENCODINGS)}."
        ) from error
    for ending in ("\r\r\n", "\r\n", "\r"):
        text = text.replace(ending, "\n")
    return text.removeprefix("\ufeff").rstrip("\x1a"), encoding


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield each line that is not blank, from its first character that is no space, with its number."""
    number, seen = 1, 0
    for line in re.finditer(r"\S.*", text):
        number += text.count("\n", seen, line.start())
        seen = line.start()
        yield number, line[0]


def unfenced(text: str) -> str:
    """Return a file's text without a Markdown code fence around the whole of it. Lines keep their numbers."""
    if not (opening := re.match(r"(\s*+)```\w*+ *\n", text)):
        return text
    body, _, last = text.rstrip().rpartition("\n")
    return f"{opening[1]}\n{body[opening.end() :]}" if last.strip() == "```" else text
