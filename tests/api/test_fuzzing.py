"""Generated requests find no internal error, and every response fits the schema. Seeds are fixed."""

import re

import grpc
import pytest
import schemathesis
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message_factory import GetMessageClass
from google.protobuf.struct_pb2 import Value
from google.protobuf.timestamp_pb2 import Timestamp
from grpc import StatusCode
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode

from loramux.api.tasks import TASKS
from loramux.store.records import DEFAULT_TENANT
from tests.api.rpcs import METHODS, Rpcs
from tests.api.zoo import ADAPTERS, CHAT, MASKED, OWN_FIELDS

FUZZING = settings(
    max_examples=25, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
CHECKS = ["status_code_conformance", "content_type_conformance", "response_schema_conformance"]
# Random names would only ever find 404, so most requests are aimed at things that exist.
MODELS = {
    "fill": "filler",
    "token": "entities",
    "zero": "entailer",
    "classif": "intent",
    "question": "answerer",
    "generat|complet": "writer",
    "summar|translat": "rewriter",
}
SOURCES = {"intent": 0.5}
INPUTS = {"inputs": MASKED, "input": MASKED, "prompt": MASKED, "messages": CHAT, "sources": SOURCES}
_SCALARS = st.one_of(st.text(max_size=9), st.floats(), st.booleans(), st.none())
# protobuf builds these from Python's own types.
WELL_KNOWN = {
    "Struct": st.dictionaries(st.sampled_from(["stop", "truncation", "max_new_tokens", "x"]), _SCALARS),
    "Value": st.builds(Value, string_value=st.text(max_size=9)) | st.builds(Value, number_value=st.floats()),
    "Timestamp": st.builds(
        Timestamp, seconds=st.integers(-(2**63), 2**63 - 1), nanos=st.integers(-9, 2**31 - 1)
    ),
}
TIMEOUT_SECONDS = 0.5  # a valid request may ask for a great deal of work


def model_for(operation: str) -> str:
    return next((model for word, model in MODELS.items() if re.search(word, operation, re.I)), "bert")


@pytest.fixture(scope="module")
def victim(server, zoo):
    """A tenant whose adapters may be changed and deleted."""
    tenant = server.new_tenant()
    for name, folder in zoo.folders.items():
        tenant.upload(name, ADAPTERS[name][0], folder)
    tenant.upload("spare", "bert", zoo.folders["intent"])
    return tenant


@pytest.mark.parametrize("examples", [10, pytest.param(25, marks=pytest.mark.large)])
def test_generated_rest_requests(server, victim, examples):
    document = server.anonymous.get("/openapi.json").json()
    assert not re.search("https?://", str(document))
    schema = schemathesis.openapi.from_dict(document)
    schema.validate()
    spare_tenant = server.new_tenant().name
    checks = schemathesis.checks.CHECKS.get_by_names(CHECKS)
    answered = set()

    def fuzz(operation, mode) -> None:
        is_admin = operation.path.startswith("/v1/tenants")
        names = {"model": model_for(operation.path), "name": spare_tenant if is_admin else "spare"}
        inputs = INPUTS | OWN_FIELDS.get(operation.path.split("/")[-1], {})

        @settings(FUZZING, max_examples=examples)
        @given(operation.as_strategy(generation_mode=mode), st.integers(0, 5))
        def run(case, stray):
            if stray < 5:
                case.path_parameters.update({k: v for k, v in names.items() if k in case.path_parameters})
                if isinstance(case.body, dict) and isinstance(case.body.get("model"), str):
                    case.body["model"] = names["model"]
            if stray < 3 and isinstance(case.body, dict):
                case.body.update({k: v for k, v in inputs.items() if k in case.body})
                optional = [name for name in case.body if name not in (*inputs, "model", "name", "weights")]
                for name in optional[stray:]:  # with many random fields, one is always out of range
                    del case.body[name]
            assume(case.path_parameters.get("name") != DEFAULT_TENANT)  # the server is shared
            headers = {
                "Authorization": f"Bearer {server.admin_key if is_admin else victim.key}",
                "X-Request-Timeout": str(TIMEOUT_SECONDS),
            }
            response = case.call(base_url=server.url, headers=headers)
            assert response.status_code < 500 or response.status_code == 504, response.text
            case.validate_response(response, checks=checks)
            if response.status_code < 300:
                answered.add(operation.path)

        run()

    operations = [result.ok() for result in schema.get_all_operations()]
    for operation in sorted(operations, key=lambda operation: operation.method.upper() == "DELETE"):
        fuzz(operation, GenerationMode.POSITIVE)
        if operation.body or operation.query:
            fuzz(operation, GenerationMode.NEGATIVE)
    tasks = {f"/v1/models/{{model}}/{task.name}" for task in TASKS.values()}
    assert {*tasks, "/v1/completions", "/v1/embeddings", "/v1/tenants"} <= answered
    assert "/v1/adapters/{name}/blends" in answered


def messages(descriptor: Descriptor, likely: dict) -> st.SearchStrategy[dict]:
    """Fields of a message. Those named in `likely` mostly get that value, so that requests get far."""
    usual = {name: value for name, value in likely.items() if name in descriptor.fields_by_name}
    fields = {field.name: values(field, likely) for field in descriptor.fields}
    chosen = st.lists(st.sampled_from(list(fields)), max_size=3, unique=True) if fields else st.just([])
    return chosen.flatmap(lambda names: st.fixed_dictionaries({name: fields[name] for name in names})).map(
        usual.__or__
    )


def values(field: FieldDescriptor, likely: dict) -> st.SearchStrategy:
    if field.message_type and field.message_type.GetOptions().map_entry:
        return st.dictionaries(*(values(part, likely) for part in field.message_type.fields), max_size=3)
    small = st.integers(0, 9)
    if field.message_type and field.message_type.name in WELL_KNOWN:
        return WELL_KNOWN[field.message_type.name]
    single = (
        messages(field.message_type, likely)
        if field.message_type
        else {
            field.TYPE_STRING: st.text(max_size=30) | st.sampled_from([MASKED, "user", "infer", "{}", "\0"]),
            field.TYPE_BYTES: st.binary(max_size=30),
            field.TYPE_BOOL: st.booleans(),
            field.TYPE_ENUM: small,
            field.TYPE_DOUBLE: st.floats(0, 1) | st.floats(),
            field.TYPE_INT32: small | st.integers(-(2**31), 2**31 - 1),
            field.TYPE_INT64: small | st.integers(-(2**63), 2**63 - 1),
            field.TYPE_UINT64: st.integers(0, 2**64 - 1),
        }[field.type]
    )
    return st.lists(single, max_size=3) if field.is_repeated else single


@pytest.mark.parametrize("rpc", sorted(METHODS, key=lambda name: name.startswith("Delete")))
def test_generated_rpcs(server, channel, zoo, victim, rpc):
    method = METHODS[rpc]
    is_admin = method.containing_service.name == "TenantService"
    caller = Rpcs(channel, server.admin_key if is_admin else victim.key)
    if method.containing_service.name == "AdapterService":
        victim.upload("spare", "bert", zoo.folders["intent"])
    likely = {
        "model": model_for(rpc),
        "name": server.new_tenant().name if is_admin else "spare",
        "base": "bert",
    }
    likely |= {"texts": [MASKED], "prompt": MASKED, "max_new_tokens": 3, "role": "user", "sources": SOURCES}
    likely |= {"contexts": [MASKED], "text_pairs": [MASKED], "candidate_labels": ["a", "b"]}
    kind = GetMessageClass(method.input_type)
    request = messages(method.input_type, likely).map(lambda fields: kind(**fields).SerializeToString())
    damaged = st.tuples(request, st.binary(max_size=4)).map(b"".join)
    opening = [kind(header={"name": "spare", "base": "bert"})] if method.client_streaming else []

    @settings(FUZZING, max_examples=60 if "parameters" in method.input_type.fields_by_name else 25)
    @given(st.lists(st.one_of(request, request, damaged), min_size=1, max_size=3 if opening else 1))
    def run(requests):
        assume(DEFAULT_TENANT.encode() not in requests[0])  # the server is shared
        try:
            caller.send(rpc, opening + requests, TIMEOUT_SECONDS)
        except grpc.RpcError as error:
            assert error.code() not in (StatusCode.INTERNAL, StatusCode.UNKNOWN, StatusCode.UNAVAILABLE), (
                error
            )

    run()
