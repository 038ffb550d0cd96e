"""Runs a transformers model in float32, while its weights stay as their files have them."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from loramux.engine.models.layers import is_plain_linear

# Takes a layer, its input and its output. What it returns, if anything, replaces the output.
Hook = Callable[[nn.Module, Tensor, Tensor], Tensor | None]
_PROBE_IDS = range(5, 21)


class _Widened(nn.Module):
    """Stands in for a parameter. The float32 copy lasts only as long as the layer uses it."""

    def __init__(self, stored: Tensor) -> None:
        super().__init__()
        self.stored = stored

    def forward(self, _: Tensor) -> Tensor:
        return self.stored.float()


class Network:
    def __init__(self, model: Any) -> None:
        self.model = model.eval().requires_grad_(False)
        parameters = dict(model.named_parameters(remove_duplicate=False))
        detached = {parameter: parameter.detach() for parameter in parameters.values()}
        self.weights = {name: detached[parameter] for name, parameter in parameters.items()}  # Ties are kept.
        owners = {name.rpartition(".")[0] for name in parameters}
        self.layers: dict[str, nn.Module] = {
            name: module
            for name, module in model.named_modules()
            if name in owners and not any(module.children())
        }
        self.linear = [name for name, layer in self.layers.items() if is_plain_linear(layer)]
        table, output = model.get_input_embeddings().weight, model.get_output_embeddings()
        # An encoder-decoder has its token table in several layers.
        self.token_tables = [
            name
            for name, layer in self.layers.items()
            if isinstance(layer, nn.Embedding) and layer.weight is table
        ]
        self.output_layer = next((name for name, layer in self.layers.items() if layer is output), None)
        self._backbone = next(
            (f"{name}." for name, child in model.named_children() if child is model.base_model), ""
        )

        self._widened = {name: _Widened(weight) for name, weight in self.weights.items()}
        for name, widened in self._widened.items():
            layer, _, role = name.rpartition(".")
            parametrize.register_parametrization(model.get_submodule(layer), role, widened, unsafe=True)

    def __call__(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Logits, or the last layer's rows if it has no head. A span's start and end are the last dimension."""
        outputs = self.model(**inputs)
        if "start_logits" in outputs:
            return torch.stack([outputs.start_logits, outputs.end_logits], dim=-1)
        return outputs.logits if "logits" in outputs else outputs.last_hidden_state

    def is_head(self, name: str) -> bool:
        return not name.startswith(self._backbone)

    def probe(self) -> Tensor:
        """Its output for some tokens."""
        config = self.model.config
        if not config.is_encoder_decoder:
            return self({"input_ids": torch.tensor([_PROBE_IDS])})
        ids = torch.tensor([[*_PROBE_IDS, config.eos_token_id]])  # Its classifiers read the end token.
        return self({"input_ids": ids, "decoder_input_ids": ids})

    def adaptable_layers(self) -> set[str]:
        """The server can change linear layers, and others that are called with a single tensor."""
        plain: dict[str, bool] = {}

        def note(name: str, _: nn.Module, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
            plain[name] = plain.get(name, True) and len(args) == 1 and not keywords

        with ExitStack() as hooks:
            for name, layer in self.layers.items():
                hooks.enter_context(
                    layer.register_forward_pre_hook(functools.partial(note, name), with_kwargs=True)
                )
            self.probe()
        return {name for name in self.layers if plain.get(name) or name in self.linear}

    @contextmanager
    def changed(self, weights: Mapping[str, Tensor], hooks: Mapping[str, Hook]) -> Iterator[None]:
        """While open, it runs with these weights in place of its own, and with these hooks on its layers."""
        with ExitStack() as undo:
            for name, weight in weights.items():
                self._widened[name].stored = weight
                undo.callback(setattr, self._widened[name], "stored", self.weights[name])
            for name, hook in hooks.items():
                undo.enter_context(
                    self.layers[name].register_forward_hook(
                        lambda layer, args, output, hook=hook: hook(layer, args[0], output)
                    )
                )
            yield
