"""A property that is computed when it is first read."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, TypeVar

Owner = TypeVar("Owner")
T = TypeVar("T")


class once(Generic[Owner, T]):
    """``functools.cached_property`` without its lock, which costs time and which torch.compile cannot follow."""

    def __init__(self, compute: Callable[[Owner], T]) -> None:
        self.compute = compute
        self.name = compute.__name__
        self.__doc__ = compute.__doc__

    def __get__(self, owner: Owner, _: type | None = None) -> T:
        if owner is None:
            return self  # type: ignore[return-value]
        value = self.compute(owner)
        setattr(owner, self.name, value)
        return value
