"""What a loss's networks say about the entries of its batch."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from tensordict.nn import ProbabilisticTensorDictModule, TensorDictModuleBase
from torch import Tensor
from torchrl.modules import QValueModule

from rlcore.batch.entries import Declarations
from rlcore.batch.keys import Key, parts
from rlcore.networks.calling import state_keys


class NetworkDeclarations(Declarations):
    """Asks the modules, when the reader needs to know."""

    has_networks = True

    def __init__(
        self,
        modules: Callable[[], list[TensorDictModuleBase]],
        actions: Callable[[], list[Key]],
        trained: Callable[[], Iterable[Tensor]],
    ) -> None:
        self._modules = modules
        self._actions = actions
        self._trained = trained

    def inputs(self) -> list[Key]:
        """The observations: what the networks read, less actions and recurrent states."""
        modules = self._modules()
        skipped = self._actions() + [key for module in modules for key in state_keys(module)]
        return list(dict.fromkeys([key for module in modules for key in module.in_keys if key not in skipped]))

    def actions(self) -> list[Key]:
        return self._actions()

    def action_masks(self) -> list[Key]:
        found = []
        for layer in [layer for module in self._modules() for layer in module.modules()]:
            if isinstance(layer, QValueModule) and layer.action_mask_key is not None:
                found.append(layer.in_keys[1])
            elif isinstance(layer, ProbabilisticTensorDictModule):
                pairs = zip(layer.dist_keys, layer.in_keys, strict=True)
                found += [key for name, key in pairs if parts(name)[-1] == "mask"]
        return found

    def parameters(self) -> Iterable[Tensor]:
        return [*self._trained(), *[parameter for module in self._modules() for parameter in module.parameters()]]
