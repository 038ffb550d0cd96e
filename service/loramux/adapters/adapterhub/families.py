"""Where the `adapters` library puts its layers in each family, and what it calls them."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from loramux.adapters.blueprint import SEQUENCE_CLASSIFIER, SPAN_FINDER, TOKEN_CLASSIFIER
from loramux.adapters.bottleneck import Site

POOLER = "pooler.dense"  # after the backbone's prefix


@dataclass(frozen=True)
class Family:
    """Layers are named as within a block, and heads' layers as in transformers' classes."""

    class_name: str  # "Bert", of BertAdapterModel
    blocks: str
    # By the setting that turns it on: the module that holds the bottleneck, and its site.
    sites: dict[str, tuple[str, Site]]
    qkv: tuple[str, ...]  # three layers, or one that computes all three
    intermediate: str  # what `intermediate_lora` adapts
    output: str  # what `output_lora` adapts
    # transformers' own heads:
    classifier: tuple[str, ...]
    classifier_activation: str | None = None  # between its two layers
    tagger: str = "classifier"
    # The layers of its vocabulary head, by their places in the library's own:
    vocabulary_head: dict[int, str] = field(default_factory=lambda: {0: "lm_head"})

    @property
    def is_decoder(self) -> bool:
        return self.sites["mh_adapter"][1].norm is None

    def head_layers(self, kind: str) -> tuple[str, ...]:
        by_kind = {TOKEN_CLASSIFIER: (self.tagger,), SPAN_FINDER: ("qa_outputs",)}
        return self.classifier if kind == SEQUENCE_CLASSIFIER else by_kind[kind]

    def bottleneck_sites(self, prefix: str, block: int) -> Iterator[tuple[str, str, Site]]:
        """Each one's setting, its holder's name without the prefix, and its site with the prefix."""
        path = f"{self.blocks}.{block}."
        for setting, (holder, (first, last, norm)) in self.sites.items():
            site = Site(prefix + path + first, prefix + path + last, norm and prefix + path + norm)
            yield setting, f"{path}{holder}.adapters", site


def _sites(attention: Site, mlp: Site) -> dict[str, tuple[str, Site]]:
    return {"mh_adapter": ("attention_adapters", attention), "output_adapter": ("output_adapters", mlp)}


def _bert(class_name: str, classifier: tuple[str, ...], vocabulary_head: tuple[str, str, str]) -> Family:
    attention = Site("attention.self.query", "attention.output.dense", "attention.output.LayerNorm")
    mlp = Site("intermediate.dense", "output.dense", "output.LayerNorm")
    return Family(
        class_name,
        blocks="encoder.layer",
        sites={"mh_adapter": ("attention.output", attention), "output_adapter": ("output", mlp)},
        qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
        intermediate="intermediate.dense",
        output="output.dense",
        classifier=classifier,
        classifier_activation="tanh",
        vocabulary_head=dict(zip((0, 2, 3), vocabulary_head, strict=True)),
    )


def _roberta(class_name: str) -> Family:
    vocabulary_head = ("lm_head.dense", "lm_head.layer_norm", "lm_head.decoder")
    return _bert(class_name, ("classifier.dense", "classifier.out_proj"), vocabulary_head)


def _llama(class_name: str) -> Family:
    return Family(
        class_name,
        blocks="layers",
        sites=_sites(
            Site("input_layernorm", "self_attn.o_proj", None),
            Site("post_attention_layernorm", "mlp.down_proj", None),
        ),
        qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        intermediate="mlp.down_proj",  # The library has these two this way round.
        output="mlp.up_proj",
        classifier=("score",),
        tagger="score",
    )


# By `model_type`. All are packed families.
FAMILIES = {
    "bert": _bert(
        "Bert",
        (f"bert.{POOLER}", "classifier"),
        ("cls.predictions.transform.dense", "cls.predictions.transform.LayerNorm", "cls.predictions.decoder"),
    ),
    "roberta": _roberta("Roberta"),
    "xlm-roberta": _roberta("XLMRoberta"),
    "distilbert": Family(
        "DistilBert",
        blocks="transformer.layer",
        sites=_sites(
            Site("attention.q_lin", "attention.out_lin", "sa_layer_norm"),
            Site("ffn.lin1", "ffn.lin2", "output_layer_norm"),
        ),
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        intermediate="ffn.lin1",
        output="ffn.lin2",
        classifier=("pre_classifier", "classifier"),
        classifier_activation="relu",
        vocabulary_head={0: "vocab_transform", 2: "vocab_layer_norm", 3: "vocab_projector"},
    ),
    "gpt2": Family(
        "GPT2",
        blocks="h",
        sites=_sites(Site("ln_1", "attn.c_proj", None), Site("ln_2", "mlp.c_proj", None)),
        qkv=("attn.c_attn",),
        intermediate="mlp.c_fc",
        output="mlp.c_proj",
        classifier=("score",),
    ),
    "llama": _llama("Llama"),
    "mistral": _llama("Mistral"),
}
