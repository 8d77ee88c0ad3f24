"""Ranks on two nodes under mpirun. The nodes are network namespaces, and the link can be cut."""

import pytest
from nodes import Nodes
from server import Server, wait_until
from wire import Client

LONG_CONTEXT = ["--hf-overrides", '{"max_position_embeddings": 262144}']
SETTINGS = {"max_tokens": 300, "seed": 1, "logprobs": 1, "ignore_eos": True}


@pytest.fixture
def nodes():
    with Nodes() as nodes:
        yield nodes


@pytest.fixture(scope="module")
def expected(tiny):
    with Server(tiny, "--threads=1", *LONG_CONTEXT) as server, Client(server) as client:
        return client.generate([5, 6], **SETTINGS).bits


def hosts_of(server):
    return [rank["host"] for rank in server.status()["ranks"]]


def check_empty(nodes, *names):
    wait_until(lambda: not any(map(nodes.processes, names or ("node-a", "node-b"))), 10)


def test_two_nodes_give_the_bits_of_one(nodes, tiny, expected):
    with nodes.serve(tiny, "-tp=3", *LONG_CONTEXT) as server, Client(server) as client:
        assert hosts_of(server) == ["node-a", "node-a", "node-b"]
        assert client.generate([5, 6], **SETTINGS).bits == expected
    check_empty(nodes)


def test_a_node_that_is_cut_off_empties_itself_and_is_used_again(nodes, tiny, expected):
    with nodes.serve(tiny, *LONG_CONTEXT) as server, Client(server) as client:
        nodes.cut()
        call = client.submit([5, 6], **SETTINGS)
        wait_until(lambda: not nodes.processes("node-b"), 15)
        wait_until(lambda: "No route to host" in server.log)
        nodes.mend()
        assert client.finish(call).bits == expected
        assert hosts_of(server) == ["node-a", "node-b"]
    check_empty(nodes)
