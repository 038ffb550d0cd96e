import pytest

from loramux.datafiles.inputs import read_inputs
from loramux.datafiles.rows import ReadOptions

FILES = {
    "plain.txt": "Ada left\nShe came\n",
    "unlabelled.csv": "id,text\n1,Ada left\n2,She came\n",
    "tagged.conll": "Ada B-PER\nleft O\n\nShe O\ncame O\n",
    "tagged.txt": "Ada B-PER\nleft O\n\nShe O\ncame O\n",
    "words.csv": "sentence_id,word,tag\n1,Ada,B-PER\n1,left,O\n2,She,O\n2,came,O\n",
    "numbered.jsonl": '{"tokens": ["Ada", "left"], "ner_tags": [1, 0]}\n'
    '{"tokens": ["She", "came"], "ner_tags": [0, 0]}',
}


@pytest.mark.parametrize("name", FILES)
def test_a_taggers_texts_are_the_same_in_every_format(tmp_path, name):
    (tmp_path / name).write_text(FILES[name])
    examples = read_inputs(tmp_path / name, "token-classification", ReadOptions())
    assert [example.text for example in examples] == ["Ada left", "She came"]


def test_a_pair_is_read_and_its_label_may_be_blank(tmp_path):
    (tmp_path / "pairs.csv").write_text("premise,hypothesis,label\nAda left,She is gone,\n")
    (example,) = read_inputs(tmp_path / "pairs.csv", "text-classification", ReadOptions())
    assert (example.text, example.pair, example.labels) == ("Ada left", "She is gone", ())
