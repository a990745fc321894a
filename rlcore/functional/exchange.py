"""One collective that tells every rank what each has to say: any tensors, that it has finished, or that it failed."""

from __future__ import annotations

import json
import math
import struct
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

_WORD = 8  # Every tensor starts at a multiple of this many bytes, so that it can be viewed in place.
_HEAD = struct.Struct("<qq")
_FIRST_CAPACITY = 1 << 15
# A rank that has failed cannot know how much the others send, so all messages of an exchange have an agreed length.
_CAPACITIES: weakref.WeakKeyDictionary[object, dict[int, int]] = weakref.WeakKeyDictionary()


class Part(NamedTuple):
    """One rank's part of a statistic.

    Attributes:
        label: what all ranks must agree on.
        tensors: of any shape and dtype.
        numbers: single real numbers, which arrive as floats. That costs far fewer operations than a tensor each.
    """

    label: str
    tensors: Sequence[Tensor] = ()
    numbers: Sequence[Tensor | float] = ()


class Message(NamedTuple):
    """What one rank says in one exchange."""

    parts: Sequence[Part]
    is_last: bool = False
    failure: str | None = None


def _padded(size: int) -> int:
    return -(-size // _WORD) * _WORD


def _with_floats(parts: Sequence[Part], device: torch.device) -> list[Part]:
    """Read all the numbers at once, since each read makes a device wait."""
    held = [x.to(device) for part in parts for x in part.numbers if isinstance(x, Tensor)]
    read = iter(torch.stack(held).tolist() if held else ())
    return [
        Part(label, tensors, [next(read) if isinstance(x, Tensor) else x for x in numbers])
        for label, tensors, numbers in parts
    ]


def _packed(message: Message) -> bytes:
    """Return the bytes of a message: its length, its description's length, the description, and the tensors."""
    parts = [(label, [(str(x.dtype)[6:], x.shape) for x in own], numbers) for label, own, numbers in message.parts]
    pieces = [json.dumps([parts, message.is_last, message.failure]).encode()]
    for x in [x for part in message.parts for x in part.tensors if x.numel()]:
        same_bits = x.view(torch.int16) if x.dtype is torch.bfloat16 else x  # NumPy has no bfloat16.
        pieces.append(same_bits.numpy(force=True).tobytes())
    body = b"".join([piece.ljust(_padded(len(piece))) for piece in pieces])
    return _HEAD.pack(_HEAD.size + len(body), len(pieces[0])) + body


def _unpacked(data: memoryview, device: torch.device) -> Message:
    end = _HEAD.size + _HEAD.unpack_from(data)[1]
    described, is_last, failure = json.loads(bytes(data[_HEAD.size : end]))
    parts = []
    for label, layouts, numbers in described:
        tensors = []
        for name, shape in layouts:
            dtype, count, start = getattr(torch, name), math.prod(shape), _padded(end)
            flat = (
                torch.frombuffer(data, dtype=dtype, count=count, offset=start) if count else torch.empty(0, dtype=dtype)
            )
            tensors.append(flat.view(shape).to(device))
            end = start + count * dtype.itemsize
        parts.append(Part(label, tensors, numbers))
    return Message(parts, is_last, failure)


def _carrier(device: torch.device) -> torch.device:
    """Return the device from which to send: the CPU, where messages are read, if the backend takes it."""
    if "cpu:" in dist.get_backend_config():
        return torch.device("cpu")
    return (torch.accelerator.current_accelerator() or device) if device.type == "cpu" else device


def exchange(own: Message, turn: int, device: torch.device) -> list[Message]:
    """Return every rank's message, in the ranks' order.

    A message that is longer than any before it at this ``turn`` of a call may take a second collective.
    """
    own = own._replace(parts=_with_floats(own.parts, device))
    capacities, data = _CAPACITIES.setdefault(dist.group.WORLD, {}), _packed(own)
    rank, size, carrier = dist.get_rank(), dist.get_world_size(), _carrier(device)
    while True:
        capacity = capacities.get(turn, _FIRST_CAPACITY)
        sent = torch.frombuffer(bytearray(data[:capacity].ljust(capacity)) * size, dtype=torch.uint8).to(carrier)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent)  # One hop, where gloo's all_gather goes round a ring.
        every = received.numpy(force=True).data
        longest = max([_HEAD.unpack_from(every, one * capacity)[0] for one in range(size)])
        if longest <= capacity:
            return [own if one == rank else _unpacked(every[one * capacity :], device) for one in range(size)]
        capacities[turn] = _padded(longest * 3 // 2)
