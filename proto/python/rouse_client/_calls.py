"""What the blocking and the asyncio channels share."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from google.protobuf.message import Message

from ._keys import Path, load_keys
from ._status import CANCELLED, RpcError, Status, StatusCode
from ._transport import Data, Delivery, Transport

Request = TypeVar("Request", bound=Message)
Reply = TypeVar("Reply", bound=Message)


class BaseChannel:
    def __init__(
        self,
        endpoint: str = "tcp://127.0.0.1:7683",
        *,
        api_key: str | None = None,
        rpc_key: Path | None = None,
        rpc_server_key: Path | None = None,
    ) -> None:
        """`endpoint` is the server's --rpc, or HOST:PORT. The first call connects to it.

        `rpc_key` is this client's NAME.key_secret, and `rpc_server_key` the server's NAME.key, if
        it has another pair. The defaults are $VLLM_API_KEY, $ROUSE_RPC_KEY and
        $ROUSE_RPC_SERVER_KEY.
        """
        keys = load_keys(api_key, rpc_key, rpc_server_key)
        self._transport = Transport(endpoint if "://" in endpoint else f"tcp://{endpoint}", keys)
        weakref.finalize(self, self._transport.close).atexit = False


@dataclass(frozen=True)
class Method(Generic[Request, Reply]):
    """An RPC on a channel. A stub is a set of these."""

    channel: BaseChannel
    path: str  # such as "/rouse.Inference/Status"
    request_type: type[Request]
    reply_type: type[Reply]


class BaseStream(Generic[Reply]):
    """An open call. The transport does not refer to it, so dropping it can cancel the call."""

    _id = 0  # until the call has started

    def __init__(
        self,
        method: Method[Request, Reply],
        request: Request,
        deliver: Callable[[Delivery], object],
        timeout: float | None,
        wait_for_ready: bool,
        data: Data | None,
    ) -> None:
        # Another message's bytes might well parse, and mean something else.
        expected = method.request_type.DESCRIPTOR.full_name
        if not isinstance(request, Message) or request.DESCRIPTOR.full_name != expected:
            raise TypeError(f"{method.path} takes a {expected}, not a {type(request).__name__}")
        self._channel = method.channel  # which this keeps open
        self._reply_type = method.reply_type
        self._status: Status | None = None  # once the reader has come to the end, or cancelled
        self._id = self._channel._transport.start(
            method.path, request.SerializeToString(), deliver, timeout, wait_for_ready, data
        )

    def cancel(self) -> bool:
        """Stops the call; further reads raise CANCELLED. Returns false if it was over already."""
        if not self._id or self._status:
            return False
        self._status = CANCELLED
        self._channel._transport.cancel(self._id)
        return True

    def __del__(self) -> None:
        self.cancel()

    def _accept(self, delivery: Delivery) -> Reply | None:
        """The reply, or None at a good end."""
        if self._status is None:
            if isinstance(delivery, bytes):
                return self._reply_type.FromString(delivery)
            self._status = delivery
        if self._status.code != StatusCode.OK:
            raise RpcError(*self._status)
        return None


def only(replies: list[Reply]) -> Reply:
    if len(replies) != 1:
        raise RpcError(StatusCode.INTERNAL, f"the server sent {len(replies)} replies, not one")
    return replies[0]
