"""What every RPC does around its handler: check the key, read the message, and set an error's status."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import grpc
from google.protobuf import json_format, message_factory
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message

from loramux.api.json_text import MAX_VALUES
from loramux.api.request_ids import choose_request_id
from loramux.api.statuses import message_of, presentable, status_of
from loramux.api.tasks.base import NO_WORK, Work
from loramux.errors import Cancelled, DeadlineExceeded, InvalidInput, TooLarge
from loramux.gateway.gateway import Gateway
from loramux.gateway.tracing import TRACE_HEADERS
from loramux.gateway.types import Caller, InferenceRequest, Scope

_MAX_DETAILS_BYTES = 2000  # percent-encoded they may triple, and clients refuse more than 8 KiB of metadata


class Call:
    caller: Caller  # set before the handler runs

    def __init__(self, gateway: Gateway, method: "_Method", context: grpc.aio.ServicerContext) -> None:
        self.gateway = gateway
        self.context = context
        self.metadata: dict[str, Any] = dict(context.invocation_metadata() or ())
        self.request_id = choose_request_id(self.metadata.get("x-request-id"))
        self.model = ""  # as the caller wrote it, once that is known
        self.task = method.task
        self.submitted = False  # to the gateway, which counts the call from then on
        self._method = method

    def for_gateway(self, work: Work) -> InferenceRequest:
        context = {name: self.metadata[name] for name in TRACE_HEADERS if name in self.metadata}
        timeout = self.context.time_remaining()
        return InferenceRequest(self.model, self.task or "", *work, "grpc", self.request_id, timeout, context)

    def submit(self, work: Work) -> InferenceRequest:
        self.submitted = True
        return self.for_gateway(work)

    async def read(self) -> Any:
        """The next request message, or None when the caller has sent them all."""
        data = await self._unless_stalled(self.context.read(), "sent no message")
        if data is grpc.aio.EOF:
            return None
        kind = self._method.request
        try:
            request = kind.FromString(data)
        except DecodeError:
            raise InvalidInput(
                f"The message is not a valid {kind.__name__}. Its strings must be UTF-8."
            ) from None
        if len(data) > MAX_VALUES and _count_values(request) > MAX_VALUES:
            raise TooLarge(
                f"The message holds more than {MAX_VALUES:,} strings and messages. Send less at once."
            )
        size = request.ByteSize()
        request.DiscardUnknownFields()
        if request.ByteSize() != size:
            raise InvalidInput(
                f"The {kind.__name__} has a field that this server does not know. "
                "Leave it unset, or use the protos of the server's release."
            )
        return request

    async def write(self, **fields: Any) -> None:
        await self._unless_stalled(self.context.write(self.response(**fields)), "read nothing")

    def response(self, **fields: Any) -> Message:
        return self._method.response(**fields)

    def response_from_json(self, content: Mapping[str, Any]) -> Message:
        """A response from what REST would send."""
        return json_format.ParseDict(dict(content), self._method.response())

    async def confirm_connected(self) -> None:
        """`read` also gives None once the call is late or cancelled, but then nothing can be sent."""
        if self.context.time_remaining() == 0:
            raise DeadlineExceeded("The deadline passed while the request was being read.")
        try:
            await self.context.send_initial_metadata(())
        except grpc.aio.BaseError:
            raise Cancelled("The caller left.") from None

    async def _unless_stalled(self, transfer: Awaitable[Any], what: str) -> Any:
        seconds = self.gateway.limits.client_stall_seconds
        try:
            async with asyncio.timeout(seconds):
                return await transfer
        except TimeoutError:
            raise DeadlineExceeded(f"The client {what} for {seconds:g} s.") from None
        except grpc.aio.BaseError:
            raise Cancelled("The caller left.") from None


def moment(message: Message, field: str) -> datetime | None:
    """A Timestamp field, or None when it is unset."""
    try:
        return getattr(message, field).ToDatetime(UTC) if message.HasField(field) else None
    except (ValueError, OverflowError):
        raise InvalidInput(f"`{field}` is not a valid time.") from None


def _count_values(message: Message) -> int:
    """Items of repeated strings and messages, each of which would become a Python object."""
    count = 0
    for field, value in message.ListFields():
        if field.is_repeated and field.type in (field.TYPE_STRING, field.TYPE_MESSAGE):
            count += len(value)
        elif field.type == field.TYPE_MESSAGE:
            count += _count_values(value)
    return count


# Takes the first request message. Returns the response, or None after writing a stream of them.
Handler = Callable[[Call, Any], Awaitable[Message | None]]


@dataclass(frozen=True)
class _Method:
    handler: Handler
    request: type[Message]
    response: type[Message]
    task: str | None  # set where an engine answers; such calls are counted even when refused
    needs_key: bool


class Service:
    """The handlers of one service, which need one scope."""

    def __init__(self, descriptor: ServiceDescriptor, scope: Scope) -> None:
        self.name = descriptor.full_name
        self._descriptor = descriptor
        self._scope = scope
        self._methods: dict[str, _Method] = {}

    def rpc(self, name: str, task: str | None = None, needs_key: bool = True) -> Callable[[Handler], Handler]:
        def add(handler: Handler) -> Handler:
            method = self._descriptor.methods_by_name[name]
            request, response = map(message_factory.GetMessageClass, (method.input_type, method.output_type))
            self._methods[name] = _Method(handler, request, response, task, needs_key)
            return handler

        return add

    def add_to(self, server: grpc.aio.Server, gateway: Gateway) -> None:
        handlers = {method.name: self._bind(gateway, method) for method in self._descriptor.methods}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(self.name, handlers)])

    def _bind(self, gateway: Gateway, descriptor: MethodDescriptor) -> grpc.RpcMethodHandler:
        method = self._methods[descriptor.name]

        async def handle(_: object, context: grpc.aio.ServicerContext) -> Message | None:
            call = Call(gateway, method, context)
            metadata = (("x-request-id", call.request_id),)
            try:
                response = await self._run(call, method)
            except Exception as raised:
                error = presentable(raised, call.request_id)
                # Set and not aborted, because aborting waits behind a write that the client never reads.
                context.set_code(status_of(error).grpc)
                context.set_details(message_of(error).encode()[:_MAX_DETAILS_BYTES].decode(errors="ignore"))
                context.set_trailing_metadata((*metadata, ("x-loramux-error", error.code)))
                return None
            context.set_trailing_metadata(metadata)
            return response

        # On the wire a lone request is a stream of one. Reading it here lets the key be checked first, puts
        # a limit on the wait, and makes a damaged message the caller's fault and not an internal error.
        if descriptor.server_streaming:
            return grpc.stream_stream_rpc_method_handler(handle, None, method.response.SerializeToString)
        return grpc.stream_unary_rpc_method_handler(handle, None, method.response.SerializeToString)

    async def _run(self, call: Call, method: _Method) -> Message | None:
        caller: Caller | None = None
        try:
            if method.needs_key:
                caller = call.caller = call.gateway.inference.authenticate(call.metadata.get("authorization"))
                caller.require(self._scope)
            request = await call.read()
            if request is None:
                await call.confirm_connected()
                raise InvalidInput("The call ended without a request message.")
            return await method.handler(call, request)
        except (Exception, asyncio.CancelledError) as error:
            if call.task is not None and not call.submitted:
                call.gateway.inference.count_refusal(caller, call.for_gateway(NO_WORK), error)
            raise
