"""What ``loss.check`` can see in the networks themselves."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator

from torch import nn

from rlcore.batch.entries import Read
from rlcore.batch.transitions import Transitions
from rlcore.check.findings import Finding
from rlcore.core.protocol import Loss
from rlcore.networks import stock
from rlcore.networks.sequences.memory import Behaviour, declarations
from rlcore.networks.sequences.probe import UnknownMemoryError

_REACH = ("none", "past", "episode")


def _contradiction(declared: Behaviour, tested: Behaviour) -> tuple[str, str] | None:
    """Return what a test showed that the declaration leaves out, and the memory that allows it."""
    if tested.one_step and not declared.one_step:
        return "does not carry its state along the steps of one call", "step"
    if _REACH.index(tested.time) > _REACH.index(declared.time) and not declared.one_step:
        return f"reads {'earlier' if tested.time == 'past' else 'later'} steps", tested.time
    if tested.batch_statistics and not declared.mixes_steps:
        return "takes statistics over its batch", "batch"
    return None


def wrong_declarations(loss: Loss, step: Transitions, _: list[Read]) -> Iterator[Finding]:
    """Find the networks that do more than ``declare_memory`` says of them."""
    for network in [one for one in loss.network_set.by_name.values() if declarations(one.module)]:
        with contextlib.suppress(UnknownMemoryError):  # That is what a declaration is for.
            found = _contradiction(*network.declared_and_tested(step.now))
            if found is not None:
                yield Finding(
                    "wrong_declaration",
                    None,
                    f"{network.name} {found[0]}, which its declared memory does not allow.",
                    f'Call rlcore.declare_memory(module, "{found[1]}") instead.',
                )


def hidden_encoders(loss: Loss, _: Transitions, __: list[Read]) -> Iterator[Finding]:
    """Find the layers that several networks have inside their own code, where each must run them itself."""
    inside: dict[str, list[nn.Module]] = {}
    for name, network in loss.network_set.by_name.items():
        stages = [stage for stage, _ in stock.stages(network.module, None)]
        inside[name] = [layer for stage in stages for layer in stage.modules() if list(layer.parameters(recurse=False))]
        shared = max(
            [len(one) for one in network.facts.shared if one == tuple(map(stock.essence, stages[: len(one)]))],
            default=0,
        )
        inside[name] = [
            layer for layer in inside[name] if not any(layer in stage.modules() for stage in stages[:shared])
        ]
    counts = Counter(layer for layers in inside.values() for layer in set(layers))
    names = [name for name, layers in inside.items() if any(counts[layer] > 1 for layer in layers)]
    if names:
        yield Finding(
            "hidden_encoder",
            None,
            f"{' and '.join(names)} have layers in common that are no first stage of both, so each runs them itself.",
            'To run them once, wrap them as trunk = TensorDictModule(encoder, ["observation"], ["hidden"]), and begin '
            "each network with it: TensorDictSequential(trunk, head).",
        )


IN_THE_NETWORKS = (wrong_declarations, hidden_encoders)
