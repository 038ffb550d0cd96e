"""Tool calls and thinking, from a template to a parsed reply. Random tokens within the grammar stand for a model."""

import dataclasses
import functools
import json
import random
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest
from transformers.utils.chat_parsing import parse_response

from loramux.errors import InvalidInput
from loramux.jobs import Token, ToolCall, join_calls, join_reasoning
from loramux.model_files.tokenizer import vocabulary_of
from loramux.parameters import Chat, Message
from loramux.tasks.chat import render_chat, reply_shape
from loramux.tasks.reply_grammar import reply_grammar
from loramux.text.reply_format import CallFormat, call_format_of
from loramux.text.reply_parser import ReplyParser
from loramux.text.stream import TextStream
from loramux.text.templates import SandboxedTemplate, TrustedTemplate
from tests.support import chat_templates as forms
from tests.support import tokenizers

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>"]
SCHEMAS = {
    "get": {"type": "object", "properties": {"key": {"type": "string"}}, "required": ["key"]},
    "get_all": {
        "properties": {"where": {"$ref": "#/$defs/place"}, "limit": {"type": "integer", "maximum": 9}},
        "$defs": {"place": {"type": "object", "properties": {"x": {"type": "boolean"}}, "required": ["x"]}},
    },
    "now": None,
}
TOOLS = [
    {"type": "function", "function": {"name": name} | ({"parameters": schema} if schema else {})}
    for name, schema in SCHEMAS.items()
]
ANSWER = {
    "type": "object",
    "properties": {"name": {"enum": ["a"]}},
    "required": ["name"],
    "additionalProperties": False,
}
HELLO = [Message("user", "hello")]
FORMS = ["HERMES", "ALWAYS_THINKS", "LLAMA", "MISTRAL", "MISTRAL_ARGS"]


@functools.cache
def model_of(form, markers="spelled", declared=False):
    """The markers are "spelled" in ordinary tokens, or are "added" tokens, or "special" ones."""
    tokenizer = tokenizers.byte_bpe(framed=False) if markers == "added" else tokenizers.sentence_piece()
    if markers != "spelled":
        tokenizer.add_tokens(MARKERS, special_tokens=markers == "special")
    tokenizer.chat_template = source = getattr(forms, form, form)
    tokenizer.response_template = forms.HERMES_RESPONSE if declared else None
    vocabulary = vocabulary_of(
        tokenizer, [tokenizer.eos_token_id], TrustedTemplate(source, source, tokenizer)
    )
    return SimpleNamespace(vocabulary=vocabulary, encoder_decoder=False, reference=tokenizer)


def prepare(model, chat, schema=None):
    shape = reply_shape(chat, render_chat(chat, model), schema is not None, model)
    return shape, reply_grammar(schema, chat, shape, model.vocabulary)


def read(model, shape, ids, stops=()):
    """The content, the thinking and the calls."""
    stream, tokens = TextStream(model.vocabulary, [50], stops, shape), []
    for at, id in enumerate(ids, 1):
        tokens.append(token := Token(id, stream.add(id, last=at == len(ids)), 0))
        if stream.parser:
            token.reasoning, token.tool_calls = stream.parser.take()
        if stream.stopped:
            break
    assert not (stream.parser and stream.parser.cut_off)
    calls = [(call.name, json.loads(call.arguments)) for call in join_calls(tokens)]
    return "".join(token.text for token in tokens), join_reasoning(tokens), calls


def ids_of(model, text):
    return model.vocabulary.encode(model.reference.eos_token + text).ids[1:]  # with no space put before it


def walk(model, grammar, chance):
    """Random tokens that the grammar allows, with a taste for markers, and for what closes something."""
    vocabulary, ids, planned = model.vocabulary, [], []
    (end,) = vocabulary.end_ids
    phrases = [
        ids_of(model, text) for text in [*MARKERS, "</think>", '"', '"', "}", '{"name": "', '\\"', "\n"]
    ]
    while True:
        allowed = np.unpackbits(grammar.allowed(), bitorder="little")
        if not planned and chance.random() < 0.5:
            planned = list(chance.choice(phrases))
        id = planned.pop(0) if planned else end if chance.random() < 0.3 else None
        if id is None or not allowed[id]:
            plain = [id for id in allowed.nonzero()[0].tolist() if vocabulary.piece(id).isascii()]
            id, planned = (
                chance.choice([id for id in plain if vocabulary.piece(id) not in b"eE"] or plain),
                [],
            )
        ids.append(id)
        if id == end:
            return ids
        grammar.accept(id)


