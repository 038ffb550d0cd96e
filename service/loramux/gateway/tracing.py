"""OpenTelemetry traces. The gateway writes a request's spans when it ends, from the times that its engine reports.

No span holds a caller's text. That rules out error messages, and the names of unknown models.
"""

import os
import time
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from loramux.errors import StartupError
from loramux.gateway.metrics import Sample
from loramux.gateway.types import InferenceRequest
from loramux.jobs import Generation
from loramux.parameters import Chat, generation_of

TRACE_HEADERS = ("traceparent", "tracestate")

_OPERATIONS = {"text-generation": "text_completion", "feature-extraction": "embeddings"}
_SAMPLING = {"max_new_tokens": "max_tokens", "temperature": "temperature", "top_p": "top_p"}


def open_tracer() -> "Tracer | None":
    """None unless the standard variables ask for traces. Only then is the SDK imported."""
    environment = os.environ
    endpoint = _otlp_setting(environment, "ENDPOINT")
    exporter = environment.get("OTEL_TRACES_EXPORTER", "").strip().lower() or ("otlp" if endpoint else "none")
    if exporter == "none" or environment.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return None
    protocol = _otlp_setting(environment, "PROTOCOL") or "http/protobuf"
    if exporter != "otlp" or protocol not in ("grpc", "http/protobuf"):
        raise StartupError(
            f"Traces are exported with `otlp`, over `http/protobuf` or `grpc`, and the OTEL_ variables ask for "
            f"`{exporter}` over `{protocol}`."
        )
    return Tracer(protocol)


def _otlp_setting(environment: Mapping[str, str], name: str) -> str:
    own, general = (environment.get(f"OTEL_EXPORTER_OTLP_{part}{name}", "") for part in ("TRACES_", ""))
    return (own or general).strip()


class Tracer:
    def __init__(self, protocol: str) -> None:
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        usual = Resource.create({"service.name": "loramux", "service.version": version("loramux")})
        self._provider = TracerProvider(resource=usual.merge(OTELResourceDetector().detect()))
        exporter = over_grpc.OTLPSpanExporter() if protocol == "grpc" else over_http.OTLPSpanExporter()
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("loramux")

    def record(self, request: InferenceRequest, model: str, sample: Sample, engine_after: float) -> None:
        """`engine_after` is the seconds from the request's start until it was sent to its engine."""
        from opentelemetry import trace
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        ended = time.time_ns()
        began = ended - int(sample.seconds * 1e9)
        is_chat = bool(request.inputs) and isinstance(request.inputs[0], Chat) and request.task != "tokenize"
        operation = "chat" if is_chat else _OPERATIONS.get(request.task, request.task or "inference")
        parent = TraceContextTextMapPropagator().extract(request.trace_context)
        name = f"{operation} {request.model}" if model else operation
        span = self._tracer.start_span(name, parent, trace.SpanKind.SERVER, start_time=began)
        if span.is_recording():
            span.set_attributes({"gen_ai.operation.name": operation} | _attributes(request, model, sample))
            if sample.status != "ok":
                span.set_status(trace.StatusCode.ERROR)
            inside = trace.set_span_in_context(span)
            for stage, *offsets in sample.done.stages if sample.done else ():
                start, end = (min(began + int((engine_after + each) * 1e9), ended) for each in offsets)
                self._tracer.start_span(stage, inside, start_time=start).end(end)
        span.end(ended)

    def close(self) -> None:
        """Blocks while it sends what is left."""
        self._provider.shutdown()


def _attributes(request: InferenceRequest, model: str, sample: Sample) -> dict[str, Any]:
    attributes: dict[str, Any] = {
        "gen_ai.provider.name": "loramux",
        "gen_ai.request.model": request.model if model else None,
        "gen_ai.response.model": model or None,
        "error.type": None if sample.status == "ok" else sample.status,
        "loramux.request_id": request.request_id,
        "loramux.tenant": sample.tenant and sample.tenant.name,
        "loramux.base": sample.base or None,
        "loramux.task": sample.task or None,
        "loramux.protocol": sample.protocol,
    }
    generation = generation_of(request.parameters)
    if generation:
        attributes |= {f"gen_ai.request.{name}": getattr(generation, own) for own, name in _SAMPLING.items()}
    if sample.done:
        attributes["gen_ai.usage.input_tokens"] = sample.done.prompt_tokens
    if sample.done and generation:
        sequences: list[Generation] = [each for result in sample.done.results for each in result]
        attributes["gen_ai.usage.output_tokens"] = sample.done.generated_tokens
        attributes["gen_ai.response.finish_reasons"] = [each.finish_reason for each in sequences[:128]]
    return {name: value for name, value in attributes.items() if value is not None}
