"""An attribute that a held part keeps for its holder."""

from __future__ import annotations

from typing import Generic, Self, TypeVar, overload

Read = TypeVar("Read")
Written = TypeVar("Written")


class Forwarded(Generic[Read, Written]):
    """Reads and assigns the attribute of the same name on ``part``."""

    def __init__(self, part: str, doc: str) -> None:
        self._part = part
        self._name = ""
        self.__doc__ = doc

    def __set_name__(self, _: type, name: str) -> None:
        self._name = name

    @overload
    def __get__(self, owner: None, kind: type | None = None) -> Self: ...

    @overload
    def __get__(self, owner: object, kind: type | None = None) -> Read: ...

    def __get__(self, owner: object, kind: type | None = None) -> Read | Self:
        return self if owner is None else getattr(getattr(owner, self._part), self._name)

    def __set__(self, owner: object, value: Written) -> None:
        setattr(getattr(owner, self._part), self._name, value)
