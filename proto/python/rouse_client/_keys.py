"""The keys that a channel presents, as docs/access.md describes them."""

import hashlib
import os
import re
from dataclasses import dataclass, field

import zmq
from zmq.auth.certs import load_certificate

Path = str | os.PathLike[str]
Options = dict[int, bytes]  # of a socket
Z85 = re.compile(rb"[-0-9a-zA-Z.:+=^!/*?&<>()\[\]{}@%$#]{40}")


class Refused(Exception):
    """Trying again would not help. The text goes on from "the server at ENDPOINT"."""


@dataclass(frozen=True)
class Keys:
    plain: Options = field(repr=False)
    curve: Options = field(repr=False)

    def choose(self, mechanism: bytes) -> Options:
        """For a server that greets with that name."""
        if mechanism == b"CURVE" and not self.curve:
            raise Refused("needs a key; give it with rpc_key= or ROUSE_RPC_KEY")
        if mechanism != b"CURVE" and self.curve:
            raise Refused("has no --rpc-key, and so cannot prove itself to a client that has one")
        if mechanism == b"PLAIN" and not self.plain:
            raise Refused("needs its API key; give it with api_key= or VLLM_API_KEY")
        return self.plain if mechanism == b"PLAIN" else self.curve


def _read(path: Path) -> tuple[bytes, bytes | None]:
    public, secret = load_certificate(os.path.expanduser(path))
    if not (Z85.fullmatch(public) and Z85.fullmatch(secret or public)):
        raise ValueError(f"{path} has a key that is not 40 characters of Z85")
    return public, secret


def _curve(rpc_key: Path | None, rpc_server_key: Path | None) -> Options:
    if rpc_key is None:
        if rpc_server_key is not None:
            raise ValueError("rpc_server_key needs this client's rpc_key")
        return {}
    public, secret = _read(rpc_key)
    if not secret:
        raise ValueError(f"{rpc_key} has no secret-key, as the .key_secret of `rouse keygen` has")
    if zmq.curve_public(secret) != public:
        raise ValueError(f"{rpc_key} lacks the public-key of its secret-key")
    server = public if rpc_server_key is None else _read(rpc_server_key)[0]
    return {zmq.CURVE_SERVERKEY: server, zmq.CURVE_PUBLICKEY: public, zmq.CURVE_SECRETKEY: secret}


def load_keys(api_key: str | None, rpc_key: Path | None, rpc_server_key: Path | None) -> Keys:
    """The environment stands in for None. An empty string means no key."""
    if api_key is None:
        api_key = os.environ.get("VLLM_API_KEY")
    if rpc_key is None:
        rpc_key = os.environ.get("ROUSE_RPC_KEY")
    if rpc_server_key is None and rpc_key:
        rpc_server_key = os.environ.get("ROUSE_RPC_SERVER_KEY")
    plain: Options = {}
    if api_key:
        digest = hashlib.sha256(api_key.strip().encode()).digest()
        plain = {zmq.PLAIN_USERNAME: b"rouse", zmq.PLAIN_PASSWORD: digest}
    return Keys(plain, _curve(rpc_key or None, rpc_server_key or None))
