"""One row for each loss that reads something other than ordinary transitions. Those that do are in ``cases.py``.

Each module here lists its own as ``ROWS``.
"""

import importlib
import pkgutil
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

import pytest
import torch

from rlcore import objectives
from rlcore.core.network_set import target_networks


def cast(batch, dtype):
    return batch.apply(lambda x: x.to(dtype) if x.is_floating_point() else x)


@dataclass
class Row:
    path: str  # The module under ``objectives`` and the class, in both libraries.
    networks: Callable  # Returns the positional arguments, fresh and in float32.
    data: Callable  # Returns a float32 batch of the size ``(rows, steps)``.
    options: dict = field(default_factory=dict)
    keys: dict = field(default_factory=dict)  # For set_keys.
    variants: tuple = ()  # Further options, for the comparison with TorchRL.
    inputs: tuple = ()  # The entries without which the batch is refused.
    steps: int = 6
    dtype: torch.dtype = torch.float64  # Some of torchrl's networks run in float32 only.
    fixed_steps: bool = False  # Only whole rows can be padding.
    assemble: Callable | None = None  # Takes the class's module, the networks and the options, in the class's place.
    apart: dict = field(default_factory=dict)  # Each rule that cannot hold, with the reason.

    @property
    def name(self):
        return self.path.split(".")[-1]

    @property
    def tolerance(self):
        return 1e-10 if self.dtype is torch.float64 else 1e-5

    def make(self, networks=None, library="rlcore", **options):
        """Return the loss as a user builds it."""
        home = pytest.importorskip(f"{library}.objectives.{self.path.split('.')[0]}")
        networks, options = networks or self.networks(), {**self.options, **options}
        with warnings.catch_warnings(action="ignore" if library == "torchrl" else None):
            if self.assemble is None:
                loss = getattr(home, self.name)(*networks, **options)
            else:
                loss = self.assemble(home, *networks, **options)
        if self.keys:
            loss.set_keys(**self.keys)
        if library == "rlcore" and target_networks(loss):
            objectives.SoftUpdate(loss, tau=0.1)
        return loss

    def build(self, networks=None, **options):
        if self.dtype is torch.float32:
            return self.make(networks, **options)
        networks = [x.double() if isinstance(x, torch.nn.Module) else x for x in networks or self.networks()]
        return self.make(networks, **options).double()

    def batch(self, rows=3):
        return cast(self.data((rows, self.steps)), self.dtype)

    def __repr__(self):
        return self.name


_FAMILIES = [importlib.import_module(f"rows.{found.name}") for found in pkgutil.iter_modules(__path__)]
ROWS = [row for family in _FAMILIES for row in getattr(family, "ROWS", ())]


def each_row(rule=None):
    """Return the mark that runs a test on each row to which the rule applies."""
    return pytest.mark.parametrize("row", [row for row in ROWS if rule not in row.apart], ids=repr)
