"""Whether two names plainly mean different checkpoints. Names are only compared: none is looked up or opened."""

import re

# A folder of the Hub's cache says which model it holds.
_SNAPSHOT = re.compile(r"models--([\w.-]+?)(?:--([\w.-]+))?[/\\]snapshots[/\\]\w+[/\\]?$")
_HUB_ID = re.compile(r"(\w[\w.-]*)/\w[\w.-]*")
# These were on the Hub before models had owners. Any other name without one is a folder.
_OWNERLESS = re.compile(
    r"(distil)?bert-(base|large)-(.*cased.*|chinese)|albert-\w+-v[12]|t5-(small|base|large|3b|11b)"
    r"|(distil|xlm-)?roberta-(base|large).*|camembert-base|(distil)?gpt2(-medium|-large|-xl)?"
)
# `models/bert` is a relative path, though it has the form of a Hub id.
_FOLDER = re.compile(
    r"((base|cache|checkpoint|ckpt|data|download|hf|llm|local|merged|model|my|out|output|pretrained|result|run"
    r"|saved|tmp|weight)s?[-_]?)+"
)
# What a mirror adds to a name.
_PACKAGING = re.compile(
    r"\b((4|8|16)-?bits?|(int|fp|nf|bf)(4|8|16|32)|w\d+a\d+|bnb|awq|gptq|hqq|quantized|unsloth|smashed|sharded"
    r"|safetensors|hf|meta|copy|clone|fork|mirror)\b"
)
_TUNED = frozenset({"instruct", "chat", "it"})
_CASES = frozenset({"cased", "uncased"})
_MAX_CHARACTERS = 1000


def hub_id(name: str) -> str | None:
    """The Hub model that `base_model_name_or_path` means, or None for a path that does not say."""
    if len(name) > _MAX_CHARACTERS:
        return None
    name = re.sub(r"^(hf://|https://(huggingface|hf)\.co/)", "", name.strip())
    if cached := snapshot_id(name):
        return cached
    if owned := _HUB_ID.fullmatch(name):
        return None if _FOLDER.fullmatch(owned[1].lower()) else name
    return name if _OWNERLESS.fullmatch(name.lower()) else None


def snapshot_id(folder: str) -> str | None:
    found = _SNAPSHOT.search(folder)
    return "/".join(filter(None, found.groups())) if found else None


def same_model(first: str, second: str) -> bool:
    """Of two Hub ids. Owners may differ, since a fork or a mirror keeps the name, at most adding its source's owner."""

    def spellings(model: str) -> set[str]:
        return {"".join(_words(model.rpartition("/")[2])), "".join(_words(model))}

    return bool(spellings(first) & spellings(second))


def other_variant(model: str, folder: str) -> bool:
    """A folder may be called anything. It is another checkpoint if it has the model's name, but for case or tuning."""
    ours, theirs = set(_words(folder)), set(_words(model.rpartition("/")[2]))
    if (ours ^ theirs) - _TUNED - _CASES - {"base", "pt"}:
        return False
    return bool(ours & _TUNED) != bool(theirs & _TUNED) or ours ^ theirs >= _CASES


def _words(name: str) -> list[str]:
    return re.findall("[a-z0-9]+", _PACKAGING.sub("", name.lower().replace("_", "-")))
