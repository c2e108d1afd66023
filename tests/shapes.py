"""The checker for jaxtyping's import hook: only functions that annotate a tensor's shape are checked."""

from beartype import beartype


def checked(function):
    annotations = getattr(function, "__annotations__", {})
    shaped = {name: hint for name, hint in annotations.items() if "jaxtyping" in repr(hint)}
    if not shaped or isinstance(function, type):
        return function
    function.__annotations__ = shaped
    return beartype(function)
