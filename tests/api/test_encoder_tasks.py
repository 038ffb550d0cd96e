"""Fill-mask, classification and tagging through real clients, held against transformers and PEFT."""

import re
import unicodedata

import pytest

from loramux.v1 import inference_pb2 as pb
from tests.api.zoo import MASKED, TEXTS, close_to, fields_of

TWO_MASKS = "The man went to the [MASK]. He bought a [MASK] of milk."


def test_fill_mask_on_each_protocol(zoo):
    [expected] = zoo.expected_masks(MASKED)
    assert zoo.post("filler", "fill-mask", MASKED) == close_to(expected)
    assert fields_of(zoo.hub("filler", "fill-mask").fill_mask(MASKED), expected) == close_to(expected)
    response = zoo.rpc("FillMask", model="filler", texts=[MASKED])
    assert fields_of(response.results[0].masks[0].candidates, expected) == close_to(expected)
    assert response.model == "filler@1"


def test_fill_mask_shapes_follow_the_inputs(zoo):
    [one], two = zoo.expected_masks(MASKED, top_k=2), zoo.expected_masks(TWO_MASKS, top_k=2)
    assert zoo.post("filler", "fill-mask", TWO_MASKS, top_k=2) == close_to(two)
    assert zoo.post("filler", "fill-mask", [MASKED], top_k=2) == close_to([one])
    assert zoo.post("filler", "fill-mask", [TWO_MASKS, MASKED], top_k=2) == close_to([two, one])
    results = zoo.rpc("FillMask", model="filler", texts=[TWO_MASKS, MASKED], top_k=2).results
    masks = [[fields_of(mask.candidates, one) for mask in result.masks] for result in results]
    assert masks == close_to([two, [one]])


def test_fill_mask_targets(zoo):
    [ranked] = zoo.expected_masks(MASKED, top_k=50)
    wanted = [candidate for candidate in ranked if candidate["token_str"].isalpha()][3:5]
    targets = [candidate["token_str"] for candidate in reversed(wanted)]
    assert zoo.post("filler", "fill-mask", MASKED, targets=targets) == close_to(wanted)
    [result] = zoo.rpc("FillMask", model="filler", texts=[MASKED], targets=targets).results
    assert fields_of(result.masks[0].candidates, wanted) == close_to(wanted)


def test_classification_on_each_protocol(zoo):
    expected = [zoo.expected_labels(text) for text in TEXTS]
    assert zoo.post("intent", "text-classification", TEXTS[0]) == close_to(expected[:1])
    assert zoo.post("intent", "text-classification", TEXTS) == close_to(expected)
    best = zoo.hub("intent", "text-classification").text_classification(TEXTS[0], top_k=2)
    assert fields_of(best, expected[0]) == close_to(expected[0][:2])
    results = zoo.rpc("Classify", model="intent", texts=TEXTS).results
    assert [fields_of(result.labels, expected[0]) for result in results] == close_to(expected)


def test_classification_of_pairs_with_another_function(zoo):
    expected = zoo.expected_labels(TEXTS[0], TEXTS[1], function="sigmoid")
    pair = {"text": TEXTS[0], "text_pair": TEXTS[1]}
    assert zoo.post("intent", "text-classification", pair, function_to_apply="sigmoid") == close_to(
        [expected]
    )
    [result] = zoo.rpc(
        "Classify",
        model="intent",
        texts=TEXTS[:1],
        text_pairs=TEXTS[1:2],
        function_to_apply=pb.SCORE_FUNCTION_SIGMOID,
    ).results
    assert fields_of(result.labels, expected) == close_to(expected)


def test_long_text_is_cut_only_when_asked(zoo):
    text = "the man went home " * 1000
    for parameters in ({}, {"truncation": False}, {"truncation": "do_not_truncate"}):
        assert zoo.request("intent", "text-classification", text, **parameters).status_code == 400
    expected = zoo.expected_labels(text)
    assert zoo.post("intent", "text-classification", text, truncation=True) == close_to([expected])
    [result] = zoo.rpc("Classify", model="intent", texts=[text], truncation=pb.TRUNCATION_ONLY_FIRST).results
    assert fields_of(result.labels, expected) == close_to(expected)


def test_tags_of_tokens_on_each_protocol(zoo):
    expected = zoo.expected_tags(TEXTS[1])
    options = {"aggregation_strategy": "none", "ignore_labels": []}
    tags = zoo.post("entities", "token-classification", TEXTS[1], **options)
    assert fields_of(tags, expected) == close_to(expected)
    tags = zoo.hub("entities", "token-classification").token_classification(TEXTS[1], **options)
    assert fields_of(tags, expected) == close_to(expected)
    [result] = zoo.rpc(
        "TagTokens",
        model="entities",
        texts=TEXTS[1:2],
        aggregation_strategy=pb.AGGREGATION_STRATEGY_NONE,
        ignore_labels={},
    ).results
    assert fields_of(result.entities, expected) == close_to(expected)


@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_offsets_index_the_callers_own_string(zoo, form):
    text = unicodedata.normalize(form, "👩‍👩‍👧 Zoë met\tZoë\r\nin 北京 and went to the store")
    [entities] = zoo.post("entities", "token-classification", [text], ignore_labels=[])
    assert entities[-1]["end"] == len(text)
    assert all(entity["word"] == text[entity["start"] : entity["end"]] for entity in entities)
    [result] = zoo.rpc("TagTokens", model="entities", texts=[text], ignore_labels={}).results
    assert fields_of(result.entities, entities) == close_to(entities)
    named = [entity for entity in entities if entity["entity_group"] != "O"]
    assert zoo.post("entities", "token-classification", text) == close_to(named)


def test_headers_say_what_answered(zoo):
    url, body = "/v1/models/intent/text-classification", b'\xef\xbb\xbf{"inputs": "hello"}'
    headers = {"content-type": "application/x-www-form-urlencoded", "x-request-id": "mine-1"}
    response = zoo.tenant.http.post(url, content=body, headers=headers)
    assert response.json() == close_to([zoo.expected_labels("hello")])
    assert (response.headers["x-loramux-model"], response.headers["x-request-id"]) == ("intent@1", "mine-1")
    stages = [part.split(";")[0] for part in response.headers["server-timing"].split(", ")]
    assert stages == ["queue", "compute", "total"]
    for unfit in (b"a\tb", b"\xff", b"z" * 129):
        response = zoo.tenant.http.post(url, content=body, headers={b"x-request-id": unfit})
        assert re.fullmatch("[0-9a-f]{24}", response.headers["x-request-id"])
