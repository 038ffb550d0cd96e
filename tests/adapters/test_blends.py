"""Blends against PEFT, both as they are served and as PEFT loads their stored form, and those that are refused."""

import json
import shutil

import peft
import pytest
import transformers
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file

from loramux.errors import InvalidAdapter
from tests.support.adapter_files import WEIGHTS, edit_config, edit_tensors
from tests.support.blends import blended_reference
from tests.support.models import make_adapter, usual_targets
from tests.support.parity import TEXTS, Case, tasks_of
from tests.support.reference import Reference

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

MASKS, CLASSES, TEXT, VECTORS = "fill-mask", "text-classification", "text-generation", "feature-extraction"
SENTENCE = "where is my card <tool> ?"


class Bench:
    """Makes sources for one engine, and blends them."""

    def __init__(self, engine, folder):
        self.engine, self.folder, self.made = engine, folder, 0

    def source(self, task, labels=3, token=None, method=peft.LoraConfig, **options):
        """`token` is added to its tokenizer and its tables."""
        self.made += 1
        folder, resize = self.folder / f"source-{self.made}", None
        if token:
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.engine.model)
            tokenizer.add_tokens([token])
            tokenizer.save_pretrained(folder)

            def resize(model):
                model.resize_token_embeddings(len(tokenizer), mean_resizing=False)

        config = method(**{"target_modules": usual_targets(self.engine.model)} | options)
        return make_adapter(self.engine.model, folder, task, self.made, labels, config, resize)

    def blend(self, weights):
        """The stored form of the blend of these folders."""
        stored = {
            folder.name: (self.engine.stored(self.engine.upload(folder)), weight)
            for folder, weight in weights.items()
        }
        self.made += 1
        self.notices = self.engine.engine.blend(stored, self.folder / f"blend-{self.made}")
        return self.engine.stored(self.engine.upload(self.folder / f"blend-{self.made}"))

    def check(self, task, stored, reference):
        expected = outputs(reference)
        assert (outputs(Reference(self.engine.model, task, stored)) - expected).abs().max() < 1e-4
        if task != VECTORS:
            Case(self.engine, task, stored, reference=reference).start(f"{TEXTS[1]} <tool>")()


def outputs(reference):
    inputs = reference.tokenizer(SENTENCE, return_tensors="pt")
    if reference.model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    return reference.model(**inputs)[0].detach()


@pytest.fixture
def bench(engines, tmp_path):
    return lambda family, **settings: Bench(engines(family, **settings), tmp_path)


# For each family: two layers that are usually adapted, a third, the token table and the output layer.
LAYERS = {
    "bert": ("query", "value", "intermediate.dense", "word_embeddings", "decoder"),
    "gpt2": ("c_attn", "c_proj", "c_fc", "wte", "lm_head"),
    "llama": ("q_proj", "v_proj", "down_proj", "embed_tokens", "lm_head"),
    "t5": ("q", "v", "wo", "k", "lm_head"),
}


@pytest.mark.parametrize("family", LAYERS)
def test_three_ranks_match_pefts_weighted_adapter(bench, family):
    work, task = bench(family), tasks_of(family)[0]
    first, second, third, table, output = LAYERS[family]
    patterns = {"rank_pattern": {rf"1\..*{first}": 5}, "alpha_pattern": {third: 20}}
    weights = {
        work.source(task, r=2, lora_alpha=7, target_modules=[first, second]): 0.7,
        work.source(task, r=9, lora_alpha=3, use_rslora=True, target_modules=[second, table, output]): -0.4,
        work.source(task, r=16, lora_alpha=8, target_modules=[first, third, table], **patterns): 1.3,
    }
    stored = work.blend(weights)
    work.check(task, stored, blended_reference(work.engine.model, task, weights))
    assert (work.notices, work.engine.report.notices) == ([], ())
    ranks = {len(tensor) for name, tensor in load_file(stored / WEIGHTS).items() if "_A" in name}
    assert ranks == {2 + 16, 2 + 5, 2 + 9, 16, 9 + 16, 9}  # no layer is padded

    again = work.blend(dict(reversed(weights.items())))
    assert all(file.read_bytes() == (again / file.name).read_bytes() for file in stored.iterdir())