@pytest.mark.parametrize("markers", ["spelled", "added", "special"])
@pytest.mark.parametrize("form", FORMS)
def test_whatever_the_grammar_allows_is_parsed_as_valid_calls(form, markers):
    model, chance = model_of(form, markers), random.Random(0)
    cases = [
        (Chat(HELLO, TOOLS, must_call=True), None, range(1, 99)),
        (Chat(HELLO, TOOLS, ["get"], must_call=True, parallel_tool_calls=False), None, [1]),
        (Chat(HELLO, TOOLS), None, range(99)),
        (Chat(HELLO, TOOLS), ANSWER, range(99)),
        (Chat(HELLO, TOOLS, []), None, [0]),
        (Chat(HELLO), ANSWER, [0]),
    ]
    for chat, schema, counts in cases:
        shape, grammar = prepare(model, chat, schema)
        seen = set()
        for _ in range(30):
            content, _, calls = read(model, shape, walk(model, grammar.fork(), chance))
            assert len(calls) in counts
            seen.add(bool(calls))
            for name, arguments in calls:
                assert name in chat.callable_names
                jsonschema.validate(arguments, SCHEMAS[name] or {"maxProperties": 0})
                assert arguments.keys() <= (SCHEMAS[name] or {"properties": {}})["properties"].keys()
            if chat.must_call or (schema and calls):
                assert not content
            elif schema:
                assert json.loads(content) == {"name": "a"}
        assert seen == {bool(count) for count in counts}


@pytest.mark.parametrize("markers", ["spelled", "added", "special"])
@pytest.mark.parametrize("form", ["HERMES", "LLAMA", "MISTRAL", "MISTRAL_ARGS"])
def test_a_reply_as_the_template_writes_it_is_allowed_and_read_back(form, markers):
    model = model_of(form, markers)
    calls = [("get", {"key": 'a "}" \\ é'}), ("now", {})][: 1 if form == "LLAMA" else 2]
    said = ("Let me see.", "Hm, <b>.") if form == "HERMES" else ("", "")
    written = [ToolCall("a1b2c3d4e", name, json.dumps(arguments)) for name, arguments in calls]
    chat = Chat(HELLO, TOOLS)
    whole = Chat(
        [*HELLO, Message("assistant", said[0], None, said[1], written)], TOOLS, add_generation_prompt=False
    )
    reply = render_chat(whole, model).removeprefix(render_chat(chat, model))
    ids = ids_of(model, reply.replace(', "id": "a1b2c3d4e"', "").replace("[CALL_ID]a1b2c3d4e", ""))
    shape, grammar = prepare(model, chat)
    assert all(grammar._matchers[0].consume_token(id) for id in ids)
    assert read(model, shape, ids) == (*said, calls)
    if form == "HERMES":
        expected = parse_response(
            reply.removesuffix(model.reference.eos_token), forms.HERMES_RESPONSE, prefix=""
        )
        assert (expected["content"], expected["reasoning_content"]) == said
        assert [(call["name"], call["arguments"]) for call in expected["tool_calls"]] == calls


@pytest.mark.parametrize("form", FORMS)
def test_pieces_join_to_the_whole_however_the_text_is_cut(form):
    model, chance = model_of(form), random.Random(1)
    shape, grammar = prepare(model, Chat(HELLO, TOOLS))

    def parsed(pieces):
        parser, tokens = ReplyParser(shape), []
        for at, piece in enumerate(pieces, 1):
            text = parser.feed(piece, last=at == len(pieces))
            tokens.append(Token(0, text, 0, False, b"", (), *parser.take()))
        calls = [dataclasses.replace(call, id="") for call in join_calls(tokens)]
        return "".join(token.text for token in tokens), join_reasoning(tokens), calls

    for _ in range(60):
        text = b"".join(map(model.vocabulary.piece, walk(model, grammar.fork(), chance)[:-1])).decode()
        text = text[: chance.choice([None, chance.randint(0, len(text))])]  # as by the token limit
        cuts = sorted(chance.choices(range(len(text) + 1), k=3))
        pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        assert parsed([text]) == parsed([*text, ""]) == parsed(pieces)


