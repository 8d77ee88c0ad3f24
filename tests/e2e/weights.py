"""Checkpoints of one shape with different values, and their updates over the bare protocol."""

import shutil

import torch
from models import random_ids
from safetensors.torch import load_file, save_file
from server import Server
from wire import Client

PROMPT = random_ids(70)  # several blocks
SETTINGS = {"max_tokens": 12, "ignore_eos": True, "seed": 5, "logprobs": 2}
FLAGS = ("--kv-cache-memory-bytes=4M", "--max-num-seqs=16", "--max-num-batched-tokens=64")


def read_tensors(folder):
    return {
        k: v for file in sorted(folder.glob("*.safetensors")) for k, v in load_file(file).items()
    }


def write_folder(folder, tensors, like):
    folder.mkdir(exist_ok=True)
    shutil.copy(like / "config.json", folder)
    save_file(
        {name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors"
    )
    return folder


def perturbed(tensors, seed):
    generator = torch.Generator().manual_seed(seed)
    return {
        name: tensor + 0.03 * torch.randn(tensor.shape, generator=generator)
        if tensor.is_floating_point()
        else tensor
        for name, tensor in tensors.items()
    }


def probe(client):
    return client.generate(PROMPT, **SETTINGS).bits


def cold_start(folder, *flags):
    with Server(folder, *FLAGS, *flags) as server, Client(server) as client:
        return probe(client)


def manifest(tensors):
    return [
        {"name": name, "dtype": str(tensor.dtype).removeprefix("torch."), "shape": tensor.shape}
        for name, tensor in tensors.items()
    ]


def raw(tensor):
    return tensor.contiguous().flatten().view(torch.uint8).numpy().tobytes()


class Update:
    """An update that has been begun. Its lease is the open call."""

    def __init__(self, client, tensors, **fields):
        self.client, self.tensors = client, tensors
        self.lease = client.await_reply(
            client.start_command("BeginUpdate", tensors=manifest(tensors), **fields)
        )
        assert self.lease.replies, self.lease.message
        self.id = self.lease.replies[0].update_id

    def start_piece(self, name, offset=0, size=None):
        data = raw(self.tensors[name])[offset:][:size]
        piece = {"name": name, "offset": offset, "size": len(data)}
        return self.client.start_command("WriteTensors", [data], update_id=self.id, pieces=[piece])

    def write(self, names=None, piece_bytes=1 << 20):
        calls = [
            self.start_piece(name, offset, piece_bytes)
            for name in (self.tensors if names is None else names)
            for offset in range(0, self.tensors[name].nbytes, piece_bytes)
        ]
        for call in calls:
            self.client.finish(call)
        return self

    def finish(self, **fields):
        reply = self.client.command("FinishUpdate", update_id=self.id, **fields)
        self.client.finish(self.lease)
        return reply


def update(client, tensors, piece_bytes=1 << 20, **fields):
    return Update(client, tensors).write(piece_bytes=piece_bytes).finish(**fields)
