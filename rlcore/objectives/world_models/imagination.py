"""What the Dreamers share: running a world model on real steps, imagining with it, and valuing what was imagined."""

from __future__ import annotations

from collections.abc import Mapping
from typing import cast

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import InteractionType
from torch import Tensor, nn
from torchrl.envs import EnvBase

from rlcore.batch.entries import Declarations, Entries
from rlcore.batch.episodes import PADDING_MASK
from rlcore.batch.errors import show
from rlcore.batch.keys import Key, each, join
from rlcore.batch.transitions import Transitions
from rlcore.core.terms import Batch
from rlcore.functional.host import is_readable
from rlcore.functional.shapes import InputError, any_to, as_flag, expand, per_step, widen
from rlcore.networks.call import while_frozen
from rlcore.networks.exploration import interaction
from rlcore.networks.failures import FAILURES
from rlcore.objectives.common import LossModule
from rlcore.objectives.parts.predictions import keys_ahead, on_real_sequences, predict, sees_padding
from rlcore.objectives.value.trace import Trace

LEFT_IN = "shifted_valid"  # The mask that every loss reads as the agents that count.


def run_world_model(world_model: nn.Module, step: Transitions) -> Transitions:
    """Return the steps with all that the model writes. The stored reward is under the key ``true_reward``.

    In the observation of a terminal state, the model sees zeros in place of numbers that are not finite.
    """
    data, inputs = step.blanked(), getattr(world_model, "in_keys", ())
    data.rename_key_(join("next", step.find("reward", ahead=True)[0]), join("next", step.key("true_reward")))
    for key in dict.fromkeys([*each(step.key("pixels")), *keys_ahead(inputs)]):
        stored = step.entries.dense(key, ahead=True)
        if stored is not None and stored.is_floating_point() and join("next", key) in data.keys(True):
            data.set(join("next", key), step.inputs.cleaned(key, stored, True))
    try:
        data = _from_first_real_step(world_model, data, step)
    except FAILURES as error:
        for key in inputs:
            if not step.entries.has(key):
                raise step.missing(key, fix="The world model reads it: store it in the batch.") from error
        raise
    return Transitions(data, step.keys, step.keys)


def _from_first_real_step(world_model: nn.Module, data: TensorDictBase, step: Transitions) -> TensorDictBase:
    """Call a model that unrolls its own recurrence, with any leading padding moved to the end of its sequence."""
    real = step.masks.real
    if step.ndim and sees_padding(world_model, real):
        return cast(TensorDictBase, on_real_sequences(world_model, data, step))
    if real is None or not step.ndim or (is_readable(real) and real.select(step.time_dim, 0).all()):
        return cast(TensorDictBase, world_model(data))
    dim, time = step.time_dim, step.timeline.positions(real)
    length, first = real.shape[dim], real.byte().argmax(dim, keepdim=True)
    written: TensorDictBase = world_model(data.gather(dim, (time + first) % length))
    return written.gather(dim, (time - first) % length)


def imagine(
    loss: LossModule, step: Transitions, starts: Mapping[Key, Tensor], actor: nn.Module, env: EnvBase, horizon: int
) -> Transitions:
    """Roll the actor out from each step, along a new last batch dimension. The model's parameters get no gradient.

    What follows an imagined end is padding. A start's masks and its weight go to all of its steps, so one that is
    only left out of the loss still has returns.
    """
    first = TensorDict({key: x.detach() for key, x in starts.items()}, step.batch_size, device=step.batch.device)

    def roll_out(env: EnvBase, actor: nn.Module, first: TensorDictBase) -> TensorDictBase:
        steps: TensorDictBase = env.rollout(
            horizon, actor, auto_reset=False, tensordict=env.reset(first), break_when_any_done=False
        )
        return steps

    real, first = step.masks.real, first.reshape(-1)
    with interaction(InteractionType.RANDOM):
        if real is not None and (sees_padding(env, real) or sees_padding(actor, real)) and real.any():
            imagined = while_frozen(env, roll_out, first[real.flatten()], beside=actor)
            imagined = imagined[(real.flatten().cumsum(0) - 1).clamp_min(0)]
        else:
            imagined = while_frozen(env, roll_out, first, beside=actor)
    imagined = imagined if step.ndim == 1 else imagined.reshape(*step.batch_size, -1)
    key, start = next(iter(starts.items()))
    agents = start.shape[step.ndim : step.ndim + step.layout.declared_dims(key)]
    ones = torch.ones(step.batch_size + agents, device=start.device)

    def over_time(x: Tensor) -> Tensor:
        return x.unsqueeze(step.ndim).expand(imagined.batch_size + agents)

    if step.loss_weights is not None:
        imagined.set(loss.tensor_keys.loss_weight, over_time(step.reduce(ones.to(step.loss_weights), "none")))
    if step.mask is not real:
        imagined.set(LEFT_IN, over_time(step.live(ones)))
    flow = loss.value_estimator.batch_reader.keys
    ended = any_to(Transitions(imagined, step.keys, flow).flags.flagged, imagined.ndim).long()
    live = ended.cumsum(-1) == ended
    imagined.set(PADDING_MASK, live if real is None else live & real.unsqueeze(-1))
    return read_dream(loss, imagined)


