"""Statistics that span several processes, in as few collectives as their uses allow.

Within ``together`` a statistic is ``Pending``: all that have been asked for travel in one collective, when a value is
first needed or the call ends. Elsewhere each is a collective of its own.

A statistic has the global value and this rank's share of the gradient, times the number of ranks, whose gradients are
then averaged.
"""

from __future__ import annotations

import contextlib
import contextvars
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from rlcore.functional.exchange import Message, Part, exchange, on
from rlcore.functional.pending import Backlog, Pending, eager, is_waiting, plain
from rlcore.functional.shapes import InputError

T = TypeVar("T")
Divisor: TypeAlias = list[Tensor | float]  # The count of a mean, once it is known. A sum has none.
_DIFFERENT_STATISTICS = (
    "the ranks took different statistics: {}. Every rank must take the same, in the same order, and the batches may "
    "differ only in their first dimension."
)


class RankError(InputError, RuntimeError):
    """Another rank failed, or the ranks did not make the same calls."""


def _world_size() -> int:
    group = dist.group.WORLD  # Several times cheaper to ask than dist.get_world_size.
    return dist.get_world_size() if group is None else group.size()


def _detached(x: Tensor) -> Tensor:
    return x.filled() if isinstance(x, Pending) else x.detach() if x.requires_grad else x


class Meeting:
    """The statistics of one call of a loss, on this rank.

    Parts are matched by their order, and not by the exchange that carried them. So one rank may read a value early,
    to log it, and the others need not.

    Attributes:
        real_steps: for each batch that was read, how many of its steps are no padding.
        endings: what to call when the call is over, with whether it succeeded.
    """

    def __init__(self, device: torch.device, defers: bool) -> None:
        self.device, self.defers = device, defers
        self.backlog = Backlog(self._fetch)
        self.real_steps: list[Tensor | int] = []
        self.endings: list[Callable[[bool], None]] = []
        self.shares: dict[object, Backlog] = {}  # The autograd nodes of the statistics that have a gradient.
        self._unsent: list[Part] = []
        self._asked: list[list[Part]] = []
        self._heard: list[list[Part]] = [[] for _ in range(_world_size())]
        self._complaints: dict[int, str] = {}
        self._answered = self._turn = 0
        self._is_over = False
        self._failure: Exception | None = None

    def ask(self, label: str, tensors: Sequence[Tensor] = (), numbers: Sequence[Tensor | float] = ()) -> list[Part]:
        """Send a part, which must not change meanwhile, with the next collective. That puts each rank's in the list."""
        # A part that is itself pending sends what was asked for before it.
        part = Part(
            label, [_detached(x) for x in tensors], [_detached(x) if isinstance(x, Tensor) else x for x in numbers]
        )
        self._unsent.append(part)
        self._asked.append([])
        return self._asked[-1]

    def agree(self, fact: str, complaint: str) -> None:
        """Fail the call unless all ranks state this fact. The ``{}`` in ``complaint`` gets what each stated."""
        self._complaints[len(self._asked)] = complaint
        self.ask(fact)

    def _exchange(self, is_last: bool) -> bool:
        """Make one collective, and say whether all ranks have finished."""
        if self._failure is not None:
            raise self._failure
        own, self._unsent = Message(self._unsent, is_last), []
        try:
            messages = exchange(own, self._turn, self.device)
            self._turn += 1
            self._take(messages)
        except Exception as error:  # Every rank has met it, so none is left to tell.
            self._failure = error
            raise
        return all(message.is_last for message in messages)

    def _take(self, messages: Sequence[Message]) -> None:
        for rank, message in enumerate(messages):
            if message.failure is not None:
                raise RankError(f"rank {rank} failed, so all ranks stop this call. {message.failure}")
            self._heard[rank] += message.parts
        counts = [len(parts) for parts in self._heard]
        for index in range(self._answered, min(counts)):
            answer = [parts[index] for parts in self._heard]
            labels = [part.label for part in answer]
            if len(set(labels)) > 1:
                raise RankError(self._complaints.get(index, _DIFFERENT_STATISTICS).format(", ".join(labels)))
            self._asked[index] += answer
        if any(message.is_last and count < max(counts) for message, count in zip(messages, counts, strict=True)):
            raise RankError(f"the ranks took {counts} statistics. Every rank must take the same, in the same order.")
        self._answered = min(counts)

    def _fetch(self) -> None:
        while self._answered < len(self._asked) or self._failure is not None:
            self._exchange(False)
        backlog, self.backlog = self.backlog, Backlog(self._fetch)
        backlog.run()

    @eager
    def close(self) -> None:
        """Wait until every rank has finished, and fill all that is pending."""
        while not self._is_over:
            self._is_over = self._exchange(True)
        self._fetch()

    @eager
    def abandon(self, error: Exception) -> None:
        """Tell the other ranks, which would wait for this one."""
        if self._failure is None and not self._is_over:
            self._failure = RankError(f"this statistic has no value, because its call failed: {error}")
            exchange(Message([], True, f"{type(error).__name__}: {error}"[:2000]), self._turn, self.device)

    @eager
    def end(self, succeeded: bool) -> None:
        """Call the ``endings``; after a failure in reverse, since they then undo things."""
        for ending in self.endings if succeeded else reversed(self.endings):
            ending(succeeded)
        # What is left would keep the graph and the messages until the next garbage collection.
        self.endings, self.shares, self._asked, self._heard = [], {}, [], []


