"""Whether the short cuts may be taken at all.

They repeat other libraries' code. So they are compared with that code when rlcore is imported, and are given up
if it has been replaced since.
"""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributions as D
import torch.nn.functional as F
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential, skip_existing
from tensordict.nn.utils import biased_softplus
from tensordict.utils import NestedKey
from torch import Tensor, nn
from torch.nn.modules import module as every_module
from torchrl import modules as rl

from rlcore.networks import known
from rlcore.networks.call import Call
from rlcore.networks.calling import run_module
from rlcore.networks.direct import closed_forms
from rlcore.networks.policies.distributions import CATEGORICAL, ONE_HOT
from rlcore.networks.scope import Scope

_LAYERS = (nn.Linear, nn.ReLU, nn.Tanh, nn.Sequential, rl.MLP, rl.MultiAgentMLP, NormalParamExtractor, biased_softplus)
_MODULES = (
    *_LAYERS,
    *known.WRAPPERS,
    *known.SEQUENCES,
    *known.POLICIES,
    *known.SAMPLERS,
    *known.Q_HEADS,
    *known.MEMORIES,
)
_DISTRIBUTIONS = (rl.TanhNormal, rl.IndependentNormal, D.Normal, *CATEGORICAL, *ONE_HOT)
_REPLACED: list[tuple[Any, str]] = [
    *[(kind, name) for kind in _MODULES for name in ("forward", "__call__", "_call_impl")],
    *[(kind, "get_dist") for kind in (*known.POLICIES, *known.SAMPLERS)],
    *[(kind, name) for kind in _DISTRIBUTIONS for name in ("__init__", "log_prob", "rsample", "entropy")],
    *[(F, "relu"), (F, "linear"), (F, "softplus"), (torch, "relu"), (torch, "tanh")],
]
_GLOBAL_HOOKS = [f"_global_{way}_{kind}" for way in ("forward", "backward") for kind in ("hooks", "pre_hooks")]
_OWNERS, _NAMES = (list(side) for side in zip(*_REPLACED, strict=True))


def _code() -> list[Any]:
    return list(map(getattr, _OWNERS, _NAMES, itertools.repeat(None)))


_CODE = _code()


def _examples() -> Iterator[Any]:
    x: list[NestedKey] = ["x"]
    y: list[NestedKey] = ["y"]
    yield rl.ValueOperator(rl.MLP(6, 2, num_cells=[3], activation_class=nn.ReLU), ["x", "x"], y)
    yield TensorDictModule(nn.Sequential(rl.MLP(3, 4, num_cells=[3]), NormalParamExtractor()), x, ["y", "z"])
    for central, shared in ((False, True), (True, True), (False, False), (True, False)):
        yield TensorDictModule(rl.MultiAgentMLP(3, 2, 2, centralized=central, share_params=shared, num_cells=[3]), x, y)
    head = rl.QValueModule("categorical", "y", "legal", out_keys=["action", "y", "best"])
    yield TensorDictSequential(TensorDictModule(nn.Linear(3, 3), x, y), head)
    for kind in known.MEMORIES:
        yield kind(3, 2, in_key="x", out_key="y")


def _differences(entries: dict[Any, Tensor]) -> Iterator[Tensor]:
    size = entries["x"].shape[:2]
    for module in _examples():
        call, scope = Call(True), Scope(dict(entries), size)
        call.in_runs = True
        run_module(module, None, scope, call, "y")
        yield scope.written["y"] - module(TensorDict(entries, size))["y"]
    for kind in _DISTRIBUTIONS:
        reads: dict[str, NestedKey] = (
            {"logits": "x"} if kind in CATEGORICAL + ONE_HOT else {"loc": "x", "scale": "spread"}
        )
        reads.update({"mask": "legal"} if "Masked" in kind.__name__ else {})
        sampler = known.SAMPLERS[0](reads, ["action"], distribution_class=kind)
        distribution, head = (
            sampler.get_dist(TensorDict(entries, size)),
            closed_forms.head_of(sampler, Scope(entries, size)),
        )
        action = distribution.sample()
        yield entries["x"] * torch.nan if head is None else head.log_prob(action) - distribution.log_prob(action)


def _agree() -> bool:
    """Compare each short cut with the ordinary call, on a small example."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.no_grad(), rl.set_recurrent_mode(True):
        torch.default_generator.manual_seed(0)
        x = torch.rand(2, 2, 3) - 0.5
        entries = {"x": x, "spread": x.abs() + 0.2, "legal": x >= x.median(-1, True).values, "is_init": x[..., :1] > 1}
        try:
            with warnings.catch_warnings(action="ignore"):
                return all(difference.abs().max() < 1e-4 for difference in _differences(entries))
        except Exception:  # Whatever has changed, the ordinary call does not depend on it.
            return False


class _Switch:
    wanted = True
    agrees = _agree()


_switch = _Switch()
if not _switch.agrees:
    warnings.warn(
        "rlcore: its short cuts do not give the numbers of these versions of torch, tensordict and torchrl, so they "
        "are off. Results are the same, and small networks update more slowly.",
        stacklevel=1,
    )


class set_direct_calls:
    """Turn the direct way of calling networks on or off, for good or within a ``with`` block.

    Off, every module is called on a TensorDict and every distribution through its own methods.

    >>> with set_direct_calls(False):
    ...     pass
    """

    def __init__(self, enabled: bool) -> None:
        self._before = _switch.wanted
        _switch.wanted = enabled

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        _switch.wanted = self._before


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_intact() -> bool:
    return _code() == _CODE


def is_wanted() -> bool:
    """Say whether the user's switch allows short cuts."""
    return _switch.wanted


def libraries_are_stock() -> bool:
    """Say whether a sequence with no hooks of its own does nothing but run its members."""
    return not any(getattr(every_module, name, True) for name in _GLOBAL_HOOKS) and not skip_existing() and _is_intact()


def direct_calls() -> bool:
    """Say whether modules may be called directly: the switch is on, and nothing would be missed."""
    return _switch.wanted and _switch.agrees and libraries_are_stock()
