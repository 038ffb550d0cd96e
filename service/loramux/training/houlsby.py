"""Houlsby's adapter layers on a frozen base, saved in AdapterHub's format. PEFT has no such method."""

from pathlib import Path
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from loramux.adapters.adapterhub.families import FAMILIES
from loramux.adapters.adapterhub.folder import HubFolder
from loramux.adapters.blueprint import CLASSIFIERS, TOKEN_CLASSIFIER
from loramux.errors import InvalidInput, UnsupportedTask
from loramux.training.settings import TrainingSettings

_NAME = "houlsby"  # of the adapter and its head, in the `adapters` library
_FORMAT = "adapters.1.3.0"  # the version of that library whose files these are
_INITIAL_DEVIATION = 0.01  # so that each layer starts close to doing nothing


class _AdapterLayer(nn.Module):
    def __init__(self, hidden: int, width: int) -> None:
        super().__init__()
        self.adapter_down = nn.Sequential(nn.Linear(hidden, width))  # as the library names them
        self.adapter_up = nn.Linear(width, hidden)
        for layer in (self.adapter_down[0], self.adapter_up):
            assert isinstance(layer, nn.Linear)
            bound = 2 * _INITIAL_DEVIATION
            nn.init.trunc_normal_(layer.weight, std=_INITIAL_DEVIATION, a=-bound, b=bound)
            nn.init.zeros_(layer.bias)

    def after(self, module: nn.Module, args: Any, branch: Tensor) -> Tensor:
        return branch + self.adapter_up(F.silu(self.adapter_down(branch)))


class HoulsbyModel(nn.Module):
    """It has what a training run uses of a `PeftModel`. `settings.rank` is each bottleneck's width."""

    accepts_loss_kwargs = False  # Trainer then leaves the loss as the model's own mean.

    def __init__(self, model: Any, settings: TrainingSettings) -> None:
        super().__init__()
        self.config = config = model.config
        if config.model_type not in FAMILIES:
            raise UnsupportedTask(
                f"{settings.base} is a {config.model_type} model, and houlsby is for {', '.join(FAMILIES)}. "
                "Choose another --method."
            )
        if settings.targets or settings.alpha:
            raise InvalidInput("houlsby takes neither --targets nor --alpha. --rank is its layers' width.")
        if settings.rank > config.hidden_size:
            raise InvalidInput(
                f"--rank is {settings.rank}, and must be at most the base's hidden size, {config.hidden_size}."
            )
        self._family, self._settings = FAMILIES[config.model_type], settings
        self.model = model.requires_grad_(False)

        prefix = f"{model.base_model_prefix}."
        self.layers, self._paths = nn.ModuleList(), []
        for block in range(config.num_hidden_layers):
            for _, holder, site in self._family.bottleneck_sites(prefix, block):
                layer = _AdapterLayer(config.hidden_size, settings.rank).to(model.device)
                model.get_submodule(site.last).register_forward_hook(layer.after)
                self.layers.append(layer)
                self._paths.append(f"{prefix}{holder}.{_NAME}.")
        self.has_classifier = settings.task in CLASSIFIERS
        names = self._family.head_layers(settings.task) if self.has_classifier else ()
        self._head = [model.get_submodule(name).requires_grad_(True) for name in names]

    @property
    def device(self) -> Any:
        return self.model.device

    def forward(self, **batch: Tensor) -> Any:
        return self.model(**batch)

    def get_nb_trainable_parameters(self) -> tuple[int, int]:
        added = sum(parameter.numel() for parameter in self.layers.parameters())
        return sum(
            tensor.numel() for tensor in self.state_dict().values()
        ), self.model.num_parameters() + added

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:  # type: ignore[override]
        """Only what is trained, so that a checkpoint does not hold the base."""
        return {name: tensor.detach() for name, tensor in self.named_parameters() if tensor.requires_grad}

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        for name, tensor in self.state_dict().items():
            tensor.copy_(state_dict[name])
        return nn.Module().load_state_dict({})  # a report of no missing keys

    def save_adapter(self, folder: Path) -> None:
        tensors: dict[str, Tensor] = {}
        for path, layer in zip(self._paths, self.layers, strict=True):
            tensors |= layer.state_dict(prefix=path)
        head_tensors: dict[str, Tensor] = {}
        # In the library each follows a dropout, and all but the last have an activation.
        for place, layer in enumerate(self._head):
            head_tensors |= layer.state_dict(prefix=f"heads.{_NAME}.{3 * place + 1}.")
        head_config = self._file(self._head_settings()) if self._head else {}
        HubFolder(self._file(self._adapter_settings()), tensors, head_config, head_tensors).write(folder)

    def _file(self, settings: dict[str, Any]) -> dict[str, Any]:
        return {
            "config": settings,
            "hidden_size": self.config.hidden_size,
            "model_class": f"{self._family.class_name}AdapterModel",
            "model_name": self._settings.base,
            "model_type": self.config.model_type,
            "name": _NAME,
            "version": _FORMAT,
        }

    def _adapter_settings(self) -> dict[str, Any]:
        hidden, width = self.config.hidden_size, self._settings.rank
        return {
            "mh_adapter": True,
            "output_adapter": True,
            # The library's width is `hidden // reduction_factor`, which rounding must not take below ours.
            "reduction_factor": hidden / (width + 0.5) if hidden % width else hidden // width,
            "non_linearity": "swish",
            "original_ln_before": False,
            "original_ln_after": True,
            "residual_before_ln": True,
        }

    def _head_settings(self) -> dict[str, Any]:
        common = {
            "num_labels": self.config.num_labels,
            "label2id": self.config.label2id,
            "layers": len(self._head),
        }
        if self._settings.task == TOKEN_CLASSIFIER:
            return common | {"head_type": "tagging", "activation_function": None}
        multi_label = self.config.problem_type == "multi_label_classification"
        return common | {
            "head_type": "multilabel_classification" if multi_label else "classification",
            "activation_function": self._family.classifier_activation,
            "use_pooler": False,  # BERT's pooler is trained, as the head's first layer.
            "bias": self._head[-1].bias is not None,
        }
