"""IA3: a trained scale on a layer's outputs, or on a feed-forward layer's inputs."""

from loramux.adapters.draft import Draft

SETTINGS = {"feedforward_modules", "init_ia3_weights"}


def read(draft: Draft) -> None:
    for name in draft.having("ia3_l"):
        draft.linear(name)
        inputs, outputs = draft.sizes(name)
        if draft.shape(name, "ia3_l") == (1, inputs):
            draft.overrides[name].in_scale = draft.take(name, "ia3_l", 1, inputs).flatten()
        else:
            draft.overrides[name].out_scale = draft.take(name, "ia3_l", outputs, 1).flatten()
