"""What every route has in common, where FastAPI's own behaviour would differ."""

import httpx
import pytest

from loramux.errors import NotFound

FILL = "/v1/models/m/fill-mask"


@pytest.fixture
def http(scripted):
    scripted.error = NotFound("Reached the gateway.")
    with httpx.Client(base_url=scripted.url) as client:
        yield client


@pytest.mark.parametrize("kind", ["application/json", "application/x-www-form-urlencoded", "text/plain", ""])
def test_a_body_is_json_whatever_its_content_type(http, scripted, kind):
    response = http.post(FILL, content='\ufeff{"inputs": "é"}'.encode(), headers={"content-type": kind})
    assert (response.json()["error"], scripted.requests[0].inputs) == ("Reached the gateway.", ["é"])


@pytest.mark.parametrize(
    ("method", "url", "body", "message"),
    [
        ("POST", FILL, b"", "`inputs` is required."),
        ("POST", FILL, b"null", "The request body must be an object."),
        ("POST", FILL, b'"a"', "The request body must be an object."),
        ("POST", FILL, b'{"inputs": "a", "parameters": 1}', "`parameters` must be an object."),
        ("POST", f"{FILL}?top_k=1", b"{}", "`top_k` is not supported. Leave it out."),
        ("POST", "/v1/adapters/a/rollback", b'{"version": 1}', "`version` is not supported. Leave it out."),
        ("POST", "/v1/adapters/a/versions", b"", "`base` is required."),
        ("POST", "/v1/adapters/a/versions?base=a&base=b", b"", "The query gives `base` more than once."),
        ("POST", "/v1/adapters/a/versions?base=a&activate=", b"", "`activate` must be a boolean"),
        ("GET", "/v1/adapters?pagesize=1", b"", "`pagesize` is not supported. Did you mean `page_size`?"),
        ("GET", "/v1/adapters?page_size=many", b"", "`page_size` must be an integer"),
        ("DELETE", "/v1/adapters/a/versions/last", b"", "`version` must be an integer"),
    ],
)
def test_bad_input_gets_400_and_the_fields_name(http, method, url, body, message):
    response = http.request(method, url, content=body)
    assert (response.status_code, response.json()["code"]) == (400, "invalid_input")
    assert response.json()["error"].startswith(message)


def test_a_wrong_method_is_told_every_right_one_in_its_protocols_shape(http):
    response = http.put("/v1/adapters/a")
    assert (response.status_code, response.headers["allow"]) == (405, "DELETE, GET, HEAD")
    assert http.get("/v1/chat/completions").json()["error"]["code"] == "invalid_input"


@pytest.mark.parametrize(
    "url", ["/healthz", "/readyz", "/openapi.json", "/docs", "/", "/nowhere", "/healthz/"]
)
def test_head_is_get_without_the_body_and_both_carry_the_request_id(http, url):
    head, get = (http.request(method, url, headers={"x-request-id": "mine"}) for method in ("HEAD", "GET"))
    assert (head.status_code, head.content) == (404 if url in ("/nowhere", "/healthz/") else 200, b"")
    assert head.headers["content-length"] == str(len(get.content))
    assert head.headers["x-request-id"] == get.headers["x-request-id"] == "mine"


def test_the_schema_has_streams_and_only_statuses_that_are_sent(http):
    paths = http.get("/openapi.json").json()["paths"]
    chat = paths["/v1/chat/completions"]["post"]
    assert (chat["operationId"], chat["summary"]) == ("create_chat_completion", "Answer a conversation")
    assert "ChatChunk" in str(chat["responses"]["200"]["content"]["text/event-stream"])
    assert paths["/v1/adapters"]["get"]["summary"] == "List the caller's adapters"
    assert not any(
        {"422", "2XX"} & set(each["responses"]) for path in paths.values() for each in path.values()
    )
