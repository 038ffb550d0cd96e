"""Adapters in the engine: their flat form, the memory that holds them, and what they add to a layer."""
