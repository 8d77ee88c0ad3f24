"""Carries calls over ZeroMQ as docs/protocol.md says. Requests and replies are bytes here.

One thread owns the connection, the open calls and their deadlines, so these hold whatever the
caller's threads or event loop are doing. Other threads only put orders in its queue.
"""

import contextlib
import heapq
import itertools
import math
import os
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass

import zmq
from google.protobuf.message import DecodeError

from . import rouse_pb2 as pb
from ._connection import Connection
from ._keys import Keys
from ._status import CANCELLED, Status, StatusCode

RETRY_SECONDS = 0.1  # between tries of a server that is absent or starting
MAX_FRAME_BYTES = 256 << 20  # a larger one would cost all calls their connection
BATCH = 256  # replies in a row, before orders and deadlines get their turn

Delivery = bytes | Status  # a call gets its replies, and then exactly one status
Data = bytes | bytearray | memoryview  # a call's third frame


@dataclass(eq=False)
class Call:
    id: int
    method: str
    frames: list[bytes | memoryview]  # the request, and perhaps its data
    deliver: Callable[[Delivery], object]  # runs on the transport's thread, and must not block
    deadline: float = math.inf  # on time.monotonic()
    wait_for_ready: bool = False


class Dispatcher:
    """The state of the transport's thread."""

    def __init__(self, endpoint: str, keys: Keys, ids: "itertools.count[int]") -> None:
        self.endpoint = endpoint
        self.keys = keys
        self.ids = ids
        self.context = zmq.Context()
        self.connection: Connection | None = None  # made when a call needs it
        self.ready = False  # this connection's server has been seen serving
        self.retry_at = 0.0  # when to try again for calls that wait for that; inf while trying
        self.unsent: dict[int, Call] = {}  # they wait for the connection
        self.held: dict[int, Call] = {}  # they wait for the server to be ready
        self.sent: dict[int, Call] = {}
        self.deadlines: list[tuple[float, int]] = []  # a heap, with calls that have ended too

    def add(self, call: Call) -> None:
        if (size := max(map(len, call.frames))) > MAX_FRAME_BYTES:
            reason = f"the request has {size} bytes, which is too many to send"
            call.deliver(Status(StatusCode.RESOURCE_EXHAUSTED, reason))
            return
        (self.held if call.wait_for_ready else self.unsent)[call.id] = call
        if call.deadline < math.inf:
            heapq.heappush(self.deadlines, (call.deadline, call.id))

    def abandon(self, call_id: int, status: Status) -> None:
        if self.connection and call_id in self.sent:
            header = pb.CallHeader(call_id=call_id, cancel=True)
            self.connection.send(header.SerializeToString())
        for calls in (self.unsent, self.held, self.sent):
            if call := calls.pop(call_id, None):
                call.deliver(status)

    def fail(self, calls: dict[int, Call], status: Status) -> None:
        while calls:
            calls.popitem()[1].deliver(status)

    def expire(self) -> None:
        while self.deadlines and self.deadlines[0][0] <= time.monotonic():
            call_id = heapq.heappop(self.deadlines)[1]
            reason = "the deadline has passed"
            if call_id not in self.sent:
                reason += f", and no server at {self.endpoint} was ready"
            self.abandon(call_id, Status(StatusCode.DEADLINE_EXCEEDED, reason))
        tables = (self.unsent, self.held, self.sent)
        if len(self.deadlines) > 1024 + 2 * sum(map(len, tables)):
            self.deadlines = sorted(d for d in self.deadlines if any(d[1] in t for t in tables))

    def probe(self) -> None:
        """Asks whether the held calls may go. A server listens long before its model is loaded."""

        def deliver(delivery: Delivery) -> None:
            if isinstance(delivery, bytes):
                state = pb.StatusReply.FromString(delivery).state
                self.ready = state not in (pb.STARTING, pb.STOPPING)
            else:
                self.retry_at = time.monotonic() + RETRY_SECONDS

        self.retry_at = math.inf
        self.add(Call(next(self.ids), "/rouse.Inference/Status", [b""], deliver))

    def send(self) -> None:
        if self.ready:
            self.unsent.update(self.held)
            self.held.clear()
        elif self.held and self.retry_at <= time.monotonic():
            self.probe()
        if self.unsent and not self.connection:
            self.connect()
        if not (self.connection and self.connection.established):
            return
        for call in self.unsent.values():
            header = pb.CallHeader(call_id=call.id, method=call.method)
            if (left := call.deadline - time.monotonic()) < 1e8:
                header.timeout_ms = max(math.ceil(1000 * left), 0)
            self.connection.send(header.SerializeToString(), *call.frames)
            call.frames = []
        self.sent.update(self.unsent)
        self.unsent.clear()

    def connect(self) -> None:
        try:
            self.connection = Connection(self.context, self.endpoint, self.keys)
        except zmq.ZMQError as error:
            reason = f"cannot connect to {self.endpoint}: {zmq.strerror(error.errno or 0)}"
            reason += "; an endpoint looks like tcp://127.0.0.1:7683"
            for calls in (self.unsent, self.held):
                self.fail(calls, Status(StatusCode.INVALID_ARGUMENT, reason))

    def disconnect(self, reason: str) -> None:
        """A call that was sent may have run, so it is never sent again. Held calls wait on."""
        if self.connection:
            self.connection.close()
            self.connection, self.ready = None, False
            for calls in (self.unsent, self.sent):
                self.fail(calls, Status(StatusCode.UNAVAILABLE, reason))

    def receive(self) -> None:
        if not (connection := self.connection):
            return
        connection.read_events()
        at_most = sys.maxsize if connection.ended else BATCH  # its last replies still count
        try:
            for frames in connection.replies(at_most):
                self.route(pb.ReplyHeader.FromString(frames[0]), frames[1:])
        except DecodeError:
            self.disconnect(f"what answers at {self.endpoint} is not a Rouse server")
        if connection.refusal:
            reason = f"the server at {self.endpoint} {connection.refusal}"
            for calls in (self.unsent, self.held):
                self.fail(calls, Status(StatusCode.UNAUTHENTICATED, reason))
        if connection.ended and connection.established:
            self.disconnect(f"the server at {self.endpoint} went away")
        elif connection.ended:
            self.disconnect(f"no server answers at {self.endpoint}")

    def route(self, header: pb.ReplyHeader, replies: list[bytes]) -> None:
        if call := self.sent.get(header.call_id):  # or else a keep-alive, or a call given up
            for reply in replies:
                call.deliver(reply)
            if header.HasField("code"):
                del self.sent[call.id]
                call.deliver(Status(StatusCode(header.code), header.message))

    def sleep(self, bell: int) -> None:
        """Returns when the bell has rung, the server has sent something, or something is due."""
        due = self.deadlines[0][0] if self.deadlines else math.inf
        if self.held:
            due = min(due, self.retry_at)
        poller = zmq.Poller()
        poller.register(bell, zmq.POLLIN)
        if self.connection:
            due = min(due, self.connection.give_up_at)
            poller.register(self.connection.socket, zmq.POLLIN)
            poller.register(self.connection.monitor, zmq.POLLIN)
        poller.poll(math.ceil(1000 * min(max(due - time.monotonic(), 0), 3600)))

    def close(self, status: Status) -> None:
        for calls in (self.unsent, self.held, self.sent):
            self.fail(calls, status)
        if self.connection:
            self.connection.close()
        self.context.destroy(0)


