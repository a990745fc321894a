"""One collective that tells every rank what each has to say: any tensors, that it has finished, or that it failed."""

from __future__ import annotations

import json
import math
import os
import struct
import time
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

_WORD = 8  # Every tensor starts at a multiple of this many bytes, so that it can be viewed in place.
_HEAD = struct.Struct("<qq")
_FIRST_CAPACITY = 1 << 15
_POLL_SECONDS = 0.005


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


def on(device: torch.device, x: Tensor) -> Tensor:
    """``x.to(device)``, which costs an operation even where it does nothing."""
    return x if x.device == device else x.to(device)


def _padded(size: int) -> int:
    return -(-size // _WORD) * _WORD


def _with_floats(parts: Sequence[Part], device: torch.device) -> list[Part]:
    """Read all the numbers at once, since each read makes a device wait."""
    held = [on(device, x) for part in parts for x in part.numbers if isinstance(x, Tensor)]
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
        pieces.append(same_bits.numpy(force=not x.is_cpu).tobytes())
    body = b"".join([piece.ljust(_padded(len(piece))) for piece in pieces])
    return _HEAD.pack(_HEAD.size + len(body), len(pieces[0])) + body


def _unpacked(data: bytearray, device: torch.device) -> Message:
    end = _HEAD.size + _HEAD.unpack_from(data)[1]
    described, is_last, failure = json.loads(data[_HEAD.size : end])
    parts = []
    for label, layouts, numbers in described:
        tensors = []
        for name, shape in layouts:
            dtype, count, start = getattr(torch, name), math.prod(shape), _padded(end)
            flat = (
                torch.frombuffer(data, dtype=dtype, count=count, offset=start) if count else torch.empty(0, dtype=dtype)
            )
            tensors.append(on(device, flat.view(shape)))
            end = start + count * dtype.itemsize
        parts.append(Part(label, tensors, numbers))
    return Message(parts, is_last, failure)


def wait_for(work: dist.Work | None, device: torch.device) -> None:
    """Wait for a collective. On the CPU it polls at first, since a core that has gone to sleep is slow to wake."""
    assert work is not None
    if device.type == "cpu" and hasattr(os, "sched_yield"):
        until = time.perf_counter() + _POLL_SECONDS
        while not work.is_completed() and time.perf_counter() < until:
            os.sched_yield()
    work.wait()


class _Mailbox:
    """The memory for one exchange. Its length is agreed, as a rank that has failed cannot know what the others send."""

    @torch.inference_mode(False)
    def __init__(self, capacity: int) -> None:
        self.capacity, self.rank = capacity, dist.get_rank()
        self._takes_cpu = "cpu:" in dist.get_backend_config()
        self._sent, self._received = torch.zeros(2, dist.get_world_size(), capacity, dtype=torch.uint8, device="cpu")
        self._outgoing, self._incoming = ([row.data for row in x.numpy()] for x in (self._sent, self._received))

    def swap(self, data: bytes, device: torch.device) -> list[memoryview]:
        """Send as much of ``data`` as fits, and return each rank's. The next call overwrites them."""
        data = data[: self.capacity]
        for row in self._outgoing:
            row[: len(data)] = data
        sent, received = self._sent, self._received
        if not self._takes_cpu:  # An estimator with no network may not know its device yet.
            device = (torch.accelerator.current_accelerator() or device) if device.type == "cpu" else device
            sent, received = sent.to(device), torch.empty_like(received, device=device)
        # One hop, where gloo's all_gather goes round a ring.
        wait_for(dist.all_to_all_single(received, sent, async_op=True), sent.device)
        if received is not self._received:
            self._received.copy_(received)
        return self._incoming


_MAILBOXES: weakref.WeakKeyDictionary[object, dict[int, _Mailbox]] = weakref.WeakKeyDictionary()


def exchange(own: Message, turn: int, device: torch.device) -> list[Message]:
    """Return every rank's message, in the ranks' order.

    A message that is longer than any before it at this ``turn`` of a call may take a second collective.
    """
    own = own._replace(parts=_with_floats(own.parts, device))
    every, data = _MAILBOXES.setdefault(dist.group.WORLD, {}), _packed(own)
    while True:
        mailbox = every.get(turn) or every.setdefault(turn, _Mailbox(_FIRST_CAPACITY))
        received = mailbox.swap(data, device)
        lengths = [_HEAD.unpack_from(message)[0] for message in received]
        if max(lengths) <= mailbox.capacity:
            return [
                own if one == mailbox.rank else _unpacked(bytearray(message[:length]), device)
                for one, (message, length) in enumerate(zip(received, lengths, strict=True))
            ]
        every[turn] = _Mailbox(_padded(max(lengths) * 3 // 2))