def test_lora_biases_are_weighted_and_a_blend_blends_again(bench):
    work = bench("bert")
    first = work.source(MASKS, r=2, lora_alpha=5, lora_bias=True)
    second = work.source(MASKS, r=3, lora_bias=True, use_rslora=True, target_modules=["query"])
    third = work.source(MASKS, r=4, target_modules=["key"])
    stored = work.blend({work.blend({first: 1, second: -2}): 0.25, third: 2})
    expected = blended_reference(work.engine.model, MASKS, {first: 0.25, second: -0.5, third: 2})
    work.check(MASKS, stored, expected)


def test_adapters_of_the_bare_backbone_stay_so(bench):
    work = bench("bert")
    weights = {work.source(VECTORS, r=2): 0.6, work.source(VECTORS, r=3, target_modules=["dense"]): 0.4}
    work.check(VECTORS, work.blend(weights), blended_reference(work.engine.model, VECTORS, weights))


def scaled(model, weight):
    for module in model.modules():
        if isinstance(module, LoraLayer):
            module.set_scale("default", weight)
    return model


# The family, the task of the source that saves something whole, how it does, and the task of the other source.
WHOLE = {
    "a classifier": ("bert", CLASSES, {}, MASKS),
    "a classifier of two layers": ("roberta", CLASSES, {}, MASKS),
    "a tagger, with the bare backbone": ("bert", "token-classification", {}, VECTORS),
    "biases": ("bert", MASKS, {"bias": "all", "lora_bias": True}, MASKS),
    "norms": ("llama", TEXT, {"modules_to_save": ["input_layernorm"]}, TEXT),
    "an added token": ("llama", TEXT, {"token": "<tool>"}, TEXT),
    "rows of a table": ("gpt2", TEXT, {"trainable_token_indices": list(range(5, 120))}, TEXT),
    "tied copies": ("gpt2", TEXT, {"modules_to_save": ["wte", "lm_head"]}, TEXT),
}


@pytest.mark.parametrize("name", WHOLE)
def test_what_one_source_saved_whole_is_kept_unweighted(bench, name):
    """PEFT's own sum leaves these out, so the reference is one adapter merged, and the other on top."""
    family, task, options, other_task = WHOLE[name]
    work = bench(family)
    other, owner = work.source(other_task, r=3), work.source(task, r=5, **options)
    reference = Reference(work.engine.model, task, owner)
    merged = reference.model = scaled(reference.model, 0.6).merge_and_unload()
    scaled(
        peft.PeftModel.from_pretrained(merged.base_model if other_task == VECTORS else merged, other), -1.5
    )
    work.check(task, work.blend({other: -1.5, owner: 0.6}), reference)
    assert f"What `{owner.name}` saved whole is kept" in work.notices[0]


def test_sources_that_agree_share_their_head_labels_and_settings(bench, tmp_path):
    work = bench("bert")
    first, second = (work.source(CLASSES, ["a", "b", "c"], r=rank) for rank in (2, 3))
    head = {name: tensor for name, tensor in load_file(first / WEIGHTS).items() if "classifier" in name}
    edit_tensors(second, lambda tensors: tensors | head)
    tokenizer = transformers.AutoTokenizer.from_pretrained(work.engine.model, model_max_length=77)
    for folder in (first, second):
        tokenizer.save_pretrained(folder)
    settings = second / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text())))  # the same, in other bytes

    stored = work.blend({first: 1, second: 0})
    assert (work.engine.report.labels, len(work.notices)) == (("a", "b", "c"), 1)
    assert work.engine.load(stored.name).spec.traits.vocabulary.max_length == 77
    expected = outputs(Reference(work.engine.model, CLASSES, first))
    assert outputs(Reference(work.engine.model, CLASSES, stored)).allclose(expected, atol=1e-4)


def test_one_sources_settings_beat_anothers_copy_of_the_bases(bench):
    work = bench("llama")
    plain, own = work.source(TEXT), work.source(TEXT)
    tokenizer = transformers.AutoTokenizer.from_pretrained(work.engine.model)
    tokenizer.save_pretrained(plain)
    tokenizer.chat_template = "{{ messages[0].content }}!"
    tokenizer.save_pretrained(own)
    with_files(own, generation_config={"max_new_tokens": 2})
    traits = work.engine.load(work.blend({plain: 1, own: 1}).name).spec.traits
    assert traits.vocabulary.chat_template.source == tokenizer.chat_template
    assert traits.generation == {"max_new_tokens": 2}
    assert [f"The blend has `{own.name}`'s." in notice for notice in work.notices] == [True, True]


