"""Every method and option matches PEFT, in a batch with other methods, and leaves the base as it was."""

import random

import peft
import pytest
import transformers

from loramux.errors import InvalidInput
from loramux.parameters import Chat, Message
from tests.support.adapter_files import edit_config
from tests.support.methods import EMBEDDING, OUTPUT, configs
from tests.support.models import make_adapter, trained_model
from tests.support.parity import TEXTS, Case, check_together, tasks_of
from tests.support.reference import Reference

FAMILIES = ["bert", "distilbert", "roberta", "gpt2", "llama"]


@pytest.mark.parametrize(
    ("family", "task"), [(family, task) for family in FAMILIES for task in tasks_of(family)]
)
def test_all_methods_share_a_batch(engines, tmp_path, family, task):
    engine = engines(family, max_batch_tokens=4096)
    cases = {"base": Case(engine, tasks_of(family)[0])}
    for seed, (name, config) in enumerate(configs(family, engine.model, task).items()):
        cases[name] = Case(
            engine, task, make_adapter(engine.model, tmp_path / name, task, seed, config=config)
        )
    with engine.paused():
        checks = {name: case.start(TEXTS[0]) for name, case in cases.items()}
    failed = {}
    for name, check in checks.items():
        try:
            check()
        except AssertionError as error:
            failed[name] = str(error)[:200]
    assert not failed
    check_together(engine, [cases["base"], cases["lora"]], TEXTS[:2])


@pytest.mark.parametrize(
    ("family", "task"),
    [("bert", "text-classification"), ("roberta", "fill-mask"), ("gpt2", "text-generation")],
)
def test_peft_loads_the_stored_form_to_the_same_model(engines, tmp_path, family, task):
    engine = engines(family)
    for name, config in configs(family, engine.model, task).items():
        original = make_adapter(engine.model, tmp_path / name, task, config=config)
        stored = engine.stored(engine.upload(original))
        before, after = (
            Reference(engine.model, task, folder).outputs(TEXTS[0]).logits for folder in (original, stored)
        )
        assert before.equal(after), name
        again = engine.stored(engine.upload(stored))
        assert all(file.read_bytes() == (again / file.name).read_bytes() for file in stored.iterdir()), name


@pytest.mark.parametrize("seed", range(10))
def test_any_mix_matches_peft(engines, tmp_path, seed):
    draw = random.Random(seed)
    family = FAMILIES[seed % len(FAMILIES)]
    engine = engines(family, kernels=draw.choice(["auto", "torch"]), max_batch_tokens=draw.choice([16, 4096]))
    linear = [name for name, layer in engine.base.blueprint.backbone.items() if layer.kind == "linear"]
    cases = []
    for number in range(4):
        task = draw.choice(tasks_of(family))
        config = draw.choice(list(configs(family, engine.model, task).values()))
        if type(config) is peft.LoraConfig and not config.modules_to_save:
            config.r, config.target_modules = (
                draw.choice([1, 5, 36]),
                set(draw.sample(linear, draw.randint(1, 6))),
            )
        adapter = make_adapter(engine.model, tmp_path / str(number), task, seed, draw.randint(2, 13), config)
        cases.append(Case(engine, task, adapter, tenant=draw.choice("ab")))
    check_together(engine, cases, draw.sample(TEXTS, 2))


@pytest.mark.parametrize("quantization", ["int8", "nf4"])
@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_methods_on_a_quantized_base_match_peft_on_the_same_rounded_weights(
    engines, tmp_path, family, quantization
):
    engine, task = engines(family, quantization=quantization), "text-classification"
    cases = []
    for name in ("dora", "adalora", "ia3", "prompt", "prefix", "bias-all", "embedding"):
        adapter = make_adapter(
            engine.model, tmp_path / name, config=configs(family, engine.model, task)[name]
        )
        reference = Reference(engine.model, task, adapter)
        for path, layer in engine.base.blueprint.backbone.items():
            if layer.kind == "linear":
                weight = layer.read("weight")
                reference.model.get_base_model().get_submodule(path).weight.data = (
                    weight.T if layer.transposed else weight
                )
        cases.append(Case(engine, task, adapter, reference=reference))
    check_together(engine, cases, TEXTS[:2], tolerance=1e-4 if quantization == "nf4" else 0.03)


