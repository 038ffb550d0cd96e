"""A weighted sum of LoRA adapters, as PEFT's `add_weighted_adapter` makes it with `combination_type="cat"`."""