_MEETING: contextvars.ContextVar[Meeting | None] = contextvars.ContextVar("rlcore_meeting", default=None)
_AGREEMENT: contextvars.ContextVar[tuple[str, str] | None] = contextvars.ContextVar("rlcore_agreement", default=None)


@eager
def _open(device: torch.device, defers: bool) -> Meeting | None:
    if _MEETING.get() is not None:
        return None
    _MEETING.set(meeting := Meeting(device, defers))
    if (agreement := _AGREEMENT.get()) is not None:
        meeting.agree(*agreement)
    return meeting


@eager
def _leave() -> None:
    _MEETING.set(None)


def together(work: Callable[[], T], device: torch.device, finish: Callable[[T], T] | None = None) -> T:
    """Return ``work()``, which every rank does. If it fails on one rank, it raises on all.

    Args:
        work: what takes the statistics.
        device: the loss's.
        finish: makes the pending tensors in the result ``plain``. Without it, no statistic waits.
    """
    meeting = _open(device, finish is not None)
    if meeting is None:
        return work()
    try:
        result = work()
        meeting.close()
    except Exception as error:
        meeting.abandon(error)
        meeting.end(False)
        raise
    finally:
        _leave()
    meeting.end(True)
    return result if finish is None else finish(result)


@contextlib.contextmanager
def agreeing(fact: str, complaint: str) -> Iterator[None]:
    """Have each ``together`` within the block start with ``Meeting.agree``. That takes no collective of its own."""
    token = _AGREEMENT.set((fact, complaint))
    try:
        yield
    finally:
        _AGREEMENT.reset(token)


def present_meeting() -> Meeting:
    """Return the meeting of the ``together`` that is running."""
    meeting = _MEETING.get()
    assert meeting is not None
    return meeting


@eager
def note_real_steps(real: Tensor | None, size: torch.Size) -> None:
    """Record which steps of a batch are no padding."""
    meeting = _MEETING.get()
    if meeting is not None:
        meeting.real_steps.append(size.numel() if real is None else real.sum())


def _label(name: str, x: Tensor, from_dim: int = 0) -> str:
    return f"{name} of {x.dtype} {list(x.shape[from_dim:])}"


def _columns(answer: Sequence[Part], device: torch.device) -> list[list[Tensor]]:
    return [[on(device, x) for x in column] for column in zip(*[part.tensors for part in answer], strict=True)]


def _result(meeting: Meeting, like: Tensor, compute: Callable[[], Tensor | float]) -> Tensor:
    result = meeting.backlog.fill(torch.empty_like(like.place if isinstance(like, Pending) else like), compute)
    return result if meeting.defers else result.filled()


@eager
def combined(name: str, own: Sequence[Tensor], combine: Callable[..., Tensor], like: Tensor) -> Tensor:
    """Return ``combine(*columns)``, where each column has all ranks' values of one of ``own``. It has no gradient.

    ``like`` has the result's shape and dtype.
    """
    meeting = _MEETING.get() or Meeting(like.device, False)
    answer = meeting.ask(_label(name, own[0]), own)
    return _result(meeting, like, lambda: combine(*_columns(answer, like.device)))


def _is_number(x: Tensor) -> bool:
    return not x.ndim and x.dtype in (torch.float32, torch.float64)


def _of_numbers(name: str, own: Sequence[Tensor | float], combine: Callable[..., float], like: Tensor) -> Tensor:
    """``combined`` for single numbers."""
    meeting = _MEETING.get() or Meeting(like.device, False)
    answer = meeting.ask(name, (), own)
    return _result(meeting, like, lambda: combine(*zip(*[part.numbers for part in answer], strict=True)))


@eager
def of_each_rank(*rows: Tensor) -> list[list[Tensor]]:
    """Return, for each tensor, those of all ranks, at once. They may differ in their first dimension."""
    meeting = _MEETING.get() or Meeting(rows[0].device, False)
    answer = meeting.ask(" and ".join([_label("rows", x, 1) for x in rows]), rows)
    meeting.backlog.wait()
    return _columns(answer, rows[0].device)


def _sum(column: Sequence[Tensor]) -> Tensor:
    return sum(column[1:], column[0])