def with_files(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def pooled(folder, mode):
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()]
    (folder / "1_Pooling").mkdir()
    return with_files(folder, modules=modules, **{"1_Pooling/config": {"pooling_mode": mode}})


def test_pooling_goes_with_an_embedder_and_not_with_a_classifier(bench):
    work = bench("bert")
    embedder = pooled(work.source(VECTORS), "max")
    stored = work.blend({embedder: 1, work.source(VECTORS): 1})
    assert work.engine.load(stored.name).spec.traits.pooling.modes == ["max"]
    assert not (work.blend({embedder: 1, work.source(CLASSES): 1}) / "modules.json").exists()


IA3 = {"method": peft.IA3Config, "feedforward_modules": []}
TABLE = {"target_modules": ["word_embeddings"]}
NORMS = {"modules_to_save": ["LayerNorm"]}
# Two sources for BERT, each a task and options, and the reason.
CLASHES = [
    (MASKS, {}, MASKS, {"use_dora": True}, "`source-2` is DoRA, and only plain LoRA"),
    (MASKS, IA3, MASKS, {}, "`source-1` is IA3"),
    (CLASSES, {}, CLASSES, {}, "`source-1` and `source-2` have different classifiers"),
    (CLASSES, {}, CLASSES, {"labels": ["a", "b", "c"]}, "different labels"),
    (CLASSES, {}, "token-classification", {}, "different kinds of classifier"),
    (
        CLASSES,
        {},
        MASKS,
        {"target_modules": ["decoder"]},
        "cls.predictions.decoder, which belongs to another head",
    ),
    (MASKS, NORMS, MASKS, NORMS, r"different saved layers \(bert.embeddings.LayerNorm"),
    (MASKS, {"bias": "lora_only"}, MASKS, {"bias": "all"}, r"different saved layers \(.*query.bias"),
    (MASKS, {"modules_to_save": ["key"]}, MASKS, {"target_modules": ["key"]}, "`source-1` replaces .*key"),
    (MASKS, {"token": "<tool>"}, MASKS, {"token": "<call>"}, "different token tables, with added"),
    (MASKS, {"token": "<tool>"}, MASKS, TABLE, "`source-1` changes the number of tokens"),
    (MASKS, {"lora_bias": True}, MASKS, TABLE, "another source has `lora_bias`"),
    (
        MASKS,
        {"r": 500},
        MASKS,
        {"r": 13},
        r"rank 513 .*500 from `source-1`, 13 from `source-2`.* limit is 512",
    ),
]


@pytest.mark.parametrize("clash", CLASHES, ids=lambda clash: clash[-1][-30:])
def test_clashing_sources_are_refused_with_the_reason(bench, clash):
    task, options, other_task, other_options, reason = clash
    work = bench("bert")
    with pytest.raises(InvalidAdapter, match=reason):
        work.blend({work.source(task, **options): 1, work.source(other_task, **other_options): 1})


def test_clashing_settings_are_refused_with_the_reason(bench, tmp_path):
    work = bench("llama")
    writers = {with_files(work.source(TEXT), generation_config={"top_k": count}): 1 for count in (1, 2)}
    with pytest.raises(InvalidAdapter, match="different generation settings"):
        work.blend(writers)
    chats = {with_files(work.source(TEXT), tokenizer_config={"chat_template": text}): 1 for text in "ab"}
    with pytest.raises(InvalidAdapter, match="different tokenizers or chat templates"):
        work.blend(chats)
    with pytest.raises(InvalidAdapter, match="different sentence-transformers files"):
        work.blend({pooled(work.source(VECTORS), mode): 1 for mode in ("max", "mean")})
    single = work.source(CLASSES)
    multiple = shutil.copytree(single, tmp_path / "copy")
    with_files(multiple, config={"problem_type": "multi_label_classification"})
    with pytest.raises(InvalidAdapter, match="different settings for their classifiers"):
        work.blend({single: 1, multiple: 1})


def test_ranks_add_up_by_layer_and_weights_may_not_overflow(bench):
    work = bench("bert")
    first, second = (work.source(MASKS, r=300, target_modules=[layer]) for layer in ("query", "key"))
    edit_config(first, target_modules="not what the file holds")
    assert json.loads((work.blend({first: 1, second: 1}) / "adapter_config.json").read_text())["r"] == 300
    with pytest.raises(InvalidAdapter, match="weights are so large"):
        work.blend({first: 1e300})
