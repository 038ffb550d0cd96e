"""An adapter that names another checkpoint of the same shape is refused, and other names for the base pass."""

import hashlib
import json
import socket

import huggingface_hub.utils._cache_manager
import pytest

from loramux.engine.models.checkpoint import Checkpoint
from loramux.errors import InvalidAdapter
from loramux.jobs import BaseInfo
from loramux.serving.other_base import refuse_other_base

BERT, SMOL = "google-bert/bert-base-uncased", "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def upload(tmp_path, monkeypatch):
    """With an empty Hub cache and no network. A base whose name starts with / is a folder."""
    monkeypatch.setattr(huggingface_hub.utils._cache_manager, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("A name was looked up."))

    def check(named, base, fingerprint="weights"):
        if base.startswith("/"):
            base = f"{tmp_path}{base}"
            (tmp_path / base).mkdir(parents=True)
        (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": named}))
        refuse_other_base(tmp_path, BaseInfo(base, fingerprint, "none", "cpu", (), 512, 0))

    return check


@pytest.mark.parametrize(
    ("named", "base"),
    [
        ("HuggingFaceTB/SmolLM2-135M", SMOL),
        (SMOL, "HuggingFaceTB/SmolLM2-135M"),
        ("unsloth/SmolLM2-135M-bnb-4bit", SMOL),
        ("google-bert/bert-base-cased", BERT),
        ("bert-base-cased", BERT),
        ("ProsusAI/finbert", BERT),
        ("bert-base-uncased", "ProsusAI/finbert"),
        ("gpt2", "microsoft/DialoGPT-small"),
        ("facebook/bart-large", "facebook/bart-large-cnn"),
        ("Qwen/Qwen3-0.6B-Base", "Qwen/Qwen3-0.6B"),
        ("mistralai/Mistral-7B-Instruct-v0.1", "mistralai/Mistral-7B-Instruct-v0.2"),
        ("HuggingFaceTB/SmolLM2-135M", "/models/SmolLM2-135M-Instruct"),
        ("bert-base-cased", "/bert_base_uncased"),
        ("ProsusAI/finbert", "/hub/models--google-bert--bert-base-uncased/snapshots/86b5"),
    ],
)
def test_another_checkpoint_is_refused(upload, named, base):
    with pytest.raises(InvalidAdapter) as refusal:
        upload(named, base)
    assert all(part in str(refusal.value) for part in (named, base, "allow_other_base"))


def test_a_path_into_the_hubs_cache_names_its_model(upload):
    upload("/root/hub/models--bert-base-uncased/snapshots/86b5/", BERT)
    with pytest.raises(InvalidAdapter, match="google-bert/bert-base-cased"):
        upload(r"C:\hub\models--google-bert--bert-base-cased\snapshots\cd5e", BERT)


@pytest.mark.parametrize(
    ("named", "base"),
    [
        *((nothing, BERT) for nothing in (None, "", "x" * 100_000)),
        ("bert-base-uncased", BERT),
        (BERT, "bert-base-uncased"),
        (f"https://huggingface.co/{BERT}", BERT),
        ("gpt2", "openai-community/gpt2"),
        ("cross-encoder/ms-marco-MiniLM-L-6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"),
        ("meta-llama/Meta-Llama-3.1-8B", "meta-llama/Llama-3.1-8B"),
        ("unsloth/llama-2-7b-bnb-4bit", "meta-llama/Llama-2-7b-hf"),
        ("unsloth/smollm2-135m-instruct-unsloth-bnb-4bit", SMOL),
        (SMOL, "unsloth/SmolLM2-135M-Instruct-bnb-4bit"),
        ("someone/HuggingFaceTB_-_SmolLM2-135M-Instruct-8bits", SMOL),
        ("Qwen/Qwen2.5-7B-Instruct-GPTQ-Int4", "Qwen/Qwen2.5-7B-Instruct"),
        ("acme/SmolLM2-135M-Instruct", SMOL),
        *(
            (path, SMOL)
            for path in ("/content/SmolLM2-135M", "./base", "../a/b", "~/m", r"C:\models\smol", "my-model")
        ),
        *((path, SMOL) for path in ("models/smol", "saved_models/smol", "work/models/smol", "smol/")),
        *((BERT, folder) for folder in ("/bert", "/bert-base", "/models/encoder", "/bert-base-uncased")),
        (SMOL, "/smollm2_135m_instruct"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_another_name_for_the_base_passes(upload, named, base):
    upload(named, base)


def test_a_renamed_fork_passes_if_the_servers_cache_shows_equal_weights(upload, tmp_path):
    def cache(model, weights):
        root = tmp_path / "hub" / f"models--{model.replace('/', '--')}"
        blob, snapshot = root / "blobs" / hashlib.sha256(weights).hexdigest(), root / "snapshots" / ("c" * 40)
        for folder in (blob.parent, snapshot):
            folder.mkdir(parents=True)
        blob.write_bytes(weights)
        (snapshot / "model.safetensors").symlink_to(blob)
        return Checkpoint(snapshot, snapshot.name).fingerprint()

    fingerprint = cache(BERT, b"weights")
    cache("acme/encoder", b"weights")
    cache("acme/tuned", b"other weights")
    upload("acme/encoder", BERT, fingerprint)
    for named in ("acme/tuned", "acme/unknown"):
        with pytest.raises(InvalidAdapter):
            upload(named, BERT, fingerprint)