def test_a_stop_string_ends_only_the_content():
    model = model_of("HERMES")
    shape, _ = prepare(model, Chat(HELLO, TOOLS))
    call = '<tool_call>\n{"name": "get", "arguments": {"key": "END"}}\n</tool_call>'
    text = f"<think>END</think>E {call}"
    assert read(model, shape, ids_of(model, text), ["END"]) == ("E", "END", [("get", {"key": "END"})])
    assert read(model, shape, ids_of(model, f"a END {call}"), ["END"]) == ("a ", "", [])


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (tokenizers.CHAT_TEMPLATE, "ignores `tools`"),
        (forms.FORGETS_CALLS, "a name followed by JSON"),
        (
            forms.HERMES.replace("{{ m.content }}", "{{ m.content if m.role != 'tool' }}"),
            "ignores `tool` messages",
        ),
        (forms.MISTRAL_ARGS.replace("arguments | tojson", "arguments | xmlattr"), "a name followed by JSON"),
    ],
)
def test_a_template_that_cannot_carry_tools_says_so(template, cause):
    earlier = [*HELLO, Message("assistant", "", tool_calls=[ToolCall("1", "get", "{}")])]
    for chat in (Chat(HELLO, TOOLS), Chat(HELLO, TOOLS, []), Chat(earlier)):
        with pytest.raises(InvalidInput, match=cause):
            prepare(model_of(template), chat)
    assert prepare(model_of(template), Chat(HELLO))[1] is None


def test_a_response_template_gives_the_format_that_the_chat_template_lacks():
    model = model_of("FORGETS_CALLS", declared=True)
    assert call_format_of(model.vocabulary) == dataclasses.replace(
        call_format_of(model_of("HERMES").vocabulary), in_template=False
    )
    calls = [ToolCall("1", "get", '{"key": "é"}'), ToolCall("2", "now", "")]
    chat = Chat([*HELLO, Message("assistant", "", tool_calls=calls), Message("tool", "x")], TOOLS)
    assert render_chat(chat, model) == render_chat(chat, model_of("HERMES")).replace("!!!", "")


def test_llamas_form_has_one_call_and_may_start_with_its_tag():
    model = model_of("LLAMA", "special")
    assert call_format_of(model.vocabulary) == CallFormat('{"name": "', '", "parameters": ', None, "}")
    shape, grammar = prepare(model, Chat(HELLO, TOOLS))
    ids = ids_of(model, '<|python_tag|>{"name": "now", "parameters": {}}</s>')
    assert grammar._matchers[0].consume_tokens(ids)
    assert read(model, shape, ids) == ("", "", [("now", {})])


@pytest.mark.parametrize("form", ["HERMES", "LLAMA", "MISTRAL"])
@pytest.mark.parametrize(
    "options",
    [{}, {"add_generation_prompt": False}, {"continue_final_message": True}, {"enable_thinking": False}],
    ids=str,
)
def test_prompts_are_transformers_own_in_the_sandbox_too(form, options):
    model = model_of(form)
    function = {"name": "get", "arguments": {"key": "é<"}}
    messages = [
        {"role": "user", "content": "hello"},
        {
            "role": "assistant",
            "content": "",
            "reasoning": "hm",
            "tool_calls": [{"id": "123456789", "function": function}],
        },
        {"role": "tool", "content": "7", "tool_call_id": "123456789"},
        {"role": "assistant", "content": "It is "},
    ]
    usual = {"add_generation_prompt": "continue_final_message" not in options}
    expected = model.reference.apply_chat_template(messages, TOOLS, tokenize=False, **usual | options)
    call = ToolCall("123456789", "get", json.dumps(function["arguments"]))
    own = [*HELLO, Message("assistant", "", None, "hm", [call]), Message("tool", "7", tool_call_id=call.id)]
    fields = {"reasoning_effort": "none"} if "enable_thinking" in options else options
    chat = Chat([*own, Message("assistant", "It is ")], TOOLS, **fields)
    source, vocabulary = getattr(forms, form), model.vocabulary
    template = SandboxedTemplate(source, source, vocabulary.special_tokens)
    sandboxed = SimpleNamespace(vocabulary=dataclasses.replace(vocabulary, chat_template=template))
    assert render_chat(chat, model) == render_chat(chat, sandboxed) == expected


@pytest.mark.parametrize("form", ["HERMES", "ALWAYS_THINKS"])
def test_no_effort_means_no_thinking(form):
    model, chat = model_of(form), Chat(HELLO, reasoning_effort="none")
    assert render_chat(chat, model).rstrip().endswith("</think>")
    assert prepare(model, chat) == (None, None)
    assert prepare(model, Chat(HELLO))[0].starts_thinking == (form == "ALWAYS_THINKS")


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({"properties": {"a": {"not": {}}}}, "Tool `bad`: .*`not`"),
        ({"type": "string"}, "Tool `bad`: .*`object`"),
        ({"properties": 3}, "Tool `bad`: .*wrong type"),
    ],
)
def test_a_tool_whose_schema_cannot_be_enforced_is_named(parameters, cause):
    bad = {"type": "function", "function": {"name": "bad", "parameters": parameters}}
    with pytest.raises(InvalidInput, match=cause):
        prepare(model_of("HERMES"), Chat(HELLO, [*TOOLS, bad]))
