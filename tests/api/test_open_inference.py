"""The Open Inference Protocol gives what the task routes give. tests/clients/ has tritonclient itself."""

import json
import struct

import grpc
import numpy as np
import pytest

from loramux.oip import open_inference_pb2 as messages
from loramux.oip.open_inference_pb2_grpc import GRPCInferenceServiceStub
from tests.api.zoo import MASKED, TEXTS, close_to

PAIRS = {"question-answering": ("question", "context"), "next-sentence-prediction": ("text", "text_pair")}
# The model, the task, whether the task is obvious, and its parameters.
CASES = [
    ("intent", "text-classification", True, {"top_k": 2}),
    ("bert", "fill-mask", True, {}),
    ("entities", "token-classification", True, {"aggregation_strategy": "simple"}),
    ("answerer", "question-answering", True, {}),
    ("entailer", "zero-shot-classification", False, {"candidate_labels": "a, b", "multi_label": True}),
    ("bert", "next-sentence-prediction", False, {}),
    ("embedder", "feature-extraction", False, {"normalize": True}),
    ("bert", "attention", False, {"layer": 0}),
    ("writer", "text-generation", True, {"max_new_tokens": 4, "repetition_penalty": 1.5}),
    ("rewriter", "summarization", False, {}),
    ("t5", "translation", False, {"src_lang": "en", "tgt_lang": "fr"}),
]


def packed(texts):
    return b"".join(struct.pack("<I", len(text.encode())) + text.encode() for text in texts)


def unpacked(datatype, raw):
    if datatype == "FP32":
        return np.frombuffer(raw, "<f4").tolist()
    size = int.from_bytes(raw[:4], "little")
    return [raw[4 : 4 + size].decode(), *unpacked(datatype, raw[4 + size :])] if raw else []


def tensor(name, texts, **more):
    return {"name": name, "datatype": "BYTES", "shape": [len(texts)], **more}


def over_json(zoo, model, inputs, parameters):
    body = {
        "inputs": [tensor(name, texts, data=texts) for name, texts in inputs.items()],
        "parameters": parameters,
    }
    answer = zoo.tenant.http.post(f"/v2/models/{model}/infer", json=body).raise_for_status().json()
    return {each["name"]: (each["shape"], each["data"]) for each in answer["outputs"]}


def over_binary(zoo, model, inputs, parameters):
    raw = {name: packed(texts) for name, texts in inputs.items()}
    tensors = [tensor(name, inputs[name], parameters={"binary_data_size": len(raw[name])}) for name in raw]
    header = json.dumps({"inputs": tensors, "parameters": parameters | {"binary_data_output": True}}).encode()
    length = "Inference-Header-Content-Length"
    response = zoo.tenant.http.post(
        f"/v2/models/{model}/infer",
        content=header + b"".join(raw.values()),
        headers={length: str(len(header))},
    ).raise_for_status()
    at, outputs = int(response.headers[length]), {}
    for each in json.loads(response.content[:at])["outputs"]:
        start, at = at, at + each["parameters"]["binary_data_size"]
        outputs[each["name"]] = each["shape"], unpacked(each["datatype"], response.content[start:at])
    return outputs


def over_grpc(zoo, model, inputs, parameters):
    kinds = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}
    request = messages.ModelInferRequest(
        model_name=model,
        parameters={name: {kinds[type(value)]: value} for name, value in parameters.items()},
        inputs=[tensor(name, texts) for name, texts in inputs.items()],
        raw_input_contents=map(packed, inputs.values()),
    )
    response = GRPCInferenceServiceStub(zoo.rpc.channel).ModelInfer(request, metadata=zoo.tenant.metadata)
    pairs = zip(response.outputs, response.raw_output_contents, strict=True)
    return {each.name: (list(each.shape), unpacked(each.datatype, raw)) for each, raw in pairs}


@pytest.mark.parametrize(("model", "task", "obvious", "parameters"), CASES, ids=[case[1] for case in CASES])
def test_every_task_gives_what_its_route_gives(zoo, model, task, obvious, parameters):
    texts = [MASKED, f"Zoë {MASKED}"]
    inputs, items = {"text": texts}, texts
    if task in PAIRS:
        inputs["text_pair"] = TEXTS
        items = [dict(zip(PAIRS[task], pair, strict=True)) for pair in zip(texts, TEXTS, strict=True)]
    results = zoo.post(model, task, items, **parameters)
    expected = {}
    if task in ("summarization", "translation"):
        results = [[result] for result in results]  # as for one input
    if task == "feature-extraction":
        expected["embedding"] = [2, len(results[0])], results[0] + results[1]
    elif isinstance(results[0], list) and results[0] and "label" in results[0][0]:
        expected = {name: ([2], [labels[0][name] for labels in results]) for name in ("label", "score")}
    elif task in ("text-generation", "summarization", "translation"):
        expected["text"] = [2], [text for (result,) in results for text in result.values()]
    for send in (over_json, over_binary, over_grpc):
        outputs = send(zoo, model, inputs, parameters | ({} if obvious else {"task": task}))
        shape, values = outputs.pop("result")
        assert (shape, list(map(json.loads, values))) == ([2], close_to(results))
        assert outputs == {name: (shape, close_to(data)) for name, (shape, data) in expected.items()}


