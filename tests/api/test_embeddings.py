"""Vectors and attention weights through real clients, held against transformers."""

import base64

import numpy as np
import openai
import pytest
import torch

from loramux.v1 import inference_pb2 as pb
from tests.api.zoo import TEXTS, close_to
from tests.support.reference import Reference


@pytest.fixture(scope="module")
def embedder(zoo):
    return zoo.references["embedder"]


@torch.no_grad()
def vector(reference, ids, normalize=False) -> list[float]:
    """The mean of the tokens, since the tiny checkpoint's files name no pooling."""
    mean = reference.model(input_ids=torch.tensor([ids])).last_hidden_state[0].mean(0)
    return (mean / mean.norm() if normalize else mean).tolist()


@pytest.mark.parametrize("normalize", [None, True])
def test_vectors_on_each_protocol(zoo, embedder, normalize):
    expected = [vector(embedder, ids, normalize) for ids in embedder.tokenizer(TEXTS).input_ids]
    hub = zoo.hub("embedder", "feature-extraction")
    assert hub.feature_extraction(TEXTS[0], normalize=normalize).tolist() == close_to(expected[0])
    assert hub.feature_extraction(TEXTS, normalize=normalize).tolist() == close_to(expected)
    results = zoo.rpc("Embed", model="embedder", texts=TEXTS, normalize=normalize).results
    assert [list(result.embedding) for result in results] == close_to(expected)
    flags = ("-p", "normalize=true") if normalize else ()
    assert zoo.cli.json("run", "feature-extraction", "embedder", TEXTS[0], *flags) == close_to(expected[0])


def test_a_long_text_is_cut_only_when_asked_and_on_the_side_asked(zoo, embedder):
    text = "the man went " * 100 + "hello world " * 200
    first, *ids, last = embedder.tokenizer(text).input_ids
    hub = zoo.hub("embedder", "feature-extraction")
    assert "702" in zoo.request("embedder", "feature-extraction", text).json()["error"]
    start, end = (vector(embedder, [first, *kept, last]) for kept in (ids[:510], ids[-510:]))
    assert hub.feature_extraction(text, truncate=True).tolist() == close_to(start)
    assert hub.feature_extraction(text, truncate=True, truncation_direction="left").tolist() == close_to(end)
    [result] = zoo.rpc(
        "Embed",
        model="embedder",
        texts=[text],
        truncate=True,
        truncation_direction=pb.TRUNCATION_DIRECTION_LEFT,
    ).results
    assert list(result.embedding) == close_to(end)


def test_openai_embeddings_in_every_form(zoo, embedder):
    ids = embedder.tokenizer(TEXTS).input_ids
    expected = [vector(embedder, own, normalize=True) for own in ids]
    # Unless told a format, the client asks for base64 and decodes it.
    for options in ({}, {"encoding_format": "float"}):
        for given, count in ((TEXTS, 2), (TEXTS[0], 1), (ids, 2), (ids[0], 1)):
            response = zoo.openai.embeddings.create(model="embedder", input=given, **options)
            assert [(item.index, item.embedding) for item in response.data] == [
                (index, close_to(own)) for index, own in enumerate(expected[:count])
            ]
            assert (response.model, response.usage.total_tokens) == ("embedder@1", sum(map(len, ids[:count])))

    [item] = zoo.openai.embeddings.create(
        model="embedder", input=TEXTS[0], encoding_format="base64", extra_body={"normalize": False}
    ).data
    assert np.frombuffer(base64.b64decode(item.embedding), "<f4").tolist() == close_to(
        vector(embedder, ids[0])
    )
    with pytest.raises(openai.BadRequestError, match="`dimensions` must be between 1 and 64"):
        zoo.openai.embeddings.create(model="embedder", input=TEXTS, dimensions=65)
    whole, cut = (
        np.array(zoo.openai.embeddings.create(model="embedder", input=TEXTS[0], **options).data[0].embedding)
        for options in ({}, {"dimensions": 8})
    )
    assert cut == pytest.approx(whole[:8] / np.linalg.norm(whole[:8]), abs=1e-5)


@pytest.mark.parametrize(
    ("model", "base", "task"),
    [("intent", "bert", "text-classification"), ("writer", "llama", "text-generation")],
)
@torch.no_grad()
def test_attention_on_each_protocol(zoo, base_paths, model, base, task):
    reference = Reference(base_paths[base], task, zoo.folders[model], attn_implementation="eager")
    encoded = reference.tokenizer(TEXTS[0], return_tensors="pt")
    layers = reference.model(input_ids=encoded.input_ids, output_attentions=True).attentions
    usual = {"tokens": encoded.tokens(), "weights": layers[-1][0].mean(0).tolist()}
    chosen = usual | {"weights": layers[0][0, 2].tolist()}

    assert zoo.post(model, "attention", TEXTS[0]) == close_to(usual)
    assert zoo.post(model, "attention", TEXTS[:1], layer=0, head=2) == close_to([chosen])
    [result] = zoo.rpc("GetAttention", model=model, texts=TEXTS[:1], layer=0, head=2).results
    assert result.tokens == chosen["tokens"]
    assert [list(row.values) for row in result.weights] == close_to(chosen["weights"])
    assert zoo.cli.json("run", "attention", model, TEXTS[0]) == close_to(usual)


def test_eval_correlates_cosines_with_scores(zoo, embedder, tmp_path):
    others = ["my card", "hello world", "a gallon of milk", "she met him"]
    first, *rest = (vector(embedder, ids, True) for ids in embedder.tokenizer([TEXTS[0], *others]).input_ids)
    cosines, scores = np.array(rest) @ first, np.array([4.5, 0, 1, 2])
    rows = [f"{TEXTS[0]},{other},{score}" for other, score in zip(others, scores, strict=True)]
    (data := tmp_path / "pairs.csv").write_text("\n".join(["sentence1,sentence2,score", *rows]))
    report = zoo.cli.json("eval", "embedder", "--task", "feature-extraction", "--data", data)
    assert report["scores"] == close_to(
        {
            "spearman": np.corrcoef(cosines.argsort().argsort(), scores.argsort().argsort())[0, 1],
            "pearson": np.corrcoef(cosines, scores)[0, 1],
        }
    )
