"""What cannot be served exactly is refused at upload, with its cause."""

import json
import os
import random
import re
import shutil

import peft
import pytest
import safetensors.torch
import torch
import transformers
from peft.tuners.lora.config import CordaConfig
from peft.tuners.lora.corda import preprocess_corda

from loramux.errors import InvalidAdapter
from tests.support.adapter_files import WEIGHTS, drop, edit_config, edit_tensors, pickle_weights
from tests.support.engines import LocalEngine
from tests.support.models import fresh_model, make_adapter, tiny_base

QUERY = "base_model.model.bert.encoder.layer.0.attention.self.query"


@pytest.fixture(scope="module")
def engine(engines):
    return engines("bert")


@pytest.fixture(scope="module")
def original(engine, tmp_path_factory):
    folder = make_adapter(engine.model, tmp_path_factory.mktemp("original"), labels=["a", "b", "c"])
    transformers.AutoTokenizer.from_pretrained(engine.model).save_pretrained(folder)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def add(name, tensor):
    return lambda folder: edit_tensors(folder, lambda tensors: tensors | {name: tensor})


def write(name, content):
    return lambda folder: (folder / name).write_bytes(
        content if isinstance(content, bytes) else json.dumps(content).encode()
    )


def setting(**changes):
    return lambda folder: edit_config(folder, **changes)


