"""Constructor arguments: misspellings, and the options that a class inherits."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from inspect import Parameter

from rlcore.batch.errors import MissingEntryError, name_owner, nearest
from rlcore.compat.members import OLDER_SPELLINGS
from rlcore.functional.shapes import InputError

_KEYWORD = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
# TorchRL refuses any value for these but None, which its own configs pass.
_RETIRED = ("gamma", "lmbda", "priority_key", "advantage_key", "value_target_key", "value_key")


def _full_signature(cls: type, init: Callable[..., None]) -> inspect.Signature | None:
    """Return the signature with the options that ``**options: Unpack[...]`` passes on; ``None`` if any may come."""
    signature = inspect.signature(init)
    rest = next((p for p in signature.parameters.values() if p.kind is p.VAR_KEYWORD), None)
    if rest is None:
        return signature
    named = re.fullmatch(r"Unpack\[(\w+)\]", str(rest.annotation))
    options = getattr(getattr(init, "__globals__", {}).get(named[1]), "__annotations__", None) if named else None
    parent = inspect.signature(vars(next(base for base in cls.__mro__[1:] if "__init__" in vars(base)))["__init__"])
    if options is None or not options.keys() <= parent.parameters.keys():
        return None
    inherited = [p.replace(kind=p.KEYWORD_ONLY) for name, p in parent.parameters.items() if name in options]
    return signature.replace(parameters=[p for p in signature.parameters.values() if p is not rest] + inherited)


def check_constructor(cls: type) -> None:
    """Make the class's own ``__init__`` refuse an unknown argument with the nearest right name."""
    init = vars(cls).get("__init__")
    signature = None if init is None else _full_signature(cls, init)
    if init is None or signature is None:
        return
    valid = [name for name, p in list(signature.parameters.items())[1:] if p.kind in _KEYWORD]

    @functools.wraps(init)
    def construct(self: object, *args: object, **kwargs: object) -> None:
        owner = type(self).__name__
        for name in [name for name in kwargs if name not in valid]:
            newer = OLDER_SPELLINGS.get(name)
            if newer in valid and newer not in kwargs:
                kwargs[newer] = kwargs.pop(name)
            elif name in _RETIRED and kwargs[name] is None:
                del kwargs[name]
            elif name in ("gamma", "lmbda") and hasattr(type(self), "make_value_estimator"):
                raise TypeError(f"{owner}: {name} belongs to the estimator. Call make_value_estimator({name}=...).")
            else:
                raise TypeError(f"{owner}: {name!r} is not an argument. {nearest(name, valid)}")
        try:
            init(self, *args, **kwargs)
        except (InputError, MissingEntryError) as error:
            name_owner(error, owner)
            raise

    vars(construct)["__signature__"] = signature
    type.__setattr__(cls, "__init__", construct)
