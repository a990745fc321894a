"""How a network's output at a step depends on the other steps, as far as declarations and structure say."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, TypeVar, get_args

from torch import nn

from rlcore import modules
from rlcore.batch.errors import check_choice
from rlcore.batch.keys import Key, is_under
from rlcore.functional.shapes import InputError
from rlcore.networks import known, stock
from rlcore.networks.calling import state_keys
from rlcore.networks.sequences.sequence_call import ACTING, RUNS_AND_STEPS, Arrangement
from rlcore.networks.weights.structure import DECLARATION, note_declaration

Memory: TypeAlias = Literal["none", "batch", "past", "step", "episode"]
Time: TypeAlias = Literal["none", "past", "episode"]
M = TypeVar("M", bound=nn.Module)


def declare_memory(module: M, memory: Memory, *, context: int | None = None) -> M:
    """Say which other steps a module's output at a step depends on. A loss then calls it that way, with no test.

    >>> import torch
    >>> smoother = declare_memory(torch.nn.Conv1d(3, 3, 2), "past", context=16)

    Args:
        module: a network, one of its stages, or the layer that a stage wraps. It is changed in place, and returned.
        memory: "none": on no other step. "batch": on statistics of the whole call, so it gets only real steps.
            "past": on the earlier steps of its episode, which it gets as ``[runs, steps, ...]``. "episode": on the
            later ones too. "step": on a state that it writes under "next"; it gets one step of each run at a time.
        context: for "past", the number of steps that it must be given in each call. Shorter runs are padded at their
            end, and in longer ones each step sees the last ``context`` steps.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"declare_memory: module is a {type(module).__name__}. Pass the nn.Module that wraps it.")
    check_choice("memory", memory, get_args(Memory))
    if context is not None and (memory != "past" or type(context) is not int or context < 1):
        raise InputError(f"declare_memory: context is {context!r}. Pass a positive int, and only with 'past'.")
    vars(module)[DECLARATION] = (memory, context)
    note_declaration()
    return module


@dataclass
class Context:
    """How many steps a module with no state takes in one call.

    Attributes:
        longest: the most that it is known to take.
        is_limit: it takes no more.
        is_fixed: it takes no fewer either.
    """

    longest: int
    is_limit: bool = False
    is_fixed: bool = False


@dataclass(frozen=True)
class Behaviour:
    """How a module's output at a step depends on the other steps.

    Attributes:
        time: on "none" of its run's, on the "past", or on the whole "episode".
        batch_statistics: on steps of other runs or calls too, as with BatchNorm.
        arrangement: how it takes runs of steps.
        one_step: it must be stepped through time from its state.
        remembered: the inputs that affect later steps; ``None`` if any may.
        context: how many steps it takes; ``None`` for any number.
        carriers: the names of the recurrent layers that hold all of its memory, if it has no state; and for each,
            whether it is called once for each step.
        is_pointwise: a step gives the same output in any place of any batch, at every call.
        ignores_order: what it takes from its row is a statistic and no memory, so only padding cuts its runs.
    """

    time: Time = "none"
    batch_statistics: bool = False
    arrangement: Arrangement = RUNS_AND_STEPS
    one_step: bool = False
    remembered: frozenset[Key] | None = None
    context: Context | None = None
    carriers: Mapping[str, bool] = field(default_factory=dict)
    is_pointwise: bool = False
    ignores_order: bool = False

    @property
    def mixes_steps(self) -> bool:
        """Whether its output changes when the batch is cut or reordered."""
        return self.time != "none" or self.batch_statistics


POINTWISE, INDEPENDENT = Behaviour(is_pointwise=True), Behaviour()


def declarations(module: nn.Module) -> list[tuple[Memory, int | None]]:
    """Return the outermost declarations in a module."""
    if DECLARATION in vars(module):
        return [vars(module)[DECLARATION]]
    return [one for child in module.children() for one in declarations(child)]


def _memories(module: Any) -> list[Memory] | None:
    """Return the memory of each part that has one, or ``None`` if some part is neither declared nor known."""
    if DECLARATION in vars(module):
        return [vars(module)[DECLARATION][0]]
    if known.is_known(module, (*known.MEMORIES, modules.RecurrentAgent)):
        return ["episode" if any(getattr(rnn, "bidirectional", False) for rnn in module.children()) else "past"]
    if not known.is_known(module, known.STEP_BY_STEP):
        return None
    found = [_memories(child) for child in module.children()]
    return None if None in found else [memory for one in found for memory in one or ()]


def known_behaviour(module: Any) -> Behaviour | None:
    """Return the behaviour of a module whose every part is declared or known, or else ``None``."""
    memories = _memories(module)
    if memories is None:
        return None
    states, stages = state_keys(module), [stage for stage, _ in stock.stages(module, None)]
    owned = [key for stage in stages if _memories(stage) for key in state_keys(stage)]
    if sorted(map(str, owned)) != sorted(map(str, states)) and states:  # No one stage carries each state along.
        memories.append("step")
    if "step" in memories and not states:
        raise InputError(
            "the network is declared to take one 'step' at a time, and has no state. List the state among its in_keys, "
            'and under "next" among its out_keys; or declare it as "past".'
        )
    statistics = "batch" in memories or known.has_batch_norm(module)
    if "step" in memories:
        return Behaviour("past", statistics, ACTING, one_step=True, remembered=_remembered(stages))
    if "episode" in memories:
        return Behaviour("episode", statistics)
    if "past" in memories:
        length = min([context for _, context in declarations(module) if context], default=None)
        context = None if length is None else Context(length, is_limit=True, is_fixed=True)
        return Behaviour("past", statistics, remembered=_remembered(stages), context=context)
    if statistics:
        return Behaviour(batch_statistics=True)
    return INDEPENDENT if memories or known.fixes_the_batch(module) else POINTWISE


def _remembered(stages: list[Any]) -> frozenset[Key]:
    """Return the keys from which a path leads into a stage with a memory, or into a state."""
    remembered: set[Key] = set()
    for stage in reversed(stages):
        feeds = any(is_under(a, b) or is_under(b, a) for a in {*remembered, "next"} for b in stage.out_keys)
        if feeds or set(_memories(stage) or ()) - {"none", "batch"}:
            remembered |= set(stage.in_keys)
    return frozenset(remembered)
