"""Calls any RPC by name, from its descriptor."""

from typing import Any

import grpc
import pytest
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from loramux.v1 import account_pb2, adapters_pb2, inference_pb2, tenants_pb2

METHODS = {
    method.name: method
    for module in (inference_pb2, adapters_pb2, tenants_pb2, account_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}


class Rpcs:
    def __init__(self, channel: grpc.Channel, key: str | None) -> None:
        self.channel = channel
        self.metadata = [("authorization", f"Bearer {key}")] if key else []

    def __call__(self, rpc: str, /, **fields: Any) -> Any:
        """The response, or a list of them from a streaming RPC."""
        return self.send(rpc, [GetMessageClass(METHODS[rpc].input_type)(**fields)])

    def send(self, rpc: str, requests: Any, timeout: float = 120) -> Any:
        responses = list(self.start(rpc, requests, timeout))
        return responses if METHODS[rpc].server_streaming else responses[0]

    def start(self, rpc: str, requests: Any, timeout: float = 120) -> Any:
        """`requests` are messages or their bytes. On the wire, every kind of RPC is a pair of streams."""
        method = METHODS[rpc]
        call = self.channel.stream_stream(
            f"/{method.containing_service.full_name}/{rpc}",
            lambda request: request.SerializeToString() if isinstance(request, Message) else request,
            GetMessageClass(method.output_type).FromString,
        )
        return call(iter(requests), metadata=self.metadata, timeout=timeout)

    def refusal(self, rpc: str, /, **fields: Any) -> Any:
        with pytest.raises(grpc.RpcError) as raised:
            self(rpc, **fields)
        return raised.value


def streamed_texts(messages) -> list[str]:
    texts: dict[int, str] = {}
    for message in messages:
        for result in message.results:
            texts[result.index] = texts.get(result.index, "") + result.text
    return [texts[index] for index in range(len(texts))]
