"""The forms in which a linear layer keeps its weights."""
