"""One attempt to reach a server, and the one connection that may come of it."""

import contextlib
import itertools
import math
import time
from collections.abc import Iterator

import zmq
from zmq.utils.monitor import parse_monitor_message

from ._keys import Keys, Options, Refused

CONNECT_SECONDS = 20  # ZeroMQ has a limit too, which a peer of another protocol escapes
OPTIONS = {
    zmq.LINGER: 0,
    zmq.SNDHWM: 0,
    zmq.RCVHWM: 0,
    # ZeroMQ would hand what is still queued to the next server, so it must never reconnect. With -1
    # it would not, but it would also drop the replies that have arrived and are unread.
    zmq.RECONNECT_IVL: 10**9,
    # A host that vanishes without closing the connection is noticed within a minute.
    zmq.TCP_KEEPALIVE: 1,
    zmq.TCP_KEEPALIVE_IDLE: 30,
    zmq.TCP_KEEPALIVE_INTVL: 10,
    zmq.TCP_KEEPALIVE_CNT: 3,
}
EVENTS = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_HANDSHAKE_FAILED_AUTH
EVENTS |= zmq.EVENT_CONNECT_RETRIED | zmq.EVENT_DISCONNECTED
OPENING = b"\xff" + bytes(8) + b"\x7f\x03"  # as much of a greeting as makes a server send its own
MECHANISM = slice(12, 32)  # its place in the greeting (ZeroMQ's RFC 23)

_monitors = itertools.count()


def waiting_messages(socket: "zmq.Socket[bytes]", at_most: int) -> Iterator[list[bytes]]:
    try:
        for _ in range(at_most):
            yield socket.recv_multipart(zmq.NOBLOCK)
    except zmq.Again:
        return


class Connection:
    """ZeroMQ hangs up on the wrong kind of key without a word, as a tunnel does that has no server
    at its end. So a raw socket first reads the server's greeting, which names the kind."""

    def __init__(
        self, context: "zmq.Context[zmq.Socket[bytes]]", endpoint: str, keys: Keys
    ) -> None:
        self.established = False  # stays true when it has ended
        self.ended = False
        self.refusal = ""  # why it has ended, if that is for its keys
        self.give_up_at = time.monotonic() + CONNECT_SECONDS
        self._context, self._endpoint, self._keys = context, endpoint, keys
        self._greeting = b""
        self._greeted = False
        self._open(zmq.STREAM, {})

    def _open(self, kind: int, keys: Options) -> None:
        self.socket = self._context.socket(kind)
        for option, value in OPTIONS.items():
            self.socket.set(option, value)
        self.socket.set(zmq.IPV6, "[" in self._endpoint)
        # pyzmq would name it after a descriptor, which the last connection's may still hold.
        self.monitor = self.socket.get_monitor_socket(EVENTS, f"inproc://{next(_monitors)}")
        try:
            for name, key in keys.items():
                self.socket.set(name, key)
            self.socket.connect(self._endpoint)
        except zmq.ZMQError:
            self.close()
            raise

    def send(self, *frames: bytes | memoryview) -> None:
        """A large frame is not copied: ZeroMQ keeps a reference until it has gone."""
        try:
            self.socket.send_multipart(frames, zmq.NOBLOCK, copy=False)
        except zmq.Again:  # the queue has no limit, so ZeroMQ has given the connection up
            self.give_up_at = 0

    def replies(self, at_most: int) -> Iterator[list[bytes]]:
        return waiting_messages(self.socket, at_most if self._greeted else 0)

    def read_events(self) -> None:
        try:
            if not self._greeted:
                self._read_greeting()
            for message in waiting_messages(self.monitor, 16):
                self._note(parse_monitor_message(message)["event"])
        except Refused as refusal:
            self.ended, self.refusal = True, str(refusal)
        self.ended |= self.give_up_at <= time.monotonic()

    def _read_greeting(self) -> None:
        for peer, data in waiting_messages(self.socket, 64):
            self._greeting += data
            if not data:  # the connection has begun, or ended
                with contextlib.suppress(zmq.ZMQError):
                    self.socket.send_multipart([peer, OPENING], zmq.NOBLOCK)
        if self._greeting[:1] not in (b"", OPENING[:1]):
            self.ended = True
        elif len(self._greeting) >= MECHANISM.stop:
            keys = self._keys.choose(self._greeting[MECHANISM].rstrip(b"\0"))
            self.close()
            self._greeted = True
            self._open(zmq.DEALER, keys)

    def _note(self, event: int) -> None:
        curve = self._keys.curve
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self.established, self.give_up_at = True, math.inf
        elif event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            what = "rpc_key; its --rpc-allow must list the public key" if curve else "API key"
            raise Refused(f"refused this {what}")
        elif event == zmq.EVENT_DISCONNECTED and curve and self._greeted and not self.established:
            advice = "name its public key with rpc_server_key= or ROUSE_RPC_SERVER_KEY"
            raise Refused(f"does not have the key that was expected of it; {advice}")
        else:
            self.ended = True

    def close(self) -> None:
        self.socket.disable_monitor()
        self.monitor.close(0)
        self.socket.close()
