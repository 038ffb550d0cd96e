"""Editing an adapter's files, to make the forms in which people publish them."""

import json

import torch
from safetensors.torch import load_file, save_file

WEIGHTS = "adapter_model.safetensors"


def edit_config(folder, **changes):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_tensors(folder, change):
    """`change` takes the tensors by name, and returns the new ones."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}
    save_file({name: tensor.contiguous() for name, tensor in change(tensors).items()}, folder / WEIGHTS)


def rename(folder, old, new):
    edit_tensors(folder, lambda tensors: {name.replace(old, new): tensor for name, tensor in tensors.items()})


def drop(folder, part):
    edit_tensors(
        folder, lambda tensors: {name: tensor for name, tensor in tensors.items() if part not in name}
    )


def pickle_weights(folder, change=lambda tensors: tensors, **options):
    torch.save(change(load_file(folder / WEIGHTS)), folder / "adapter_model.bin", **options)
    (folder / WEIGHTS).unlink()
