"""The gRPC API."""

from loramux.api.rpc.server import create_server

__all__ = ["create_server"]