def read_dream(loss: LossModule, imagined: TensorDictBase) -> Transitions:
    """Read imagined steps with the loss's keys, and with their own masks."""
    return loss.batch_reader.read_own(imagined, loss.value_estimator.batch_reader)


def prediction(module: nn.Module, role: str, states: TensorDictBase, dream: Transitions) -> Tensor:
    """Return what a module that the loss does not train says of imagined states. The states get a gradient."""
    real = None if dream.masks.real is None else dream.masks.real[..., : states.shape[-1]]
    with interaction(InteractionType.RANDOM):
        written = while_frozen(module, lambda frozen, data: predict(frozen, data, real), states.copy())
    found: Tensor = Entries(written, dream.keys, dream.flow_keys, Declarations(), None).find(role)[1]
    return found


def check_one_value(step: Transitions, value: Tensor, like: Tensor) -> None:
    """Refuse a critic's further outputs, such as logits, which would each be taken for a value of what ``like`` is."""
    if value.ndim > like.ndim and step.layout.lists_streams(value):
        raise InputError(
            f"the critic's {show(step.key('value'))} has shape {list(value.shape)}, for returns of shape "
            f"{list(like.shape)}. Make it write one value for each state; decode logits with two_hot_decode."
        )


def imagined_returns(
    loss: LossModule, reward: Tensor, value: Tensor, imagined: Batch | None, continuation: Tensor | None = None
) -> Tensor:
    """Return the estimator's targets, in the shape of the next states' values.

    Only ``imagined`` has endings. ``continuation``, the probability that a step has a successor, multiplies gamma.
    """
    estimator = loss.value_estimator
    keys = estimator.tensor_keys
    if imagined is None:
        flags = {join("next", key): as_flag(torch.zeros_like(reward)) for key in (keys.done, keys.terminated) if key}
        imagined = TensorDict({join("next", keys.reward): reward, **flags}, batch_size=reward.shape[:-1])
    dream = imagined if isinstance(imagined, Transitions) else read_dream(loss, imagined)
    reward, next_value = dream.numbers(keys.reward, reward), dream.layout.numbers(dream.key("value"), widen(value))
    check_one_value(dream, next_value, reward)
    if continuation is None:
        return estimator.target(dream, next_value, reward=reward).reshape(value.shape)
    with torch.set_grad_enabled(estimator.keeps_graph()):
        goes_on = expand(per_step(widen(continuation), dream.ndim), next_value.shape, "the continuation")
        gamma = Trace(dream, estimator.gamma, next_value).gamma * goes_on
        trace = Trace(dream, gamma, next_value, reward=reward)
        estimator.prepare(trace)
        result = estimator.estimate(trace)
    return (result[1] if isinstance(result, tuple) else result).reshape(value.shape)


def discounts(dream: Transitions, gamma: Tensor, like: Tensor) -> Tensor:
    """Return ``gamma^t`` along imagined time, the last batch dimension, lined up with ``like``."""
    time = torch.arange(dream.batch_size[-1], device=like.device)
    return (gamma**time).to(like.dtype).view(-1, *[1] * (like.ndim - dream.ndim))
