"""Serve opens a gRPC port in each replica on every interface, and has no setting for its address."""

import grpc
from ray.serve._private import replica


def keep_on_loopback() -> None:
    """Ray calls this as a worker starts, before the worker can become a replica."""
    add_port = replica.add_port_to_grpc_server

    def add_loopback_port(server: grpc.aio.Server, address: str) -> int:
        return add_port(server, f"127.0.0.1:{address.rpartition(':')[2]}")

    replica.add_port_to_grpc_server = add_loopback_port
