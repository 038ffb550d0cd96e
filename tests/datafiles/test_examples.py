import json

import pytest

from loramux.datafiles import ReadOptions
from loramux.datafiles.examples import Conversation, LabelledText, Text, read_examples
from loramux.errors import InvalidInput

SENTENCES = [
    (["Zoë", "left", "New", "York"], ["B-PER", "O", "B-LOC", "I-LOC"]),
    (["#fun", '"', "Paris", "Rome"], ["O", "O", "B-LOC", "B-LOC"]),
]


@pytest.fixture
def read(tmp_path):
    def read(name, content, task="token-classification", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_examples(tmp_path / name, task, ReadOptions(**options))

    return read


def conll(line, before="", tags=None, between="\n"):
    blocks = []
    for number, (words, own) in enumerate(SENTENCES):
        pairs = enumerate(zip(words, tags[number] if tags else own, strict=True), start=1)
        lines = (line.format(n=n, word=word, tag=tag, sentence=number + 1) + "\n" for n, (word, tag) in pairs)
        blocks.append(before + "".join(lines))
    return between.join(blocks)


def quoted(content):
    return content.replace('"', '""""')


TAGGED_FILES = {
    "two.conll": conll("{word} {tag}"),
    "tabs.tsv": conll("{word}\t{tag}"),
    "windows.txt": conll("{word}\t{tag} ").replace("\n", "\r\n").encode("utf-16"),
    "header.conll": "word tag\n" + conll("{word} {tag}"),
    "header.tsv": "Token\tTag\n" + conll("{word}\t{tag}"),
    "eng.train": "-DOCSTART- -X- -X- O\n\n" + conll("{word} NNP B-NP {tag}", "# text = a\n"),
    "comments.conll": conll("{word} {tag}", "# source\n", between="\n \n\n"),
    "universal.iob2": conll("{n}\t{word}\t{tag}\t-\tname", "# sent_id = 1\n# text = a\tb\n"),
    "iob1.conll": conll(
        "{word} {tag}", tags=[["I-PER", "O", "I-LOC", "I-LOC"], ["O", "O", "I-LOC", "B-LOC"]]
    ),
    "bioes.conll": conll(
        "{word} {tag}", tags=[["S-PER", "O", "B-LOC", "E-LOC"], ["O", "O", "S-LOC", "S-LOC"]]
    ),
    "bilou.conll": conll(
        "{word} {tag}", tags=[["U-PER", "O", "B-LOC", "L-LOC"], ["O", "O", "U-LOC", "U-LOC"]]
    ),
    "cases.conll": conll(
        "{word} {tag}", tags=[["B-PER", "o", "b-loc", "I-LOC"], ["O", "o", "B-LOC", "B-LOC"]]
    ),
    "small-o.conll": conll(
        "{word} NN {tag}", tags=[["b-PER", "o", "b-LOC", "i-LOC"], ["o", "o", "s-LOC", "s-LOC"]]
    ),
    "joints.conll": conll(
        "{word} {tag}", tags=[["B_PER", "O", "B\u2013LOC", "I_LOC"], ["O", "O", "B_LOC", "B-LOC"]]
    ),
    "some-bare.conll": conll("{word} {tag}", tags=[["PER", "O", "LOC", "LOC"], ["O", "O", "B-LOC", "B-LOC"]]),
    "word-rows.csv": "sentence_id,word,tag\n" + quoted(conll("{sentence},{word},{tag}", between="")),
    "blank-rows.csv": "word,tag\n" + quoted(conll("{word},{tag}")),
    "hub.jsonl": "\n".join(json.dumps({"tokens": words, "ner_tags": tags}) for words, tags in SENTENCES),
    "pandas.tsv": "tokens\ttags\n" + "".join(f"{words}\t{tags}\n" for words, tags in SENTENCES),
    "spaced.tsv": "text\tlabels\n" + "".join(f"{' '.join(w)}\t{' '.join(t)}\n" for w, t in SENTENCES),
}


@pytest.mark.parametrize("name", TAGGED_FILES)
def test_tagged_sentences_read_the_same_in_every_form(read, name):
    assert [(sentence.words, sentence.tags) for sentence in read(name, TAGGED_FILES[name])] == SENTENCES


def test_spans_index_the_sentences_text(read):
    sentence = read("a.conll", TAGGED_FILES["two.conll"])[0]
    assert [(kind, sentence.text[start:end]) for kind, start, end in sentence.spans()] == [
        ("PER", "Zoë"),
        ("LOC", "New York"),
    ]


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("PER PER, LOC LOC O O O", ["a b/PER", "#a b/LOC"]),
        ("PER per, LOC LOC o o o o", ["a b/PER", "#a b/LOC"]),
        ("B I, B O", ["a b/ENTITY", "#a/ENTITY"]),
        ("NOUN noun, NOUN o", ["a/NOUN", "b/NOUN", "#a/NOUN", "b/o"]),
    ],
)
def test_bare_tags_join_only_in_a_file_that_has_an_outside_tag(read, tags, expected):
    sentences = zip((["a", "b"], ["#a", *"bcdef"]), map(str.split, tags.split(",")), strict=True)
    content = "\n".join("".join(f"{w} {t}\n" for w, t in zip(*pair, strict=False)) for pair in sentences)
    found = [f"{each.text[a:b]}/{kind}" for each in read("a.conll", content) for kind, a, b in each.spans()]
    assert found == expected