def test_adalora_after_pruning(engines, tmp_path):
    engine = engines("bert")
    model = trained_model(
        engine.model, config=configs("bert", engine.model, "text-classification")["adalora"]
    )
    names = [
        name.removeprefix("base_model.model.") for name, _ in model.named_parameters() if "lora_E" in name
    ]
    kept = [[index % 3 < count for index in range(6)] for count in range(len(names))]  # The first keeps none.
    model.peft_config["default"].rank_pattern = dict(zip(names, kept, strict=True))
    model.save_pretrained(tmp_path)
    Case(engine, "text-classification", tmp_path).check()


@pytest.mark.parametrize("saved", ["tables", "modules"])
@pytest.mark.parametrize("family", ["bert", "gpt2", "llama"])
def test_added_tokens(engines, tmp_path, family, saved):
    engine, task = engines(family), tasks_of(family)[0]
    tokenizer = transformers.AutoTokenizer.from_pretrained(engine.model)
    tokenizer.add_tokens(["<tool>", "zyxw"])

    def resize(model):
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)

    config = configs(family, engine.model, task)["lora"]
    if saved == "modules":
        config.modules_to_save = [EMBEDDING.get(family, "word_embeddings"), OUTPUT[family]]
    make_adapter(engine.model, tmp_path, task, config=config, prepare=resize)
    tokenizer.save_pretrained(tmp_path)
    check_together(
        engine, [Case(engine, task, tmp_path), Case(engine, task)], ["a <tool> zyxw [MASK]", TEXTS[0]]
    )


def test_a_copy_of_the_tokenizer_or_of_a_table_costs_nothing(engines, tmp_path):
    engine = engines("llama", quantization="int8")
    trained_model(engine.model, "text-generation").save_pretrained(tmp_path, save_embedding_layers=True)
    transformers.AutoTokenizer.from_pretrained(engine.model).save_pretrained(tmp_path)
    adapter = engine.load(engine.upload(tmp_path)).spec
    assert (adapter.traits.vocabulary, adapter.hooked, adapter.replaced, engine.report.notices) == (
        None,
        {},
        0,
        (),
    )
    assert adapter.nbytes == 7168 + 704  # its LoRA, and its table of 22 layers


def test_an_adapters_own_chat_template(engines, tmp_path):
    engine = engines("llama")
    make_adapter(engine.model, tmp_path, "text-generation")
    tokenizer = transformers.AutoTokenizer.from_pretrained(engine.model)
    tokenizer.chat_template = (
        "{% for m in messages %}\n{% if m.content == 'loop' %}{% for a in range(99999) %}{% for b in range(99999) %}"
        "{% endfor %}{% endfor %}{% elif m.content == 'grow' %}{{ m.content * 10**10 }}"
        "{% elif m.content == 'escape' %}{{ m.__class__.__mro__ }}{% endif %}"
        "{% generation %}{{ m | tojson }}{{ eos_token }}{% endgeneration %}\n{% endfor %}"
    )
    tokenizer.save_pretrained(tmp_path)
    digest = engine.upload(tmp_path)
    for content in ("loop", "grow", "escape"):
        with pytest.raises(InvalidInput, match="chat template failed"):
            engine.ask("text-generation", Chat([Message("user", content)]), digest=digest)
    messages = [{"role": "user", "content": "héllo"}]
    result = engine.ask(
        "text-generation",
        Chat([Message(**each) for each in messages]),
        digest=digest,
        max_new_tokens=8,
        prompt_logprobs=True,
    )[0]
    reference = Reference(engine.model, "text-generation", tmp_path)
    assert [token.id for token in result.prompt] == reference.prompt_ids(messages)
    assert result.text == reference.generate(messages, 8)


def test_an_adapter_trained_on_the_bare_backbone(engines, tmp_path):
    engine = engines("bert")
    config = peft.LoraConfig(r=4, target_modules=["query", "dense"])
    make_adapter(engine.model, tmp_path, "feature-extraction", config=config)
    reference = Reference(engine.model, "fill-mask")
    reference.model.bert = Reference(engine.model, "feature-extraction", tmp_path).model
    Case(engine, "fill-mask", tmp_path, reference=reference).check()


def test_overlapping_patterns_keep_their_order(engines, tmp_path):
    engine, task = engines("bert"), "text-classification"
    folder = make_adapter(engine.model, tmp_path / "adapter", task)
    edit_config(folder, alpha_pattern={"query": 40, ".*": 1})
    Case(engine, task, folder).check()
