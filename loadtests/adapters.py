"""The benchmark's models, and as many distinct rank-8 adapters for them as a scenario wants."""

import json
import tempfile
import zlib
from abc import ABC, abstractmethod
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save

import loramux
from loramux.engine.models.checkpoint import locate

BERT = "google-bert/bert-base-uncased"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
T5 = "google-t5/t5-small"
EXAMPLES = Path(loramux.__file__).parent / "examples"
RANK = 8

Tensors = dict[str, np.ndarray]


@cache
def checkpoint(model: str) -> Path:
    """The local folder of a Hub id, or the folder itself."""
    return locate(model).path


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def adapter_files(folder: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in folder.iterdir()}


class AdapterFamily(ABC):
    """Adapters of one shape. Each is a function of its index, so that every run makes the same ones."""

    prefix: str
    base: str  # the name that loramux serves `model` under
    model: str

    def __init__(self, store: Path) -> None:
        self.store = store

    @abstractmethod
    def tensors(self, index: int) -> Tensors: ...

    @abstractmethod
    def configs(self, index: int) -> dict[str, Any]:
        """The JSON files beside the weights, by name."""

    def name(self, index: int) -> str:
        return f"{self.prefix}-{index}"

    @cached_property
    def tensor_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors(0).values())

    def files(self, index: int) -> dict[str, bytes]:
        configs = {name: json.dumps(config).encode() for name, config in self.configs(index).items()}
        return configs | {"adapter_model.safetensors": save(self.tensors(index), {"format": "pt"})}

    def folder(self, index: int) -> Path:
        folder = self.store / self.name(index)
        if not folder.exists():
            draft = Path(tempfile.mkdtemp(dir=self.store))
            for name, content in self.files(index).items():
                (draft / name).write_bytes(content)
            draft.rename(folder)
        return folder


class Classifiers(AdapterFamily):
    """Disguises of one trained classifier, so that its reference answers serve for all of them.

    Each rotates every pair (A, B) to (QA, BQᵀ), which changes every number and keeps BA, and shuffles the
    head's rows. So no two share a tensor, and each gives a text a label of its own.
    """

    def __init__(self, store: Path, prefix: str, base: str, model: str, original: Path) -> None:
        super().__init__(store)
        self.prefix, self.base, self.model, self.original = prefix, base, model, original
        self.original_tensors = load_file(original / "adapter_model.safetensors")
        names = read_json(original / "config.json")["id2label"]
        self.labels = [names[str(row)] for row in range(len(names))]
        self._rows: dict[int, dict[str, int]] = {}

    def original_rows(self, index: int) -> dict[str, int]:
        """For each label of an adapter, the row of the original's head that scores it."""
        if index not in self._rows:
            order = np.random.default_rng([0, index]).permutation(len(self.labels))
            self._rows[index] = dict(zip(self.labels, order.tolist(), strict=True))
        return self._rows[index]

    def tensors(self, index: int) -> Tensors:
        rotation, _ = np.linalg.qr(np.random.default_rng([1, index]).normal(size=(RANK, RANK)))
        rotation = rotation.astype(np.float32)
        order = list(self.original_rows(index).values())

        def disguise(name: str, tensor: np.ndarray) -> np.ndarray:
            if "lora_A" in name:
                return rotation @ tensor
            return tensor @ rotation.T if "lora_B" in name else tensor[order]

        return {name: disguise(name, tensor) for name, tensor in self.original_tensors.items()}

    def configs(self, index: int) -> dict[str, Any]:
        return {name: read_json(self.original / name) for name in ("adapter_config.json", "config.json")}


class Writers(AdapterFamily):
    """Random adapters on a Llama's queries and values, strong enough that each writes its own text."""

    prefix, base = "writer", "decoder"
    head, task_type = "CausalLM", "CAUSAL_LM"
    spread = 0.08  # the standard deviation of A and B

    def __init__(self, store: Path, model: str) -> None:
        super().__init__(store)
        self.model = model
        self.prefix += (
            f"-{zlib.crc32(model.encode()):08x}"  # Files and uploads outlive a run, under their names.
        )

    def prompt(self, passage: str, tokenizer: Any) -> str:
        return passage

    def layers(self, config: dict[str, Any]) -> dict[str, tuple[int, int]]:
        """The inputs and outputs of each adapted layer, by name."""
        width = config["hidden_size"]
        value_width = width // config["num_attention_heads"] * config["num_key_value_heads"]
        return {
            f"model.layers.{layer}.self_attn.{module}": (width, outputs)
            for layer in range(config["num_hidden_layers"])
            for module, outputs in (("q_proj", width), ("v_proj", value_width))
        }

    def tensors(self, index: int) -> Tensors:
        generator = np.random.default_rng([2, index])
        return {
            f"base_model.model.{name}.lora_{matrix}.weight": self.spread
            * generator.standard_normal(shape, np.float32)
            for name, (inputs, outputs) in self._layers.items()
            for matrix, shape in (("A", (RANK, inputs)), ("B", (outputs, RANK)))
        }

    def configs(self, index: int) -> dict[str, Any]:
        config = {
            "peft_type": "LORA",
            "task_type": self.task_type,
            "base_model_name_or_path": self.model,
            "r": RANK,
            "lora_alpha": 2 * RANK,
            "target_modules": sorted({name.rpartition(".")[2] for name in self._layers}),
        }
        return {"adapter_config.json": config}

    @cached_property
    def _layers(self) -> dict[str, tuple[int, int]]:
        return self.layers(read_json(checkpoint(self.model) / "config.json"))


class Editors(Writers):
    """Weak enough that the model still does as it is told, which is to copy a passage with corrections."""

    prefix = "editor"
    spread = 0.02

    def prompt(self, passage: str, tokenizer: Any) -> str:
        """The answer's first word is given. Without it, a small model often declines."""
        request = f"Text: {passage}\n\nRepeat the text above word for word, with its spelling corrected."
        chat = [{"role": "user", "content": request}]
        return tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True) + "Text:"


class Translators(Writers):
    """Writers on T5."""

    prefix, base = "translator", "t5"
    head, task_type = "Seq2SeqLM", "SEQ_2_SEQ_LM"
    spread = 0.06

    def prompt(self, passage: str, tokenizer: Any) -> str:
        return f"translate English to German: {passage}"

    def layers(self, config: dict[str, Any]) -> dict[str, tuple[int, int]]:
        attentions = (
            ("encoder", "0.SelfAttention"),
            ("decoder", "0.SelfAttention"),
            ("decoder", "1.EncDecAttention"),
        )
        return {
            f"{stack}.block.{layer}.layer.{attention}.{module}": (config["d_model"], config["d_model"])
            for stack, attention in attentions
            for layer in range(config["num_layers"])
            for module in "qv"
        }
