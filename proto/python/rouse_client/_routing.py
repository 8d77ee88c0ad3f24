"""Joins the routed experts of a stream. numpy is imported only if this is called."""

import importlib
from collections.abc import Iterable
from typing import Any

from . import rouse_pb2 as pb


def routed_experts(replies: Iterable[pb.GenerateReply], status: pb.StatusReply) -> list[Any]:
    """For each sample, a numpy array of int32: [tokens][layers with a router][experts of a token].

    `replies` are all those of a request with `return_routed_experts`.
    """
    if not status.expert_layers:
        raise ValueError("the server's model has no experts, or is still loading")
    numpy = importlib.import_module("numpy")
    shared = b""
    pieces: dict[int, list[bytes]] = {}
    for reply in replies:
        shared += reply.prompt_routed_experts
        for delta in reply.samples:
            pieces.setdefault(delta.index, []).append(delta.routed_experts)
    shape = -1, status.expert_layers, status.experts_per_token
    return [
        numpy.frombuffer(b"".join([shared, *own]), "<u2").astype("int32").reshape(shape)
        for _, own in sorted(pieces.items())
    ]
