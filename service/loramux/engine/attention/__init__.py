"""The KV cache, the prefix cache, and attention over a packed batch."""
