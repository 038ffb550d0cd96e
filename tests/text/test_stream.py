import functools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loramux.text.stream import TextStream
from loramux.text.vocabulary import Vocabulary
from tests.support import tokenizers

FRAGMENTS = st.sampled_from(["the", " man", " ", "\n", "é", "北京", "👩‍👩‍👧", "a", "ab", "."])
TEXTS = st.lists(FRAGMENTS, min_size=1, max_size=12).map("".join)


@functools.cache
def vocabulary(kind):
    made = tokenizers.byte_bpe(framed=False) if kind == "bytes" else tokenizers.sentence_piece()
    return Vocabulary(made.backend_tokenizer, {}, frozenset())


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    start=TEXTS,
    text=TEXTS,
    stops=st.lists(st.lists(FRAGMENTS, min_size=1, max_size=2).map("".join), max_size=1),
)
def test_chunks_join_to_the_text_before_the_stop_string(kind, start, text, stops):
    words = vocabulary(kind)
    prompt = words.encode(start + ",").ids
    new = words.encode(start + "," + text).ids[len(prompt) :]
    if words.decode(prompt + new) != words.decode(prompt) + text:
        return  # The comma merged with what follows.
    stream, chunks = TextStream(words, prompt, stops), []
    for index, id in enumerate(new):
        chunks.append(stream.add(id, last=index == len(new) - 1))
        if stream.stopped:
            break
    assert "".join(chunks) == (text.split(stops[0])[0] if stops else text)
    assert b"".join(map(words.piece, new)).decode() == text


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_a_character_that_the_limit_cuts_is_left_out(kind):
    words = vocabulary(kind)
    stream = TextStream(words)
    assert "".join(map(stream.add, words.encode("a北京").ids[:-1])) + stream.flush() == "a北"
