"""Families that cannot be packed run padded, on transformers' own attention and cache."""
