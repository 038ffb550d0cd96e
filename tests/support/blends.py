"""PEFT's own weighted sum of adapters."""

import warnings

from tests.support.reference import Reference


def blended_reference(base_path, task, weights):
    """`weights` are by adapter folder."""
    first, *others = weights
    reference = Reference(base_path, task, first)
    names = ["default", *(f"source_{index}" for index in range(len(others)))]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, folder in zip(names[1:], others, strict=True):
            reference.model.load_adapter(folder, name)
        reference.model.add_weighted_adapter(names, list(weights.values()), "blend", combination_type="cat")
    reference.model.set_adapter("blend")
    reference.model.eval()
    return reference
