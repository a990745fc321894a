"""``in_keys`` and ``out_keys``: what a loss or an estimator says that it reads and returns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias, cast

from tensordict import TensorDictBase
from torch import Tensor

from rlcore.batch.errors import UnknownNameError, nearest
from rlcore.batch.keys import Key
from rlcore.core.forwarded import Forwarded

Listing = Callable[[], Sequence[Key]]
# What a call returns: outputs by name, those with data that is handed on, or after keywords their values alone.
Returned: TypeAlias = (
    TensorDictBase | Mapping[str, Tensor] | tuple[TensorDictBase, TensorDictBase] | Tensor | tuple[Tensor, ...]
)
_LISTS = ("in_keys", "out_keys")


def _forwarded(name: str, doc: str) -> Forwarded[list[Key], Sequence[Key] | None]:
    """Return a property, since tensordict deletes any other class attribute of these names to make a list of it."""
    made = property(
        lambda owner: getattr(owner.key_lists, name), lambda owner, keys: setattr(owner.key_lists, name, keys), doc=doc
    )
    return cast("Forwarded[list[Key], Sequence[Key] | None]", made)


IN_KEYS = _forwarded("in_keys", "The entries that are read.")
OUT_KEYS = _forwarded("out_keys", "The outputs, in a keyword call's order.")


def is_term_name(name: object) -> bool:
    """Say whether an output of this name is something to minimise."""
    return isinstance(name, str) and (name == "loss" or name.startswith("loss_"))


class KeyLists:
    """The lists that the owner works out, unless the user has assigned others or selected some outputs.

    Attributes:
        selected: the outputs to keep, or ``None`` for all.
        seen: the terms of the latest call, which stand in if the owner lists no outputs.
    """

    def __init__(self, owner: type, inputs: Listing, outputs: Listing) -> None:
        self._owner = owner.__name__
        self._inputs = inputs
        self._outputs = outputs
        self._assigned: dict[str, list[Key]] = {name: list(getattr(owner, f"declared_{name}", ())) for name in _LISTS}
        self.selected: list[Key] | None = None
        self.seen: tuple[Key, ...] = ("loss",)

    @staticmethod
    def take_from_class(cls: type) -> None:
        """Let a class declare the lists as plain attributes, which would otherwise hide these."""
        for name in _LISTS:
            if isinstance(vars(cls).get(name), list | tuple):
                setattr(cls, f"declared_{name}", vars(cls)[name])
                delattr(cls, name)

    @property
    def in_keys(self) -> list[Key]:
        """The entries that are read."""
        return self._assigned["in_keys"] or list(dict.fromkeys(self._inputs()))

    @in_keys.setter
    def in_keys(self, keys: Sequence[Key] | None) -> None:
        self._assigned["in_keys"] = list(keys or ())

    @property
    def declared(self) -> list[Key]:
        """All outputs that are known before a call."""
        return self._assigned["out_keys"] or list(self._outputs())

    @property
    def out_keys(self) -> list[Key]:
        """The outputs, in the order in which a call with keywords returns them."""
        return self.selected or self.declared or list(self.seen)

    @out_keys.setter
    def out_keys(self, keys: Sequence[Key] | None) -> None:
        self._assigned["out_keys"] = list(keys or ())

    def select(self, keys: Sequence[Key]) -> None:
        """Keep only these outputs."""
        self.check(keys, self.declared or keys)
        self.selected = list(keys)

    def check(self, keys: Sequence[Key], outputs: Sequence[Key]) -> None:
        """Refuse a name that is not among the outputs."""
        for key in keys:
            if key not in outputs:
                raise UnknownNameError(
                    f"{self._owner}: {key!r} is not an output. {nearest(str(key), map(str, outputs))}"
                )

    def kept(self, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the selected ones among the outputs of a call, and remember its terms."""
        terms = tuple([name for name in outputs if is_term_name(name)])
        if terms != self.seen and not self.declared:  # Needless changes would keep an update from compiling.
            self.seen = terms
        if self.selected is None:
            return outputs
        self.check(self.selected, [*outputs, *self.declared])
        return {name: value for name, value in outputs.items() if name in self.selected}

    def refuse_unlisted(self, terms: Iterable[Key]) -> None:
        """Refuse a term that a call with keywords would drop, unless the user chose the outputs."""
        for name in () if self.selected or self._assigned["out_keys"] else terms:
            if name not in self.out_keys:
                raise UnknownNameError(
                    f"{self._owner}: {name} is not in out_keys, so a call with keywords would not return it. "
                    "Add it in list_outputs(), or pass a TensorDict."
                )

    @staticmethod
    def as_tuple(
        out: TensorDictBase | tuple[TensorDictBase, TensorDictBase], keys: Sequence[Key]
    ) -> Tensor | tuple[Tensor, ...]:
        """Return what a call with keywords returns."""
        values: list[Tensor] = [(out[0] if isinstance(out, tuple) else out).get(key) for key in keys]
        return values[0] if len(values) == 1 else tuple(values)

    @staticmethod
    def by_name(out: Returned, keys: Listing) -> Iterable[tuple[Key, Tensor]]:
        """Return the outputs with their names, from whatever a call returned."""
        first = out[0] if isinstance(out, tuple) else out
        if not isinstance(first, Tensor):
            return cast("Mapping[Key, Tensor]", first).items()
        return zip(keys(), cast("tuple[Tensor, ...]", out if isinstance(out, tuple) else (out,)), strict=True)