def test_health_metadata_and_versions(server, zoo, tenant, channel):
    stub, http, key = GRPCInferenceServiceStub(channel), zoo.tenant.http, {"metadata": zoo.tenant.metadata}
    assert stub.ServerLive(messages.ServerLiveRequest()).live
    assert stub.ServerReady(messages.ServerReadyRequest()).ready
    assert stub.ServerMetadata(messages.ServerMetadataRequest()).name == "loramux"
    assert stub.ModelReady(messages.ModelReadyRequest(name="intent", version="1"), **key).ready
    assert http.get("/v2/models/intent/versions/1/ready").json() == {"name": "intent", "ready": True}
    described = stub.ModelMetadata(messages.ModelMetadataRequest(name="intent"), **key)
    assert ([each.name for each in described.outputs], described.versions) == (
        ["result", "label", "score"],
        ["1"],
    )
    assert [each["name"] for each in http.get("/v2/models/intent").json()["inputs"]] == ["text", "text_pair"]

    fields = {"id": "7", "outputs": [{"name": "label"}]}
    body = fields | {"inputs": [tensor("text", ["a"], data=[["a"]]) | {"shape": [1, 1]}]}
    answer = http.post("/v2/models/intent/versions/1/infer", json=body).json()
    assert (answer["model_name"], answer["model_version"], answer["id"]) == ("intent", "1", "7")
    inputs = [tensor("text", ["a"], contents={"bytes_contents": [b"a"]})]
    request = messages.ModelInferRequest(model_name="intent", model_version="1", inputs=inputs, **fields)
    assert list(stub.ModelInfer(request, **key).raw_output_contents) == [packed(answer["outputs"][0]["data"])]

    for rpc, message in (
        (stub.ModelInfer, request),
        (stub.ModelReady, messages.ModelReadyRequest(name="intent")),
        (stub.ModelMetadata, messages.ModelMetadataRequest(name="intent")),
    ):
        for metadata, code in (((), "UNAUTHENTICATED"), (tenant.metadata, "NOT_FOUND")):
            with pytest.raises(grpc.RpcError) as raised:
                rpc(message, metadata=metadata)
            assert raised.value.code().name == code
    assert server.metric("requests_total", tenant=tenant.name, protocol="grpc", status="not_found") == 1


TEXT = tensor("text", ["a"], data=["a"])
RAW = {"inputs": [tensor("text", ["a"], parameters={"binary_data_size": 5})]}


@pytest.mark.parametrize(
    ("body", "raw", "cause"),
    [
        ({"inputs": [TEXT | {"name": "input_ids"}]}, b"", "`text` and `text_pair`, not `input_ids`"),
        ({"inputs": [TEXT | {"shape": [2]}]}, b"", "shape must be [1]"),
        ({"inputs": [TEXT, TEXT]}, b"", "`text` once"),
        ({"inputs": [TEXT, tensor("text_pair", [], data=[])]}, b"", "one text for each"),
        ({"inputs": [TEXT], "outputs": [{"name": "embedding"}]}, b"", "result, label, score"),
        ({"inputs": [TEXT], "parameters": {"task": "dance"}}, b"", "`task` must be one of"),
        ({"inputs": [TEXT], "parameters": {"topk": 1}}, b"", "Did you mean `top_k`?"),
        (RAW, b"\2\0\0\0a", "end inside a text"),
        (RAW, b"\1\0\0\0\xff", "not UTF-8"),
        (RAW, b"\1\0\0\0ab", "do not add up"),
    ],
)
def test_a_refusal_names_its_cause(zoo, body, raw, cause):
    header = json.dumps(body).encode()
    response = zoo.tenant.http.post(
        "/v2/models/intent/infer",
        content=header + raw,
        headers={"Inference-Header-Content-Length": str(len(header))},
    )
    assert response.status_code == 400
    assert cause in response.json()["error"]
