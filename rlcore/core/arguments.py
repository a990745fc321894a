"""Constructor arguments: older spellings, misspellings, and signatures that show inherited options."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from rlcore.batch.errors import MissingEntryError, name_owner, nearest
from rlcore.functional.shapes import InputError

OLDER_SPELLINGS = {"entropy_coef": "entropy_coeff", "critic_coef": "critic_coeff"}
_KEYWORD = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def checked_constructor(cls: type) -> Callable[..., None]:
    """Return the class's ``__init__``, made to refuse an unknown argument with the nearest right name."""
    init = cls.__dict__["__init__"]
    signature = inspect.signature(init)
    is_open = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    if is_open and not cls.__module__.startswith("rlcore."):
        return init  # type: ignore[no-any-return]
    if is_open:  # In rlcore, **kwargs always means the parent's options.
        own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        parent = inspect.signature(super(cls, cls).__init__).parameters.values()  # type: ignore[arg-type]
        inherited = [p for p in parent if p.kind is p.KEYWORD_ONLY and p.name not in signature.parameters]
        signature = signature.replace(parameters=own + inherited)
    valid = [name for name, p in list(signature.parameters.items())[1:] if p.kind in _KEYWORD]

    @functools.wraps(init)
    def construct(self: Any, *args: Any, **kwargs: Any) -> None:
        owner = type(self).__name__
        for name in [name for name in kwargs if name not in valid]:
            newer = OLDER_SPELLINGS.get(name)
            if newer in valid and newer not in kwargs:
                kwargs[newer] = kwargs.pop(name)
            elif name in ("gamma", "lmbda") and hasattr(type(self), "make_value_estimator"):
                raise TypeError(f"{owner}: {name} belongs to the estimator. Call make_value_estimator({name}=...).")
            else:
                raise TypeError(f"{owner}: {name!r} is not an argument. {nearest(name, valid)}")
        try:
            init(self, *args, **kwargs)
        except (InputError, MissingEntryError) as error:
            name_owner(error, owner)
            raise

    construct.__signature__ = signature  # type: ignore[attr-defined]
    return construct
