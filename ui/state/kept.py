"""What a URL cannot hold: uploads, templates and long texts. The store keeps each, and the URL has its digest."""

import hashlib
import json
import re
from functools import lru_cache
from pathlib import Path

from pydantic import TypeAdapter

from lesion.core.runs.files import atomic, json_bytes, remove
from lesion.core.runs.store import Store
from lesion.ui.state.view import Upload


def _folder(store: Store) -> Path:
    return store.root / "uploads"


@lru_cache(maxsize=8)
def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def keep(store: Store, data: bytes) -> None:
    if not (path := _folder(store) / digest(data)).exists():
        with atomic(path) as draft:
            draft.write_bytes(data)


def read(store: Store, name: str) -> bytes:
    """Return what has this digest. Raise a `ValueError` if the store lacks it, or if it is damaged."""
    path = _folder(store) / name
    if (
        not re.fullmatch("[0-9a-f]{16}", name)
        or not path.is_file()
        or digest(data := path.read_bytes()) != name
    ):
        raise ValueError(name)
    return data


def described(upload: Upload) -> bytes:
    """Return an upload with the digest of its data in their place. A new way to read a file then stores no copy."""
    return json_bytes(upload._asdict() | {"data": digest(upload.data)})


def upload(store: Store, name: str) -> Upload:
    """Return the upload whose description has this digest."""
    found = TypeAdapter(Upload).validate_python(json.loads(read(store, name)))
    return found._replace(data=read(store, found.data.decode()))


def files(store: Store) -> list[Path]:
    return list(_folder(store).glob("[0-9a-f]" * 16))


def forget(store: Store) -> None:
    for path in files(store):
        remove(path)
