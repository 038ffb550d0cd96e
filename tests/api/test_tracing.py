"""The shared server exports the traces that a caller has sampled, and no others."""

import secrets

import pytest

from loramux.errors import StartupError
from loramux.gateway.metrics import Sample
from loramux.gateway.tracing import open_tracer
from loramux.gateway.types import InferenceRequest
from tests.api.rpcs import Rpcs
from tests.support.server import wait_for
from tests.support.traces import Receiver, attributes_of

PARENT, SECRET = "00f067aa0ba902b7", "my secret words"


def new_trace():
    trace_id = secrets.token_hex(16)
    return trace_id, f"00-{trace_id}-{PARENT}-01"


def spans_of(receiver, trace_id):
    """The request's own span, and its stages by name. The former is exported last."""
    (root,) = wait_for(
        lambda: [span for span in receiver.spans(trace_id) if span.parent_span_id.hex() == PARENT]
    )
    spans = receiver.spans(trace_id)
    assert SECRET not in str(spans)
    stages = {span.name: span for span in spans if span.parent_span_id == root.span_id}
    assert len(stages) == len(spans) - 1
    for span in stages.values():
        assert root.start_time_unix_nano <= span.start_time_unix_nano <= span.end_time_unix_nano
        assert span.end_time_unix_nano <= root.end_time_unix_nano
    return root, stages


def test_a_chat_continues_the_callers_trace_through_every_stage(zoo, tenant, trace_receiver):
    tenant.upload("writer", "llama", zoo.folders["writer"])
    body = {
        "model": "writer",
        "messages": [{"role": "user", "content": SECRET}],
        "max_tokens": 4,
        "temperature": 0,
    }
    for loads, stream in (({"adapter_load"}, False), (set(), True)):
        trace_id, header = new_trace()
        tenant.http.post(
            "/v1/chat/completions", json=body | {"stream": stream}, headers={"traceparent": header}
        )
        root, stages = spans_of(trace_receiver, trace_id)
        assert (root.name, stages.keys()) == ("chat writer", {"queue", "prefill", "decode", *loads})
        assert stages["queue"].end_time_unix_nano == stages["prefill"].start_time_unix_nano
        assert stages["prefill"].end_time_unix_nano == stages["decode"].start_time_unix_nano
        expected = {
            "gen_ai.operation.name": "chat",
            "gen_ai.response.model": "writer@1",
            "gen_ai.request.max_tokens": 4,
            "gen_ai.usage.output_tokens": 4,
            "loramux.tenant": tenant.name,
        }
        assert expected.items() <= attributes_of(root).items()
    assert trace_receiver.paths == {"/v1/traces"}


def test_grpc_calls_and_refusals_are_traced(tenant, channel, trace_receiver):
    trace_id, header = new_trace()
    rpc = Rpcs(channel, tenant.key)
    rpc.metadata.append(("traceparent", header))
    rpc("Embed", model="bert", texts=[SECRET])
    root, stages = spans_of(trace_receiver, trace_id)
    assert (root.name, stages.keys()) == ("embeddings bert", {"queue", "prefill"})

    for model, body, kind in ((SECRET, {"inputs": "a"}, "not_found"), ("bert", {SECRET: 1}, "invalid_input")):
        trace_id, header = new_trace()
        tenant.http.post(f"/v1/models/{model}/fill-mask", json=body, headers={"traceparent": header})
        root, stages = spans_of(trace_receiver, trace_id)
        assert (attributes_of(root)["error.type"], root.status.code, stages) == (
            kind,
            root.status.STATUS_CODE_ERROR,
            {},
        )


def test_the_standard_variables_decide(monkeypatch):
    assert open_tracer() is None
    with Receiver() as receiver:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", receiver.grpc_url)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
        monkeypatch.setenv("OTEL_SERVICE_NAME", "mine")
        tracer = open_tracer()
        sample = Sample(None, "bert", None, "fill-mask", "rest", "ok", 0.1, False, None, 0)
        tracer.record(InferenceRequest("bert", "fill-mask", [], None, "rest"), "bert", sample, 0)
        tracer.close()
    assert [span.name for span in receiver.spans()] == ["fill-mask bert"]
    assert attributes_of(receiver.requests[0].resource_spans[0].resource)["service.name"] == "mine"
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "zipkin")
    with pytest.raises(StartupError, match="`zipkin`"):
        open_tracer()
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    assert open_tracer() is None
