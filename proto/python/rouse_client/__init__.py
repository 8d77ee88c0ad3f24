"""A client of the Rouse inference server, shaped like gRPC's. `aio` has the same for asyncio."""

from . import aio
from . import rouse_pb2 as pb
from ._blocking import Channel, Stream
from ._control import ControlStub
from ._inference import InferenceStub
from ._routing import routed_experts
from ._status import RpcError, StatusCode

__all__ = [
    "Channel",
    "ControlStub",
    "InferenceStub",
    "RpcError",
    "StatusCode",
    "Stream",
    "aio",
    "pb",
    "routed_experts",
]
