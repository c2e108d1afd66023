"""A view as the query of a URL, and back."""

from collections.abc import Mapping
from typing import Any

from lesion.core.errors import LesionError
from lesion.ui.state import changing, fields
from lesion.ui.state.view import View

KEYS = {name: field.default for name, field in View.model_fields.items() if not field.exclude}


def _text(given: Any) -> str:
    if isinstance(given, frozenset):
        return ",".join(map(str, sorted(given)))
    if type(given) is tuple:
        return ",".join(given)
    return str(int(given) if isinstance(given, bool) else given)


def write(view: View) -> dict[str, str]:
    """Return the query of a URL, with each field that is not at its default."""
    query = {key: _text(given) for key, default in KEYS.items() if (given := getattr(view, key)) != default}
    query |= {key: _text(given) for key, given in changing.as_keys(view).items()}
    return query | {name: fields.OPTIONS[name].text(given) for name, given in sorted(view.settings.items())}


def value(key: str, text: str) -> Any:
    """One field of the view. Raises `ValueError` or `LesionError` if the text cannot be one."""
    return getattr(View.model_validate({key: text}), key)


def read(query: Mapping[str, str]) -> tuple[View, list[str]]:
    """The view, and each `key=value` that was ignored."""
    chosen, settings, change = {}, {}, {}
    for key, text in query.items():
        try:
            if key in KEYS:
                chosen[key] = value(key, text)
            elif key in changing.Keys.model_fields:
                changing.check_key(key, text)
                change[key] = text
            elif key in fields.OPTIONS:
                settings[key] = fields.OPTIONS[key].parse(text)
        except (ValueError, LesionError):
            continue
    view = View().replace(**chosen)
    settings = fields.usable(view.size, settings)
    ignored = [
        f"{key}={text}"[:80] for key, text in query.items() if key not in {*chosen, *settings, *change}
    ]
    return changing.from_keys(view.replace(settings=settings), change), ignored
