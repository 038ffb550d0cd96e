"""Sequential and parallel bottlenecks: Houlsby's, Pfeiffer's and their variants."""

from torch import Tensor

from loramux.adapters.adapterhub.families import Family
from loramux.adapters.adapterhub.settings import Settings
from loramux.adapters.bottleneck import Bottleneck, Wiring
from loramux.adapters.draft import NO_LAYER, Draft
from loramux.errors import InvalidAdapter

HONOURED = {
    "architecture", "mh_adapter", "output_adapter", "leave_out", "non_linearity", "is_parallel", "scaling",
    "original_ln_before", "original_ln_after", "residual_before_ln", "adapter_residual_before_ln", "ln_before",
    "ln_after",
}  # fmt: skip
HARMLESS = {
    "reduction_factor",  # The tensors give each width.
    "cross_adapter",  # These families have no cross-attention.
    # Training only:
    "init_weights", "init_weights_seed", "dropout", "stochastic_depth",
    # Details of what is refused:
    "inv_adapter_reduction_factor", "phm_dim", "factorized_phm_W", "shared_W_phm", "shared_phm_rule",
    "factorized_phm_rule", "phm_c_init", "phm_init_range", "learn_phm", "hypercomplex_nonlinearity", "phm_rank",
    "phm_bias",
}  # fmt: skip
INVERTIBLE = dict.fromkeys(("inv_adapter", "invertible_adapter"), "an invertible adapter")
REFUSED = {"phm_layer": "Compacter", "use_gating": "gating, as in UniPELT", **INVERTIBLE}
_MAX_WIDTH = 4  # in hidden sizes, so that a step needs no more memory than for the base's own MLP


def read_bottlenecks(draft: Draft, family: Family, settings: Settings, name: str) -> list[Bottleneck]:
    settings.check(HONOURED | HARMLESS, REFUSED)
    wiring = _wiring(settings, family)
    return [
        Bottleneck(site, wiring, _weights(draft, settings, f"{holder}.{name}"))
        for block in settings.blocks(draft.base.config.num_hidden_layers)
        for setting, holder, site in family.bottleneck_sites(draft.base.prefix, block)
        if settings.flag(setting)
    ]


def _wiring(settings: Settings, family: Family) -> Wiring:
    activation, replaces_output = (
        settings.activation("non_linearity"),
        not settings.flag("original_ln_after", True),
    )
    if settings.flag("is_parallel"):
        return Wiring(activation, "residual", replaces_output=replaces_output)
    reads_sum = settings.flag("original_ln_before")
    after_sum = settings.values.get("residual_before_ln") == "post_add"
    if after_sum and (family.is_decoder or not reads_sum):  # The library fails on it too.
        raise settings.invalid("residual_before_ln")
    return Wiring(
        activation,
        reads="normalized_sum" if reads_sum else "branch",
        skip="sum" if after_sum else "branch" if settings.flag("residual_before_ln", True) else "input",
        skip_before_norm=settings.flag("adapter_residual_before_ln"),
        replaces_output=replaces_output,
    )


def _weights(draft: Draft, settings: Settings, path: str) -> dict[str, Tensor]:
    hidden, weights = draft.base.hidden_size, {}

    def take(role: str, module: str, *shape: int | None) -> None:
        weights[role] = draft.take(NO_LAYER, f"{path}.{module}.weight", *shape)
        weights[f"{role}_bias"] = draft.take(NO_LAYER, f"{path}.{module}.bias", len(weights[role]))

    if normalizes_first := settings.flag("ln_before"):
        if draft.has(NO_LAYER, f"{path}.adapter_norm_before.weight"):  # the next layer, under its other name
            take("norm_before", "adapter_norm_before", hidden)
        take("norm_before", "adapter_down.0", hidden)
    take("down", f"adapter_down.{int(normalizes_first)}", None, hidden)
    if (width := len(weights["down"])) > _MAX_WIDTH * hidden:
        raise InvalidAdapter(f"{path} is {width} wide, and the limit on this base is {_MAX_WIDTH * hidden}.")
    take("up", "adapter_up", hidden, width)
    if settings.flag("ln_after"):
        take("norm_after", "adapter_norm_after", hidden)

    if (kind := settings.values.get("scaling")) in ("learned", "channel"):
        scale = draft.take(NO_LAYER, f"{path}.scaling", hidden if kind == "channel" else 1)
    else:
        scale = weights["up"].new_full([1], settings.number("scaling", 1))
    return weights | {"up": weights["up"] * scale[:, None], "up_bias": weights["up_bias"] * scale}
