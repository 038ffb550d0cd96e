"""Reranking, tokenizing, and the routes of a model's bare URL."""

import numpy as np
import pytest
import torch
from huggingface_hub import InferenceClient

from tests.api.zoo import CHAT, LABELS, MASKED, PROMPT, TEXTS, close_to
from tests.support.models import make_adapter
from tests.support.reference import Reference

QUERY = "where is my card ?"
DOCUMENTS = [*TEXTS, "", "the cat " * 400]


@pytest.fixture(scope="module")
def ranker(server, base_paths, tmp_path_factory):
    folder = make_adapter(base_paths["bert"], tmp_path_factory.mktemp("ranker"), labels=["score"])
    tenant = server.new_tenant()
    tenant.upload("ranker", "bert", folder)
    return tenant, Reference(base_paths["bert"], "text-classification", folder)


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank"])
def test_documents_come_best_first_with_pefts_scores(ranker, path):
    tenant, reference = ranker
    scores = []
    for document in DOCUMENTS:
        pair = reference.tokenizer([QUERY], [document], truncation=True, max_length=512, return_tensors="pt")
        with torch.no_grad():
            scores.append(reference.model(**pair).logits.sigmoid().item())
    expected = [{"index": int(at), "relevance_score": scores[at]} for at in np.argsort(scores)[::-1]]
    body = {"model": "ranker", "query": QUERY, "documents": DOCUMENTS}
    assert tenant.http.post(path, json=body).json()["results"] == close_to(expected)
    as_objects = {"documents": [{"text": text} for text in DOCUMENTS], "top_n": 2, "return_documents": True}
    assert tenant.http.post(path, json=body | as_objects).json()["results"] == close_to(
        [each | {"document": {"text": DOCUMENTS[each["index"]]}} for each in expected[:2]]
    )


def test_long_documents_are_cut_or_refused_as_asked(ranker, zoo):
    def rerank(tenant=ranker[0], model="ranker", document=DOCUMENTS[-1], **fields):
        return tenant.http.post(
            "/v1/rerank", json={"model": model, "query": QUERY, "documents": [document], **fields}
        )

    assert rerank(max_tokens_per_doc=2).json()["results"] == close_to(
        rerank(document="the cat").json()["results"]
    )
    assert "window is 512" in rerank(truncation=False).json()["error"]
    assert "one output, and this has 3" in rerank(zoo.tenant, "intent").json()["error"]
    assert "does not serve rerank" in rerank(zoo.tenant, "writer").json()["error"]


@pytest.mark.parametrize("model", ["intent", "writer", "rewriter"])
def test_tokenizing_is_the_models_own(zoo, model):
    tokenizer, http = zoo.references[model].tokenizer, zoo.tenant.http
    for text in (TEXTS[1], ""):
        for framed in (True, False):
            ids = tokenizer(text, add_special_tokens=framed).input_ids
            body = {"model": model, "prompt": text, "add_special_tokens": None if framed else False}
            answer = http.post("/tokenize", json=body | {"return_token_strs": True}).json()
            assert (answer["tokens"], answer["count"]) == (ids, len(ids))
            assert answer["token_strs"] == tokenizer.convert_ids_to_tokens(ids)
            assert answer["max_model_len"] == http.get(f"/v1/models/{model}").json()["max_model_len"]
            text_again = http.post("/detokenize", json={"model": model, "tokens": ids}).json()
            assert text_again == {"prompt": tokenizer.decode(ids)}
    assert "token ids run from 0" in http.post("/detokenize", json={"model": model, "tokens": [10**6]}).text


def test_a_models_bare_url_does_its_obvious_task(server, zoo):
    def client(model, task=""):
        return InferenceClient(f"{server.url}/v1/models/{model}{task}", api_key=zoo.tenant.key)

    for model, method, arguments in [
        ("bert", "fill_mask", [MASKED]),
        ("intent", "text_classification", [TEXTS[0]]),
        ("entities", "token_classification", [TEXTS[1]]),
        ("answerer", "question_answering", ["Who?", TEXTS[1]]),
        ("entailer", "zero_shot_classification", [TEXTS[0], LABELS]),
    ]:
        named = client(model, "/" + method.replace("_", "-"))
        assert getattr(client(model), method)(*arguments) == getattr(named, method)(*arguments)
    writer = client("writer")
    assert writer.text_generation(PROMPT, max_new_tokens=5) == zoo.expected_generation(PROMPT, 5).text
    reply, options = zoo.expected_generation(CHAT, 5).text, {"max_tokens": 5, "temperature": 0}
    assert writer.chat_completion(CHAT, **options).choices[0].message.content == reply
    assert (
        "".join(
            each.choices[0].delta.content for each in writer.chat_completion(CHAT, stream=True, **options)
        )
        == reply
    )
    assert (
        "no one obvious task" in zoo.tenant.http.post("/v1/models/t5", json={"inputs": "a"}).json()["error"]
    )

    vectors = np.array(zoo.post("embedder", "feature-extraction", [QUERY, *TEXTS], normalize=True))
    for url in (client("embedder"), client("embedder", "/sentence-similarity")):
        assert url.sentence_similarity(QUERY, TEXTS) == close_to((vectors[1:] @ vectors[0]).tolist())