def test_a_label_takes_its_commonest_spelling(read):
    typed = [
        "Card Arrival",
        "card_arrival",
        "CARD-ARRIVAL",
        "card_arrival",
        ["card  arrival", "card_arrival"],
    ]
    distinct = ["1", "-1", "A", "A-", "A+", "C#", "up 1", "up -1", "re sign", "resign"]
    content = "\n".join(json.dumps({"text": "a", "label": label}) for label in typed + distinct)
    notices = []
    examples = read("a.jsonl", content, "text-classification", notify=notices.append)
    assert [example.labels for example in examples] == [(each,) for each in ["card_arrival"] * 5 + distinct]
    assert len(notices) == 1 and "'Card Arrival' as 'card_arrival'" in notices[0]


def test_conllu_gives_parts_of_speech_without_its_multiword_lines(read):
    rows = [("1-2", "don't", "_"), ("1", "do", "AUX"), ("2", "n't", "PART"), ("2.1", "go", "VERB")]
    content = "# text = don't\n" + "".join(
        f"{n}\t{word}\t_\t{tag}" + "\t_" * 6 + "\n" for n, word, tag in rows
    )
    (sentence,) = read("a.conllu", content)
    assert (sentence.words, sentence.tags) == (["do", "n't"], ["AUX", "PART"])


def test_two_columns_of_tags_need_a_choice(read):
    content = conll("{word} {tag} O")
    with pytest.raises(InvalidInput, match=r"column 2 \('B-PER'\) or 3 \('O'\). Choose with --label-column"):
        read("a.conll", content)
    assert read("a.conll", content, columns={"label": "2"})[0].tags == SENTENCES[0][1]


@pytest.mark.parametrize(
    ("name", "content", "task", "cause"),
    [
        ("a.conll", "a O\nb O\n\nc O\nd\n", "token-classification", "row 4: line 5 has 1 columns"),
        ("a.txt", "just\nwords\n", "token-classification", "has no tags"),
        ("a.txt", "the cat sat\nit was warm\n", "token-classification", "--label-column"),
        ("a.jsonl", '{"tokens": ["a", "b"], "tags": ["O"]}', "token-classification", "2 words and 1 tags"),
        ("a.jsonl", '{"tokens": ["a"], "tags": [0]}', "token-classification", "tags are numbers"),
        ("a.txt", "a [MASK] b\n", "fill-mask", "'answer' column"),
        ("a.txt", "plain text\n", "summarization", "holds the answer"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "a"}]}', "text-generation", "must end with"),
        (
            "a.jsonl",
            '{"messages": [{"from": "human", "value": "a"}]}',
            "text-generation",
            "'role' and 'content'",
        ),
        ("a.jsonl", '{"instruction": "a", "input": "b", "output": "c"}', "text-generation", "--text-column"),
    ],
)
def test_what_does_not_fit_the_task_is_refused_with_the_cause(read, name, content, task, cause):
    with pytest.raises(InvalidInput, match=cause):
        read(name, content, task)


MESSAGES = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


@pytest.mark.parametrize(
    ("task", "item", "expected"),
    [
        ("text-classification", {"text": "a", "label": 1.0}, LabelledText(1, "a", None, ("1",))),
        ("text-classification", {"text": "a", "label": "Zoe\u0308"}, LabelledText(1, "a", None, ("Zoë",))),
        (
            "text-classification",
            {"text": "a", "label": "[urgent]"},
            LabelledText(1, "a", None, ("[urgent]",)),
        ),
        (
            "text-classification",
            {"text": "a", "labels": "['y', 'x']"},
            LabelledText(1, "a", None, ("x", "y")),
        ),
        (
            "text-classification",
            {"premise": "a", "hypothesis": "b", "label": False},
            LabelledText(1, "a", "b", ("false",)),
        ),
        ("text-generation", {"prompt": "a", "completion": " b"}, Text(1, "a", " b")),
        ("text-generation", {"messages": MESSAGES}, Conversation(1, MESSAGES)),
        ("summarization", {"article": "a", "highlights": "b"}, Text(1, "a", "b")),
        ("fill-mask", {"text": "a <mask>", "answer": "b"}, Text(1, "a <mask>", "b")),
    ],
)
def test_each_task_finds_its_columns(read, task, item, expected):
    assert read("a.jsonl", json.dumps(item), task) == [expected]


def test_plain_text_is_one_example_on_each_line(read):
    content = 'Well, text\r\n\r\n"Yes", she said\u2028twice\r\n'
    expected = [Text(1, "Well, text", None), Text(3, '"Yes", she said\u2028twice', None)]
    assert read("a.txt", content, "text-generation") == expected
