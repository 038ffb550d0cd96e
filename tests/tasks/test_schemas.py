"""JSON schemas as pydantic and people write them."""

import datetime
import enum
import fractions
import ipaddress
import json
import pathlib
import random
import uuid
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest

from loramux.errors import InvalidInput
from loramux.tasks.reply_grammar import reply_grammar
from tests.support.models import make_adapter


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: Annotated[int, pydantic.Field(ge=1, le=9)] = 9


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


class Tree(pydantic.BaseModel):
    format: Literal["path"]  # a property that is named as a keyword is
    uniqueItems: list["Tree"] = []


TYPES = [
    uuid.UUID, pydantic.UUID4, pydantic.UUID1, fractions.Fraction, datetime.date, pathlib.Path, bytes,
    pydantic.SecretStr, pydantic.Base64Bytes, pydantic.Base64UrlBytes, pydantic.IPvAnyAddress, pydantic.IPvAnyNetwork,
    pydantic.IPvAnyInterface, ipaddress.IPv4Network, ipaddress.IPv6Network, ipaddress.IPv6Interface, set[Colour],
    frozenset[Literal[1, 2, 3]], dict[Colour, bool], dict[uuid.UUID, bool], tuple[bool, Colour], Tree,
    dict[Annotated[str, pydantic.Field(min_length=1, max_length=3)], bool],
    Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
    list[Annotated[Cat | Dog, pydantic.Field(discriminator="kind")] | None],
]  # fmt: skip
SCHEMAS = [
    {
        "oneOf": [{"type": "integer", "minimum": 1, "maximum": 5}, {"$ref": "#/$defs/flags"}],
        "$defs": {"flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}},
    },
    {"type": "array", "items": {"type": "null"}, "uniqueItems": False, "maxItems": 3},
    {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$", "maxLength": 3},
]


def walks(engine, schema, count=6):
    """Texts made of random tokens that the grammar allows, with a taste for those that close something."""
    model = engine.engine._planner.model(None)
    vocabulary, start, chance = (
        model.vocabulary,
        reply_grammar(schema, None, None, model.vocabulary),
        random.Random(0),
    )
    for _ in range(count):
        grammar, text = start.fork(), b""
        while True:
            allowed = np.unpackbits(grammar.allowed(), bitorder="little").nonzero()[0].tolist()
            pieces = {id: vocabulary.piece(id) for id in allowed if vocabulary.piece(id).isascii()}
            pieces = {id: piece for id, piece in pieces.items() if piece not in b"\\eE"} or pieces
            closing = [id for id, piece in pieces.items() if piece in b'"]}' or id in vocabulary.end_ids]
            id = chance.choice(closing if closing and chance.random() < 0.4 else list(pieces))
            if id in vocabulary.end_ids:
                break
            grammar.accept(id)
            text += pieces[id]
        yield text.decode()


@pytest.mark.parametrize("kind", TYPES, ids=lambda kind: str(kind)[-50:])
def test_pydantic_reads_whatever_its_schema_allows(engines, kind):
    adapter = pydantic.TypeAdapter(kind)
    texts = list(walks(engines("gpt2"), adapter.json_schema()))
    assert len(set(texts)) > 1
    for text in texts:
        jsonschema.validate(json.loads(text), adapter.json_schema())
        adapter.validate_json(text)


@pytest.mark.parametrize("schema", SCHEMAS)
def test_other_schemas(engines, schema):
    values = [json.loads(text) for text in walks(engines("gpt2"), schema, 20)]
    assert len({str(value) for value in values}) > 2
    for value in values:
        jsonschema.validate(value, schema)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (
            {"oneOf": [{"type": "integer"}, {"type": "number"}]},
            "more than one choice of a `oneOf`. Use `anyOf`",
        ),
        ({"oneOf": [{"type": "integer"}, {}], "x-guidance": {"coerce_one_of": True}}, "more than one choice"),
        (pydantic.TypeAdapter(set[str]).json_schema(), "Use a list instead of a set"),
        ({"not": {"type": "string"}}, "the keyword `not`"),
        ({"type": "string", "format": "regex"}, "the `format` regex"),
        ({"type": "string", "pattern": "(?=a)b"}, "may not look ahead"),
        ({"properties": []}, "wrong type"),
        ({"properties": {f"p{n}": {"enum": ["a", "b"]} for n in range(5000)}}, "5000 optional properties"),
        ({"type": "integer", "multipleOf": 99999989}, "too complex"),
    ],
)
def test_refusals_are_in_our_words(engines, schema, cause):
    with pytest.raises(InvalidInput, match=cause):
        engines("gpt2").ask("text-generation", "hello", json_schema=schema)


def test_any_end_token_may_end_the_json(engines, tmp_path):
    engine = engines("llama")
    folder = make_adapter(engine.model, tmp_path, "text-generation")
    (folder / "generation_config.json").write_text('{"eos_token_id": [1, 2, 3]}')
    options = {"digest": engine.upload(folder), "json_schema": {"type": "integer"}, "max_new_tokens": 9}
    for end in (1, 2, 3):
        [answer] = engine.ask("text-generation", "hello", logit_bias={end: 100}, **options)
        assert (answer.tokens[-1].id, answer.finish_reason) == (end, "eos_token")
        assert isinstance(json.loads(answer.text), int)
