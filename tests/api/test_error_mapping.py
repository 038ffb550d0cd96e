"""Every error, as each protocol's real client sees it."""

import grpc
import httpx
import openai
import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from huggingface_hub import InferenceClient
from huggingface_hub import errors as hub_errors

from loramux import errors
from loramux.v1 import inference_pb2 as pb
from loramux.v1.inference_pb2_grpc import InferenceServiceStub

MAPPING = {
    errors.InvalidInput: (400, StatusCode.INVALID_ARGUMENT),
    errors.InvalidAdapter: (400, StatusCode.INVALID_ARGUMENT),
    errors.InvalidModelFile: (400, StatusCode.INVALID_ARGUMENT),
    errors.UnsupportedTask: (400, StatusCode.INVALID_ARGUMENT),
    errors.Unauthenticated: (401, StatusCode.UNAUTHENTICATED),
    errors.PermissionDenied: (403, StatusCode.PERMISSION_DENIED),
    errors.NotFound: (404, StatusCode.NOT_FOUND),
    errors.AlreadyExists: (409, StatusCode.ALREADY_EXISTS),
    errors.VersionInUse: (409, StatusCode.FAILED_PRECONDITION),
    errors.BaseChanged: (409, StatusCode.FAILED_PRECONDITION),
    errors.NeedsForce: (409, StatusCode.FAILED_PRECONDITION),
    errors.QuotaFull: (409, StatusCode.FAILED_PRECONDITION),
    errors.StaleRevision: (412, StatusCode.ABORTED),
    errors.TooLarge: (413, StatusCode.INVALID_ARGUMENT),
    errors.RateLimited: (429, StatusCode.RESOURCE_EXHAUSTED),
    errors.Overloaded: (429, StatusCode.RESOURCE_EXHAUSTED),
    errors.Unavailable: (503, StatusCode.UNAVAILABLE),
    errors.DeadlineExceeded: (504, StatusCode.DEADLINE_EXCEEDED),
    errors.LoramuxError: (500, StatusCode.INTERNAL),
}
MESSAGE = "Zoë's request\nwent wrong."


def test_the_table_has_every_error_that_a_caller_can_get():
    defined = {
        kind for kind in vars(errors).values() if isinstance(kind, type) and issubclass(kind, Exception)
    }
    assert defined - set(MAPPING) == {errors.Cancelled, errors.StartupError}


@pytest.mark.parametrize("kind", MAPPING)
def test_each_error_on_each_protocol(scripted, scripted_channel, kind):
    scripted.error = kind(MESSAGE)
    status, code = MAPPING[kind]
    busy = status in (429, 503)

    hub_error = hub_errors.GenerationError if status >= 500 else hub_errors.ValidationError
    with pytest.raises(hub_errors.OverloadedError if busy else hub_error, match=MESSAGE) as rest:
        InferenceClient(f"{scripted.url}/v1/models/m/text-generation", api_key="k").text_generation("a")
    response = rest.value.__cause__.response
    assert (response.status_code, response.json()["code"]) == (status, kind.code)
    assert ("retry-after" in response.headers) == busy

    client = openai.OpenAI(base_url=f"{scripted.url}/v1", api_key="k", max_retries=0 if busy else 2)
    with pytest.raises(openai.APIStatusError) as compatible:
        client.completions.create(model="m", prompt="a")
    assert (compatible.value.status_code, compatible.value.code) == (status, kind.code)
    assert compatible.value.body["message"] == MESSAGE
    assert ("x-should-retry" in compatible.value.response.headers) != busy
    assert len(scripted.requests) == 2  # the client did not retry

    with pytest.raises(grpc.RpcError) as rpc:
        InferenceServiceStub(scripted_channel).Classify(pb.ClassifyRequest(model="m", texts=["a"]))
    assert (rpc.value.code(), rpc.value.details()) == (code, MESSAGE)
    assert dict(rpc.value.trailing_metadata())["x-loramux-error"] == kind.code


def test_a_bug_is_logged_under_the_request_id_and_hidden_from_the_caller(scripted, scripted_channel, caplog):
    scripted.error = KeyError("private detail")
    response = httpx.post(f"{scripted.url}/v1/models/m/fill-mask", json={"inputs": "a"})
    assert response.status_code == 500
    assert "private detail" not in response.text
    assert response.headers["x-request-id"] in response.json()["error"]
    assert response.headers["x-request-id"] in caplog.text

    with pytest.raises(grpc.RpcError) as rpc:
        InferenceServiceStub(scripted_channel).FillMask(pb.FillMaskRequest(model="m", texts=["a"]))
    assert rpc.value.code() == StatusCode.INTERNAL
    assert "private detail" not in rpc.value.details()


def test_a_huge_or_unencodable_message_keeps_its_status(scripted, scripted_channel):
    scripted.error = errors.InvalidInput("\ud800" + "北" * 100_000)
    response = httpx.post(f"{scripted.url}/v1/models/m/fill-mask", json={"inputs": "a"})
    assert response.status_code == 400
    assert len(response.content) < 10_000
    with pytest.raises(grpc.RpcError) as rpc:
        InferenceServiceStub(scripted_channel).FillMask(pb.FillMaskRequest(model="m", texts=["a"]))
    assert rpc.value.code() == StatusCode.INVALID_ARGUMENT


def test_a_failure_in_mid_stream_is_raised_by_each_client(scripted, scripted_channel):
    scripted.error = errors.Unavailable("The replica died.")
    scripted.token_text = "a\u2028b\x85c\n\ndata: d"  # each of these ends a line for some reader

    hub = InferenceClient(f"{scripted.url}/v1/models/m/text-generation", api_key="k")
    texts = hub.text_generation("a", stream=True)
    assert next(texts) == scripted.token_text
    with pytest.raises(hub_errors.OverloadedError, match="replica died"):
        next(texts)

    client = openai.OpenAI(base_url=f"{scripted.url}/v1", api_key="k")
    chunks = client.completions.create(model="m", prompt="a", stream=True)
    assert next(chunks).choices[0].text == scripted.token_text
    with pytest.raises(openai.APIError, match="replica died"):
        next(chunks)

    messages = InferenceServiceStub(scripted_channel).GenerateStream(
        pb.GenerateStreamRequest(model="m", prompt="a")
    )
    assert next(messages).results[0].text == scripted.token_text
    with pytest.raises(grpc.RpcError) as rpc:
        next(messages)
    assert rpc.value.code() == StatusCode.UNAVAILABLE


def test_probes_follow_readiness(scripted, scripted_channel):
    health = health_pb2_grpc.HealthStub(scripted_channel)
    statuses = health_pb2.HealthCheckResponse
    scripted.ready = False
    response = httpx.get(f"{scripted.url}/readyz")
    assert (response.status_code, response.json()["bases"]) == (503, {"bert": "loading"})
    assert httpx.get(f"{scripted.url}/healthz").status_code == 200
    assert health.Check(health_pb2.HealthCheckRequest()).status == statuses.NOT_SERVING

    watch = health.Watch(health_pb2.HealthCheckRequest(service="loramux.v1.InferenceService"))
    assert next(watch).status == statuses.NOT_SERVING
    scripted.ready = True
    assert next(watch).status == statuses.SERVING
    watch.cancel()
    assert httpx.get(f"{scripted.url}/readyz").status_code == 200


def test_without_keys_another_site_cannot_post(scripted):
    response = httpx.post(
        f"{scripted.url}/v1/adapters/a/versions?base=b",
        files={"files": ("a.zip", b"PK")},
        headers={"sec-fetch-site": "cross-site"},
    )
    assert (response.status_code, scripted.commits) == (403, 0)