class Transport:
    """What other threads may call."""

    def __init__(self, endpoint: str, keys: Keys) -> None:
        self._ids = itertools.count(1)
        self._pid = os.getpid()
        # A call to start, the id of one to cancel, or None to close. Putting one takes no lock, so
        # a finalizer may do it, whatever it has interrupted.
        self._orders: queue.SimpleQueue[Call | int | None] = queue.SimpleQueue()
        self._closing = threading.Lock()  # so that no call is queued behind the order to close
        self._closed = False
        self._bell, self._rope = os.pipe()  # open for as long as anyone could ring
        for end in (self._bell, self._rope):
            os.set_blocking(end, False)
            weakref.finalize(self, os.close, end).atexit = False
        dispatcher = Dispatcher(endpoint, keys, self._ids)
        self._thread = threading.Thread(
            target=self._run, args=[dispatcher], name="rouse", daemon=True
        )
        self._thread.start()

    def start(
        self,
        method: str,
        request: bytes,
        deliver: Callable[[Delivery], object],
        timeout: float | None,
        wait_for_ready: bool,
        data: Data | None,
    ) -> int:
        if os.getpid() != self._pid:
            raise RuntimeError("a channel does not survive a fork; open one in each process")
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        if math.isnan(deadline):
            raise ValueError("timeout is NaN")
        frames: list[bytes | memoryview] = [request]
        if data is not None:
            frames.append(memoryview(data).cast("B"))
        call = Call(next(self._ids), method, frames, deliver, deadline, wait_for_ready)
        with self._closing:
            if self._closed:
                raise ValueError("the channel is closed")
            self._order(call)
        return call.id

    def cancel(self, call_id: int) -> None:
        self._order(call_id)

    def close(self) -> None:
        """Cancels the open calls soon. `join` waits for that."""
        if os.getpid() == self._pid:
            with self._closing:
                self._closed = True
                self._order(None)

    def join(self) -> None:
        self._thread.join()

    def _order(self, order: Call | int | None) -> None:
        self._orders.put(order)
        with contextlib.suppress(BlockingIOError):  # it is ringing already
            os.write(self._rope, b"\0")

    def _obey(self, dispatcher: Dispatcher) -> bool:
        """Returns false for the order to close."""
        with contextlib.suppress(BlockingIOError):
            os.read(self._bell, 4096)
        for _ in range(self._orders.qsize()):
            order = self._orders.get()
            if order is None:
                return False
            if isinstance(order, Call):
                dispatcher.add(order)
            else:
                dispatcher.abandon(order, CANCELLED)
        return True

    def _run(self, dispatcher: Dispatcher) -> None:
        status = Status(StatusCode.CANCELLED, "the channel was closed")
        try:
            while self._obey(dispatcher):
                dispatcher.receive()
                dispatcher.expire()
                dispatcher.send()
                dispatcher.sleep(self._bell)
        except Exception as error:  # nobody may be left waiting for this thread
            status = Status(StatusCode.INTERNAL, f"the channel failed: {error!r}")
            self.close()
            while self._obey(dispatcher):
                pass
        dispatcher.close(status)
