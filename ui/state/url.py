"""A view as the query of a URL, and back."""

from collections.abc import Mapping
from typing import Any

from lesion.core.errors import LesionError
from lesion.ui.state import changing, fields, kept, resources
from lesion.ui.state.view import View

KEYS = {name: field.default for name, field in View.model_fields.items() if not field.exclude}
#: A longer value is kept in the store, since a server refuses a URL of some thousands of characters.
_LONGEST = 600
#: These begin the keys whose values are digests: of an upload, and of the long value of another key.
_FILE, _KEPT = "file-", "kept-"
_ELSEWHERE = (
    "This store does not have a file or a long text that the link names. Those stay on the machine where they were "
    "given, so give them again here."
)


def _text(given: Any) -> str:
    if isinstance(given, frozenset):
        return ",".join(map(str, sorted(given)))
    if type(given) is tuple:
        return ",".join(given)
    return str(int(given) if isinstance(given, bool) else given)


def _spelt(view: View) -> dict[str, str | bytes]:
    """Return each field that is not at its default. Bytes stand for themselves in the store."""
    query = {key: _text(given) for key, default in KEYS.items() if (given := getattr(view, key)) != default}
    query |= {key: _text(given) for key, given in changing.as_keys(view).items()}
    query |= {name: fields.OPTIONS[name].text(given) for name, given in sorted(view.settings.items())}
    spelt: dict[str, str | bytes] = {key: text for key, text in query.items() if len(text) <= _LONGEST}
    spelt |= {_KEPT + key: text.encode(errors="replace") for key, text in query.items() if key not in spelt}
    return spelt | {_FILE + slot: kept.described(upload) for slot, upload in sorted(view.uploads.items())}


def write(view: View) -> dict[str, str]:
    """Return the query of a view's URL. `keep` stores what it names by digest."""
    return {
        key: kept.digest(given) if isinstance(given, bytes) else given for key, given in _spelt(view).items()
    }


def keep(view: View) -> None:
    for data in (*(upload.data for upload in view.uploads.values()), *_spelt(view).values()):
        if isinstance(data, bytes):
            kept.keep(resources.store(), data)


def value(key: str, text: str) -> Any:
    """One field of the view. Raises `ValueError` or `LesionError` if the text cannot be one."""
    return getattr(View.model_validate({key: text}), key)


def read(query: Mapping[str, str]) -> tuple[View, list[str]]:
    """Return the view, and sentences on whatever was ignored."""
    texts, uploads, said = {}, {}, []
    for key, text in query.items():
        try:
            if key.startswith(_FILE):
                uploads[key.removeprefix(_FILE)] = kept.upload(resources.store(), text)
            elif key.startswith(_KEPT):
                texts[key.removeprefix(_KEPT)] = kept.read(resources.store(), text).decode()
            else:
                texts[key] = text
        except (ValueError, OSError):
            said = [_ELSEWHERE]

    chosen, settings, change = {}, {}, {}
    for key, text in texts.items():
        try:
            if key in KEYS:
                chosen[key] = value(key, text)
            elif key in changing.URL_KEYS:
                changing.check_key(key, text)
                change[key] = text
            elif key in fields.OPTIONS:
                settings[key] = fields.OPTIONS[key].parse(text)
        except (ValueError, LesionError):
            continue
    view = View().replace(**chosen, uploads=uploads)
    settings = fields.usable(view.size, settings)
    # These are quoted as the link has them, so that whoever typed it can mend it.
    if ignored := [f"{key}={texts[key]}"[:80] for key in texts if key not in {*chosen, *settings, *change}]:
        said.append(f"The link's {', '.join(ignored[:12])} could not be used, and was ignored.")
    return changing.from_keys(view.replace(settings=settings), change), said
