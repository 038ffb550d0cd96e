"""Bad input gets an error that names its cause, and harms no other request."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc import StatusCode

from loramux.v1 import inference_pb2 as pb
from tests.api.zoo import CHAT, MASKED, PROMPT, TEXTS, close_to
from tests.support.chat_templates import WEATHER

FILL = "/v1/models/filler/fill-mask"
CLASSIFY = "/v1/models/intent/text-classification"
TAG = "/v1/models/entities/token-classification"
GENERATE = "/v1/models/writer/text-generation"
SUMMARIZE = "/v1/models/rewriter/summarization"
ANSWER = "/v1/models/answerer/question-answering"
ZERO_SHOT = "/v1/models/entailer/zero-shot-classification"
EMBED = "/v1/models/embedder/feature-extraction"
COMPLETE = "/v1/completions"
CONVERSE = "/v1/chat/completions"


def generating(**parameters) -> dict:
    return {"inputs": PROMPT, "parameters": {"max_new_tokens": 2, **parameters}}


def completing(**fields) -> dict:
    return {"model": "writer", "prompt": PROMPT, "max_tokens": 2, **fields}


def conversing(**fields) -> dict:
    return {"model": "writer", "messages": CHAT, "max_tokens": 2, **fields}


def nested(levels: int) -> dict:
    return {"not": nested(levels - 1)} if levels else {}


REFUSED = [
    (CLASSIFY, {}, "`inputs` is required."),
    (CLASSIFY, [], "The request body must be an object."),
    (CLASSIFY, {"inputs": None}, "`inputs` must be a string or an object or a list."),
    (CLASSIFY, {"inputs": []}, "no inputs"),
    (CLASSIFY, {"inputs": ["a", None]}, "`inputs[1]` must be a string or an object."),
    (CLASSIFY, {"inputs": ["a", "b\ud800"]}, "surrogate in string: line 1 column 20"),
    (CLASSIFY, {"inputs": ["a", "b", ""]}, "2"),
    (CLASSIFY, {"inputs": {"text_pair": "a"}}, "`inputs.text` is required."),
    (CLASSIFY, {"inputs": {"text": "a", "text_pairs": "b"}}, "`inputs.text_pairs` is not supported."),
    (CLASSIFY, {"inputs": "a", "top_k": 1}, "`top_k` is not supported."),
    (CLASSIFY, {"inputs": "a", "parameters": {"topk": 1}}, "is not supported. Did you mean `top_k`?"),
    (CLASSIFY, {"inputs": "a", "parameters": {"top_k": True}}, "`parameters.top_k` must be an integer."),
    (CLASSIFY, {"inputs": "a", "parameters": {"top_k": 0}}, "`top_k` must be at least 1"),
    (CLASSIFY, {"inputs": "a", "stream": True}, "`stream` is not supported"),
    (CLASSIFY + "?top_k=1", {"inputs": "a"}, "`top_k` is not supported."),
    (FILL, {"inputs": "no mask here"}, "[MASK]"),
    (FILL, {"inputs": MASKED, "parameters": {"top_k": 10**9}}, "`top_k` must be between"),
    (TAG, {"inputs": "a", "parameters": {"aggregation_strategy": "best"}}, "'average' or 'max'"),
    (GENERATE, generating(adapter_id="other"), "`parameters.adapter_id` is not supported."),
    (GENERATE, generating(num_beams=4, do_sample=True), "`num_beams`"),
    (
        GENERATE,
        generating(logit_bias=dict.fromkeys(map(str, range(40_000)), 1)),
        "between 0 and 1024, not 40000",
    ),
    (GENERATE, generating(min_p=2), "`min_p` must be between 0 and 1"),
    (CONVERSE, conversing(messages=CHAT * 2049), "`messages` must have at most 2048"),
    (SUMMARIZE, generating(prefix="a" * 10_001), "The length of `prefix`"),
    (
        ANSWER,
        {"inputs": {"question": "a", "context": "a"}, "parameters": {"max_answer_len": 513}},
        "`max_answer_len`",
    ),
    (FILL, {"inputs": MASKED, "parameters": {"targets": ["a" * 201]}}, "A target's length"),
    ("/v1/embeddings", {"model": "embedder", "input": [[9906, 1917]]}, "check_embedding_ctx_length=False"),
    (GENERATE, generating(typical_p=0.5), "`parameters.typical_p`"),
    (GENERATE, generating(truncation=True), "Use `truncate`."),
    (GENERATE, generating(temperature=math.nan), '"temperature": NaN'),
    (GENERATE, generating(grammar={"type": "regex", "value": "a"}), "`parameters.grammar.type`"),
    (GENERATE, generating(grammar={"type": "json", "value": nested(200)}), "nested more than 64"),
    (
        SUMMARIZE,
        generating(generate_parameters={"num_beam_groups": 2}),
        "generate_parameters.num_beam_groups`",
    ),
    (SUMMARIZE, generating(generate_parameters={"max_new_tokens": 3}), "`max_new_tokens` has one value"),
    (SUMMARIZE, generating(min_length=2, min_new_tokens=2), "not both"),
    (SUMMARIZE, generating(clean_up_tokenization_spaces=True), "`parameters.clean_up_tokenization_spaces`"),
    (SUMMARIZE, generating(tgt_lang="de"), "`parameters.tgt_lang` is not supported."),
    (SUMMARIZE, generating(num_beams=2, temperature=0.5), "`num_beams`"),
    ("/v1/models/rewriter/translation", generating(src_lang="en", tgt_lang="xx"), "`tgt_lang`"),
    ("/v1/models/writer/summarization", generating(), "summarization"),
    (ANSWER, {"inputs": {"question": "a"}}, "`inputs.context` is required."),
    (
        ANSWER,
        {"inputs": {"question": "a", "context": "b"}, "parameters": {"max_question_len": 5}},
        "never cut",
    ),
    (ZERO_SHOT, {"inputs": "a", "parameters": {}}, "`parameters.candidate_labels` is required."),
    (ZERO_SHOT, {"inputs": "a", "parameters": {"candidate_labels": "a", "hypothesis_template": "a"}}, "{}"),
    (EMBED, {"inputs": "a", "prompt_name": "title"}, "no prompt 'title'. It has query, document."),
    (
        EMBED,
        {"inputs": "a", "normalize": True, "parameters": {"normalize": False}},
        "`normalize` has one value",
    ),
    (
        "/v1/models/bert/next-sentence-prediction",
        {"inputs": {"text": "a"}},
        "`inputs.text_pair` is required.",
    ),
    (
        "/v1/models/bert/attention",
        {"inputs": "a", "parameters": {"layer": 2}},
        "`layer` must be between -2 and 1",
    ),
    (COMPLETE, completing(suffix="end"), "`suffix` is not supported"),
    (COMPLETE, completing(best_of=3), "`best_of` is not supported"),
    (COMPLETE, completing(n=0), "`n` must be between 1 and 128"),
    (COMPLETE, completing(logit_bias={"word": 1}), "The keys of `logit_bias`"),
    (COMPLETE, completing(prompt=[1, -1]), "`prompt[1]` must be greater than or equal to 0"),
    (COMPLETE, completing(prompt=[1, 10**9]), "token"),
    (CONVERSE, conversing(messages=[]), "`messages` must have at least 1 item"),
    (CONVERSE, conversing(messages=[{"role": "judge", "content": "a"}]), "`messages[0].role`"),
    (CONVERSE, conversing(messages=[{"role": "user"}]), "`messages[0].content` is required"),
    (CONVERSE, conversing(messages=[{"role": "tool", "content": "a"}]), "template ignores `tools`"),
    (
        CONVERSE,
        conversing(messages=[{"role": "user", "content": [{"image_url": {}}]}]),
        "image_url` is not supp",
    ),
    (CONVERSE, conversing(tools=[{"type": "function"}]), "`tools[0].function` is required"),
    (CONVERSE, conversing(tools=[WEATHER]), "template ignores `tools`"),
    (CONVERSE, conversing(tools=[WEATHER] * 2), "Two tools are named `weather`"),
    (CONVERSE, conversing(tools=[{"type": "function", "function": {"name": 'a"b'}}]), "A tool's name must"),
    (CONVERSE, conversing(tool_choice="required"), "there are no `tools`"),
    (CONVERSE, conversing(tools=[WEATHER], tool_choice={"function": {"name": "x"}}), "not among `tools`"),
    (CONVERSE, conversing(reasoning_effort="high"), "has no thinking"),
    (CONVERSE, conversing(chat_template_kwargs={"chat_template": "x"}), "may not set `chat_template`"),
    (CONVERSE, conversing(add_generation_prompt=True, continue_final_message=True), "cannot both be true"),
    (CONVERSE, conversing(stop_token_ids=[10**6]), "`stop_token_ids` holds"),
    (CONVERSE, conversing(top_logprobs=2), "needs `logprobs`"),
    (CONVERSE, conversing(response_format={"type": "json_schema"}), "json_schema.schema` is required"),
]


@pytest.mark.parametrize(("url", "body", "cause"), REFUSED, ids=[str(index) for index in range(len(REFUSED))])
def test_a_refusal_names_its_cause(zoo, url, body, cause):
    response = zoo.tenant.http.post(url, content=json.dumps(body))
    error = response.json()["error"]
    assert response.status_code == 400
    assert cause in (error["message"] if url in (COMPLETE, CONVERSE, "/v1/embeddings") else error)


@pytest.mark.parametrize(
    ("url", "body"),
    [
        (CLASSIFY, {"inputs": "a", "parameters": None, "stream": False, "options": {"wait_for_model": True}}),
        (GENERATE, generating(adapter_id=None, best_of=1, watermark=False, typical_p=1, stop=[], top_k=0)),
        (GENERATE, generating(temperature=1e-30, top_p=1e-9, top_k=10**9)),
        (COMPLETE, completing(suffix=None, best_of=1, user="me", stop=None, logit_bias={}, top_k=-1)),
        (CONVERSE, conversing(tools=[], tool_choice="auto", store=False, response_format={"type": "text"})),
    ],
)
def test_nulls_defaults_and_extremes_pass(zoo, url, body):
    assert zoo.tenant.http.post(url, json=body).status_code == 200


@pytest.mark.parametrize(
    ("rpc", "fields", "cause"),
    [
        ("Classify", {"model": "intent"}, "no inputs"),
        ("Classify", {"model": "intent", "texts": ["a"], "top_k": 0}, "`top_k`"),
        ("Classify", {"model": "intent", "texts": ["a"], "truncation": 9}, "`truncation`"),
        ("Classify", {"model": "intent", "texts": ["a"], "text_pairs": ["b", "c"]}, "`text_pairs` has 2"),
        ("PredictNextSentence", {"model": "bert", "texts": ["a"]}, "`text_pairs` has 0"),
        ("AnswerQuestions", {"model": "answerer", "texts": ["a"]}, "`contexts` has 0"),
        ("ClassifyZeroShot", {"model": "entailer", "texts": ["a"]}, "`candidate_labels`"),
        ("SummarizeStream", {"model": "rewriter", "texts": ["a"], "max_new_tokens": 0}, "`max_new_tokens`"),
        ("TagTokens", {"model": "intent", "texts": ["a"]}, "token-classification"),
        ("Generate", {"model": "writer", "prompt": "a", "messages": CHAT}, "exactly one of"),
        ("Generate", {"model": "writer", "messages": [{"content": "a"}]}, "`messages[0].role`"),
        ("Generate", {"model": "writer", "prompt_token_ids": [-1]}, "token"),
        (
            "Generate",
            {"model": "writer", "prompt": "a", "parameters": {"json_schema": "{"}},
            "not valid JSON",
        ),
        ("GenerateStream", {"model": "writer", "prompt": "a", "parameters": {"top_p": math.nan}}, "`top_p`"),
    ],
)
def test_an_rpc_refusal_names_its_cause(zoo, rpc, fields, cause):
    error = zoo.rpc.refusal(rpc, **fields)
    assert error.code() == StatusCode.INVALID_ARGUMENT
    assert cause in error.details()


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "without a request"),
        ([b"\x12\x03\xed\xa0\x80"], "UTF-8"),  # `texts` holds a lone surrogate
        (
            [pb.ClassifyRequest(model="intent", texts=["a"]).SerializeToString() + b"\x78\x01"],
            "does not know",
        ),
    ],
)
def test_damaged_messages_are_the_callers_fault(zoo, messages, cause):
    with pytest.raises(grpc.RpcError) as raised:
        zoo.rpc.send("Classify", messages)
    assert raised.value.code() == StatusCode.INVALID_ARGUMENT
    assert cause in raised.value.details()


@pytest.mark.parametrize(
    ("url", "body", "cause"),
    [
        (
            GENERATE,
            generating(grammar={"type": "json", "value": {"enum": list(range(40_000))}}),
            "compact JSON",
        ),
        ("/v1/models/bert/attention", {"inputs": ["a " * 254] * 300}, "The answer could take more than"),
        (
            ZERO_SHOT,
            {
                "inputs": "a",
                "parameters": {"candidate_labels": ["a" * 30_000], "hypothesis_template": "{}" * 30_000},
            },
            "900,000,000 characters",
        ),
    ],
    ids=["schema", "answer", "hypothesis"],
)
def test_a_request_that_would_cost_too_much_is_too_large(zoo, url, body, cause):
    response = zoo.tenant.http.post(url, json=body)
    assert (response.status_code, response.json()["code"]) == (413, "too_large")
    assert cause in response.json()["error"]


def test_only_the_bad_requests_among_good_ones_fail(zoo):
    labels, text = zoo.expected_labels(TEXTS[0]), zoo.expected_generation(PROMPT, 2).text
    good = [(CLASSIFY, {"inputs": TEXTS[0]}, [labels]), (GENERATE, generating(), [{"generated_text": text}])]
    bad = [(CLASSIFY, {"inputs": inputs}, None) for inputs in (None, "", "\udc00", "word " * 5000)]
    bad += [
        (GENERATE, generating(temperature=math.nan), None),
        (GENERATE, generating(logit_bias={10**8: 1}), None),
    ]
    cases = [case for fault in bad * 3 for case in (fault, *good)]
    with ThreadPoolExecutor(16) as pool:
        responses = pool.map(lambda case: zoo.tenant.http.post(case[0], content=json.dumps(case[1])), cases)
    for (_, _, expected), response in zip(cases, responses, strict=True):
        assert response.status_code == (400 if expected is None else 200)
        assert expected is None or response.json() == close_to(expected)


def test_unknown_routes_methods_and_deadlines(zoo):
    http = zoo.tenant.http
    response = http.post("/v1/models/bert/fill_mask", json={"inputs": MASKED})
    assert response.status_code == 404
    assert "fill-mask" in response.json()["error"]
    response = http.get(FILL)
    assert (response.status_code, response.headers["allow"]) == (405, "POST")
    for timeout in ("soon", "0", "-1", "nan", "inf"):
        response = http.post(FILL, json={"inputs": MASKED}, headers={"x-request-timeout": timeout})
        assert "`X-Request-Timeout`" in response.json()["error"]


def test_refusals_are_counted(server, tenant):
    tenant.http.post("/v1/models/bert/fill-mask", content=b"{")
    tenant.http.post(COMPLETE, json={"model": "llama", "prompt": "a", "n": 0})
    for protocol, base in (("rest", "bert"), ("openai", "llama")):
        labels = {"tenant": tenant.name, "protocol": protocol, "base": base, "status": "invalid_input"}
        assert server.metric("requests_total", **labels) == 1
