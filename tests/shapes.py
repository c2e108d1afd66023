"""Checks tensors' shapes against their annotations, in the packages that compute with them."""

import jaxtyping
from beartype import beartype

_jaxtyped = jaxtyping.jaxtyped


def _checked(function):
    annotations = getattr(function, "__annotations__", {})
    shaped = {name: hint for name, hint in annotations.items() if "jaxtyping" in repr(hint)}
    if not shaped or isinstance(function, type):
        return function
    function.__annotations__ = shaped
    return _jaxtyped(function, typechecker=beartype)


# The hook would wrap every function, which nearly doubles the time of the tests.
jaxtyping.jaxtyped = lambda typechecker: _checked
jaxtyping.install_import_hook(["lesion.core.engine", "lesion.core.loading", "lesion.core.methods"], None)