class _Share(torch.autograd.Function):
    """Gives a global sum, or a sum over a global count, the gradient of this rank's part."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, value: Callable[[], Tensor], divisor: Divisor, is_local: bool) -> Tensor:
        result = value()
        ctx.divisor, ctx.is_local = divisor, is_local
        ctx.backlog = result.backlog if isinstance(result, Pending) else None
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        if ctx.backlog is not None:  # A gradient may be taken within the call.
            ctx.backlog.wait()
        # Where steps depend on the statistic, each rank knows only how its own do.
        grad, factor = (plain(total(grad.clone())), 1) if ctx.is_local else (grad, _world_size())
        return grad * (factor / ctx.divisor[0] if ctx.divisor else factor), None, None, None


@eager
def note_local_use(x: Tensor) -> None:
    """Find the statistics that ``x``, which differs between ranks, depends on. Their gradients need a collective."""
    _mark_local(_MEETING.get(), x)


def _mark_local(meeting: Meeting | None, x: Tensor) -> None:
    if meeting is None or not x.requires_grad:
        return
    # A statistic that still waits has met no rank's own steps.
    if not is_waiting(x) and not any(backlog.is_done for backlog in meeting.shares.values()):
        return
    nodes: list[Any] = [x.grad_fn]
    seen = set()
    while nodes:
        node = nodes.pop()
        if node in meeting.shares:
            node.is_local = True
        elif node is not None and node not in seen:
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]


def _with_gradient(own: Tensor, value: Callable[[], Tensor], divisor: Divisor) -> Tensor:
    if not (own.requires_grad and torch.is_grad_enabled()):
        return value()
    meeting = _MEETING.get()
    _mark_local(meeting, own)
    may_be_local = meeting is None or not meeting.defers  # Nothing watches how such a statistic is used.
    result: Tensor = _Share.apply(own, value, divisor, may_be_local)  # type: ignore[no-untyped-call]
    if meeting is not None and isinstance(result, Pending):
        meeting.shares[result.grad_fn] = result.backlog
    return result


@eager
def total(own: Tensor) -> Tensor:
    """Return the sum over all ranks."""
    if _is_number(own):
        return _with_gradient(own, lambda: _of_numbers("sum", [own], sum, own), [])
    return _with_gradient(own, lambda: combined("sum", [own], _sum, own), [])


@eager
def mean(own: Tensor, count: Tensor | int) -> Tensor:
    """Return the sum over all ranks, divided by that of ``count``; zero where that is zero."""
    divisor: Divisor = []

    def of_numbers(sums: Sequence[float], counts: Sequence[float]) -> float:
        divisor.append(in_all := max(sum(counts), 1))
        return sum(sums) / in_all

    def of_tensors(sums: Sequence[Tensor], counts: Sequence[Tensor]) -> Tensor:
        divisor.append(in_all := _sum(counts).clamp_min(1))
        return _sum(sums) / in_all

    if _is_number(own):
        return _with_gradient(own, lambda: _of_numbers("mean", [own, count], of_numbers, own), divisor)
    counts = count if isinstance(count, Tensor) else own.new_full(own.shape, count)
    return _with_gradient(own, lambda: combined("mean", [own, counts], of_tensors, own), divisor)


def pooled(moments: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the count, mean and sum of squared deviations of a union (Chan et al., 1979).

    Each of ``moments`` stacks these three for one of its parts.
    """
    count, centre, squares = torch.stack(list(moments), 1).unbind()
    in_all = count.sum(0)
    overall = (count * centre).sum(0) / in_all.clamp_min(1)
    return in_all, overall, squares.addcmul(count, (centre - overall).square()).sum(0)


@eager
def variance(moments: Tensor, correction: int) -> Tensor:
    """Return the variance over all ranks, from this rank's part in ``pooled``. It has no gradient."""

    def combine(column: Sequence[Tensor]) -> Tensor:
        count, _, squares = pooled(column)
        return squares / (count - correction).clamp_min(1)

    return combined("variance", [moments], combine, moments[0])


@eager
def largest(own: Tensor) -> Tensor:
    """Return the maximum over all ranks."""
    if _is_number(own):
        return _of_numbers("max", [own], lambda column: math.nan if any(map(math.isnan, column)) else max(column), own)
    return combined("max", [own], lambda column: torch.stack(column).amax(0), own)


@eager
def first(own: Tensor) -> Tensor:
    """Return what the first rank has."""
    return of_each_rank(own)[0][0].clone()


@eager
def before_and_in_all(count: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sum of a count over the ranks before this one, and over all."""
    counts = torch.stack(of_each_rank(count)[0])
    return counts[: dist.get_rank()].sum(), counts.sum()


@eager
def joined(*rows: Tensor) -> tuple[list[Tensor], slice]:
    """Return each tensor with the rows of every rank, and where this rank's lie among them."""
    columns = of_each_rank(*rows)
    start = sum([len(x) for x in columns[0][: dist.get_rank()]])
    return [torch.cat(column) for column in columns], slice(start, start + len(rows[0]))


class _Gathered(torch.autograd.Function):
    """Gives this rank's rows the gradient of all ranks' uses of them."""

    @staticmethod
    def forward(ctx: Any, own: Tensor) -> Tensor:
        (rows,), ctx.own = joined(own)
        return rows

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return plain(total(grad.clone()))[ctx.own]


@eager
def gathered(own: Tensor) -> Tensor:
    """Return the rows of every rank. Their gradient takes a collective."""
    note_local_use(own)
    rows: Tensor = _Gathered.apply(own)  # type: ignore[no-untyped-call]
    return rows