FAULTS = {
    "no tensors": (lambda f: edit_tensors(f, lambda _: {}), "no tensors"),
    "empty tensors": (add(f"{QUERY}.lora_A.weight", torch.empty(0)), "is empty.*DeepSpeed"),
    "A without B": (lambda f: drop(f, "0.attention.self.query.lora_B"), "query.lora_B.weight is missing"),
    "B without A": (lambda f: drop(f, "0.attention.self.query.lora_A"), "query.lora_A.weight is missing"),
    "only a head": (lambda f: drop(f, "lora_"), "no LORA tensors"),
    "truncated": (lambda f: os.truncate(f / WEIGHTS, 3000), "truncated"),
    "truncated pickle": (
        lambda f: (pickle_weights(f), os.truncate(f / "adapter_model.bin", 3000)),
        "truncated",
    ),
    "LFS pointer": (
        write(WEIGHTS, b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n"),
        "git lfs pull",
    ),
    "NaN": (add(f"{QUERY}.lora_A.weight", torch.full((4, 64), torch.nan)), "lora_A.weight holds NaN"),
    "Inf": (add(f"{QUERY}.lora_B.weight", torch.full((64, 4), torch.inf)), "lora_B.weight holds NaN or Inf"),
    "integers": (add(f"{QUERY}.lora_B.weight", torch.ones(64, 4, dtype=torch.int8)), "int8"),
    "a stray tensor": (
        add("base_model.model.bert.encoder.layer.7.x.lora_A.weight", torch.ones(4, 64)),
        "layer.7.x",
    ),
    "a magnitude without DoRA": (
        add(f"{QUERY}.lora_magnitude_vector", torch.ones(64)),
        "lora_magnitude_vector",
    ),
    "another hidden size": (add(f"{QUERY}.lora_A.weight", torch.ones(4, 96)), r"\[4, 96\].*another base"),
    "another rank than stated": (setting(r=8), "rank 4.*says 8"),
    "too high a rank": (add(f"{QUERY}.lora_A.weight", torch.ones(513, 64)), "limit is 512"),
    "no head": (lambda f: drop(f, "classifier"), "classifier.weight.*random"),
    "either task": (setting(task_type=None), "text-classification or token-classification.*`task`"),
    **{
        init: (setting(init_lora_weights=init), "path_initial_model")
        for init in ("pissa_niter_4", "olora", "corda")
    },
    "loftq": (setting(init_lora_weights="loftq"), "changed base.*LoftQ"),
    **{
        name: (setting(**{name: [1]}), name)
        for name in (
            "layer_replication",
            "alora_invocation_tokens",
            "use_qalora",
            "target_parameters",
            "novel",
        )
    },
    "another method": (setting(peft_type="LOHA"), "LOHA.*not served"),
    "no method": (write("adapter_config.json", {"model_type": "bert"}), "not a PEFT adapter"),
    "AdapterHub's config": (write("adapter_config.json", {"config": {}}), "no adapter.safetensors"),
    "a list in a pickle": (
        lambda f: pickle_weights(f, lambda tensors: tensors | {"x": [1]}),
        "other than tensors",
    ),
    "a huge view": (
        lambda f: pickle_weights(f, lambda _: {"x": torch.ones(1).expand(10**6, 10**6)}),
        "far larger",
    ),
    "a slow pattern": (setting(rank_pattern={r"(?:.|.|..)*\d\d\d": 4}), "too long"),
    "a huge pattern": (setting(rank_pattern={"((a{999}){999}){999}": 4}), "too long"),
    "a broken pattern": (setting(alpha_pattern={"(": 4}), "invalid"),
    "NaN alpha": (setting(lora_alpha=float("nan")), "lora_alpha"),
    "overflow once scaled": (add(f"{QUERY}.lora_B.weight", torch.full((64, 4), 3e38)), "Once scaled"),
    "broken JSON": (write("adapter_config.json", b"{"), "not valid JSON"),
    "deep JSON": (write("adapter_config.json", b"[" * 100_000), "not valid JSON"),
    "too few labels": (write("config.json", {"id2label": {"0": "a"}}), "1 labels.*has 3"),
    "repeated labels": (write("config.json", {"id2label": dict.fromkeys("012", "a")}), "same name"),
    "a token with no embedding": (write("added_tokens.json", {"<new>": 9999}), "no embedding"),
    "another vocabulary": (write("tokenizer.json", {"model": {"vocab": {"other": 9}}}), "another vocabulary"),
    "a broken template": (write("chat_template.jinja", b"{% for"), "chat template"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_fault(engine, folder, fault):
    damage, cause = FAULTS[fault]
    damage(folder)
    with pytest.raises(InvalidAdapter, match=cause):
        engine.upload(folder)


def test_a_pickle_runs_no_code(engine, folder, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    pickle_weights(folder, lambda tensors: tensors | {"x": MakesAFolder()})
    with pytest.raises(InvalidAdapter, match="other than tensors"):
        engine.upload(folder)
    assert not (tmp_path / "made").exists()


def test_a_classifier_whose_pooler_would_be_random(tmp_path):
    base = tiny_base("bert", tmp_path / "base", transformers.AutoModelForMaskedLM)
    with LocalEngine(base) as engine, pytest.raises(InvalidAdapter, match=r"pooler.dense.*modules_to_save"):
        engine.upload(make_adapter(base, tmp_path / "adapter"))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("init", ["olora", "pissa", "corda"])
def test_following_the_advice_converts_a_classifier_with_its_head(engine, tmp_path, init):
    torch.manual_seed(0)
    inputs = transformers.AutoTokenizer.from_pretrained(engine.model)(
        "where is my card ?", return_tensors="pt"
    )
    base = fresh_model(engine.model, "text-classification", 3)
    config = peft.LoraConfig(r=4, task_type="SEQ_CLS", target_modules=["query"], init_lora_weights=init)
    if init == "corda":
        config.corda_config = CordaConfig()
        ids = torch.randint(5, 100, (20, 1, 30))
        preprocess_corda(base, config, run_model=lambda: [base(each) for each in ids])
    model = peft.get_peft_model(base, config).eval()
    names = {name: str(tmp_path / name) for name in ("UNTRAINED", "TRAINED", "CONVERTED")}
    model.save_pretrained(names["UNTRAINED"])
    with torch.no_grad():
        for parameter in filter(lambda each: each.requires_grad, model.parameters()):
            parameter += 0.1 * torch.randn_like(parameter)
        expected = model(**inputs).logits[0].softmax(-1).tolist()
    model.save_pretrained(names["TRAINED"])

    with pytest.raises(InvalidAdapter) as refusal:
        engine.upload(names["TRAINED"])
    convert, restore = re.findall(r"`([^`]+\))`", str(refusal.value))
    scope = (
        vars(safetensors.torch) | names | {f"{name}_FILE": f"{at}/{WEIGHTS}" for name, at in names.items()}
    )
    exec(convert, scope | {"model": model})
    with pytest.raises(InvalidAdapter, match=re.escape(restore)):
        engine.upload(names["CONVERTED"])
    exec(restore, scope)
    result = engine.ask("text-classification", "where is my card ?", digest=engine.upload(names["CONVERTED"]))
    scores = [each["score"] for each in sorted(result, key=lambda each: each["label"])]
    assert scores == pytest.approx(expected, abs=1e-4)


def test_a_trained_head_that_was_lost_is_not_replaced_by_the_bases(tmp_path):
    base = tiny_base("bert", tmp_path / "base", transformers.AutoModelForSequenceClassification)
    drop(adapter := make_adapter(base, tmp_path / "adapter", labels=2), "classifier")
    with LocalEngine(base) as engine, pytest.raises(InvalidAdapter, match=r"classifier.weight was trained"):
        engine.upload(adapter)


def test_arguments_that_contradict_the_files(engine, folder):
    with pytest.raises(InvalidAdapter, match="serves text-classification"):
        engine.upload(folder, task="token-classification")
    with pytest.raises(InvalidAdapter, match="2 labels"):
        engine.upload(folder, labels=["a", "b"])


JUNK = [None, True, -1, 0, 1e308, 10**400, "", "x", "\ud800", [], [[]], ["x"], {}, {"x": []}, {"": None}]


def damage_bytes(file, draw):
    content = bytearray(file.read_bytes())
    for _ in range(draw.randint(1, 4)):
        at = draw.randrange(min(len(content), draw.choice([64, 2000, 10**6])))
        content[at : at + draw.choice([0, 1, 1, 9])] = draw.randbytes(draw.choice([0, 1, 1]))
    file.write_bytes(content)


def damage_json(file, draw):
    node = root = json.loads(file.read_text())
    while True:
        key = draw.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not (isinstance(node[key], dict | list) and node[key] and draw.random() < 0.7):
            break
        node = node[key]
    node[key] = draw.choice(JUNK)
    file.write_text(json.dumps(root))


def damage_tensor(folder, draw):
    def change(tensors):
        name = draw.choice(sorted(tensors))
        tensor = tensors.pop(name)
        parts = name.split(".")
        parts[draw.randrange(len(parts))] = draw.choice([*parts, "weight", "bias", "LayerNorm", ""])
        reshaped = draw.choice([tensor, tensor.flatten(), tensor[None], tensor[:1], tensor[:0], tensor.sum()])
        return tensors | {draw.choice([name, ".".join(parts)]): reshaped}

    edit_tensors(folder, change)


def test_any_damage_gives_a_clean_refusal_or_a_working_adapter(engine, original, tmp_path):
    refused = 0
    for seed in range(400):
        draw = random.Random(seed)
        folder = shutil.copytree(original, tmp_path / str(seed))
        if seed % 3 == 0:
            damage_tensor(folder, draw)
        elif seed % 3 == 1:
            damage_json(
                draw.choice([folder / "adapter_config.json", draw.choice(sorted(folder.glob("*.json")))]),
                draw,
            )
        else:
            if seed % 2:
                pickle_weights(folder)
            damage_bytes(draw.choice(sorted(folder.glob("adapter_*"))), draw)
        try:
            digest = engine.upload(folder)
        except InvalidAdapter as error:
            str(error).encode()
            refused += 1
        else:
            assert engine.load(digest).spec.nbytes
    assert 150 < refused < 400
