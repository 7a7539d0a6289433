"""What one run says to the other ranks. Every call blocks.

MPI hangs or corrupts memory if the ranks' calls differ, so each collective starts with an all-gather of
notes that say what each rank is about to do. A run that ends, in any way, says so in one more note.
All ranks see the same notes, so at the first disagreement all stop, and the channel is ready for the
next run. A Send does not wait for its Recv: it puts a note before its data, and a run's end puts a
last note to every rank, so that no Recv waits for a rank that has stopped.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from executors.collective.channel import Channel, mpi
from graph.errors import NodeError
from graph.groups import ALL_GATHER, ALL_REDUCE, BROADCAST, RECV, REDUCE_SCATTER, SEND
from graph.primitives.indexing import COMBINERS
from graph.primitives.reduction import widened
from graph.types import Array, DType, TensorType

AT, FINISHED, FAILED = range(3)
_NOTE = struct.Struct("<BqI243s")  # the checksum tells apart texts that were cut short
_OTHERS = "the other ranks"


class Note(NamedTuple):
    state: int
    number: int  # of a Send, its bytes; of an end, the Sends less the Recvs
    text: str

    def packed(self) -> bytes:
        text = self.text.encode(errors="replace")
        return _NOTE.pack(self.state, self.number, zlib.crc32(text), text)

    @classmethod
    def unpacked(cls, data: bytearray, index: int = 0) -> Note:
        state, number, _, text = _NOTE.unpack_from(data, index * _NOTE.size)
        return cls(state, number, text.rstrip(b"\0").decode(errors="replace"))

    def __str__(self) -> str:
        return (f"is at {self.text}", "has finished its run", f"failed: {self.text}")[self.state]


@lru_cache(maxsize=1024)
def _announcement(op: str, dtype: DType, shape: tuple[int, ...], settings: tuple[Any, ...]) -> bytes:
    text = ", ".join([str(TensorType(dtype, shape)), *(f"{name}={value}" for name, value in settings)])
    return Note(AT, 0, f"{op.removeprefix('hybrid::')}({text})").packed()


def _raw(x: Array) -> Array:
    """A view of a dense array as bytes, since MPI knows few of the dtypes."""
    return x.reshape(-1).view(np.uint8)


def _dense(x: Array) -> Array:
    return np.asarray(x, order="C")


class Exchange:
    def __init__(self, channel: Channel) -> None:
        self.channel, self.comm = channel, channel.comm
        self._sending: list[Any] = []
        self._balance = 0
        self._ended: dict[int, Note] = {}  # the last notes that have come
        self._has_diverged = False

    def perform(self, op: str, x: Array, attributes: Mapping[str, Any]) -> Array:
        size = self.channel.size
        if self.channel.is_broken:
            raise NodeError("an earlier run lost touch with the other ranks: restart all of them")
        if attributes.get("ranks", size) != size:
            raise NodeError(f"it was built for {attributes['ranks']} ranks, but there are {size}")
        if (named := attributes.get("peer", attributes.get("root", 0))) >= size:
            raise NodeError(f"there is no rank {named} among {size}")
        if op not in (SEND, RECV):
            self._agree(_announcement(op, x.dtype, x.shape, tuple(sorted(attributes.items()))))
        return _OPERATIONS[op](self, x, **attributes)

    def _share(self, note: bytes) -> bytearray:
        notes = bytearray(len(note) * self.channel.size)
        self.channel.wait(self.comm.Iallgather(note, notes), _OTHERS)
        return notes

    def _agree(self, note: bytes) -> None:
        if (notes := self._share(note)) != note * self.channel.size:
            self._has_diverged = True
            raise _disagreement(self._unpacked(notes))

    def _unpacked(self, notes: bytearray) -> list[Note]:
        return [Note.unpacked(notes, rank) for rank in range(self.channel.size)]

    def _stacked(self, x: Array) -> Array:
        parts = np.empty((self.channel.size, *x.shape), x.dtype)
        self.channel.wait(self.comm.Iallgather(_raw(_dense(x)), _raw(parts)), _OTHERS)
        return parts

    def all_gather(self, x: Array, *, ranks: int, axis: int = 0) -> Array:
        return np.concatenate(self._stacked(x), axis)

    def all_reduce(self, x: Array, *, reduction: str = "sum") -> Array:
        wide = _dense(widened(x))
        if _loses_nan(wide, reduction):
            with np.errstate(invalid="ignore"):
                return np.asarray(COMBINERS[reduction].reduce(self._stacked(wide)), x.dtype)
        total = np.empty_like(wide)
        self.channel.wait(self.comm.Iallreduce(wide, total, getattr(mpi(), reduction.upper())), _OTHERS)
        return total.astype(x.dtype, copy=False)

    def reduce_scatter(self, x: Array, *, ranks: int, axis: int = 0, reduction: str = "sum") -> Array:
        if _loses_nan(wide := widened(x), reduction):
            return np.split(self.all_reduce(x, reduction=reduction), ranks, axis)[self.channel.rank]
        shares = _dense(np.stack(np.split(wide, ranks, axis)))
        total: Array = np.empty_like(shares[0])
        request = self.comm.Ireduce_scatter_block(shares, total, getattr(mpi(), reduction.upper()))
        self.channel.wait(request, _OTHERS)
        return total.astype(x.dtype, copy=False)

    def broadcast(self, x: Array, *, root: int = 0) -> Array:
        data = _dense(x) if root == self.channel.rank else np.empty(x.shape, x.dtype)
        self.channel.wait(self.comm.Ibcast(_raw(data), root), _OTHERS)
        return data

    def send(self, x: Array, *, peer: int) -> Array:
        self._sending = [request for request in self._sending if not request.Test()]
        note = Note(AT, x.nbytes, str(TensorType(x.dtype, x.shape)))
        self._sending += [self.comm.Isend(note.packed(), peer), self.comm.Isend(_raw(_dense(x)), peer)]
        self._balance += 1
        return x

    def recv(self, like: Array, *, peer: int) -> Array:
        if (message := self._next_from(peer)) is None:
            raise NodeError(f"rank {peer} {self._ended[peer]}")
        self._balance -= 1
        if message[0] != (wanted := str(TensorType(like.dtype, like.shape))):
            raise NodeError(f"rank {peer} sent {message[0]}, not {wanted}")
        return message[1].view(like.dtype).reshape(like.shape)

    def _next_from(self, peer: int) -> tuple[str, Array] | None:
        """The type and the bytes of its next Send, or None if its run has ended."""
        self.channel.wait(self.comm.Irecv(packed := bytearray(_NOTE.size), peer), f"rank {peer}")
        if (note := Note.unpacked(packed)).state != AT:
            self._ended[peer] = note
            return None
        data = np.empty(note.number, np.uint8)
        self.channel.wait(self.comm.Irecv(data, peer), f"rank {peer}")
        return note.text, data

    def end(self, failure: str | None) -> None:
        """Raises unless the run succeeded on every rank."""
        channel = self.channel
        if channel.is_broken:
            channel.abandon(*self._sending)
            raise NodeError("an earlier run lost touch with the other ranks: restart all of them")
        last = Note(FINISHED if failure is None else FAILED, self._balance, failure or "").packed()
        try:
            self._sending += [self.comm.Isend(last, peer) for peer in range(channel.size)]
            notes = [] if self._has_diverged else self._unpacked(self._share(last))
            for peer in range(channel.size):
                while peer not in self._ended:
                    self._next_from(peer)
            for request in self._sending:
                channel.wait(request, _OTHERS)
        except BaseException:
            channel.abandon(*self._sending)
            raise
        if any(note.state != FINISHED for note in notes):
            raise _disagreement(notes)
        if unread := sum(note.number for note in notes):
            raise NodeError(f"no Recv took {unread} of the values that were sent")


def _loses_nan(x: Array, reduction: str) -> bool:
    """MPI's maximum and minimum compare, so whether NaN wins depends on the rank that has it."""
    return reduction in ("max", "min") and x.dtype.kind == "f"


def _disagreement(notes: list[Note]) -> NodeError:
    if failed := [f"rank {rank} {note}" for rank, note in enumerate(notes) if note.state == FAILED]:
        return NodeError("; ".join(failed))
    first_with = {note[::2]: rank for rank, note in reversed(list(enumerate(notes)))}
    listed = ", and ".join(f"rank {rank} {notes[rank]}" for rank in sorted(first_with.values()))
    return NodeError(f"the ranks disagree: {listed}")


_OPERATIONS: dict[str, Callable[..., Array]] = {
    ALL_REDUCE: Exchange.all_reduce,
    ALL_GATHER: Exchange.all_gather,
    REDUCE_SCATTER: Exchange.reduce_scatter,
    BROADCAST: Exchange.broadcast,
    SEND: Exchange.send,
    RECV: Exchange.recv,
}
