"""Many LoRA adapters on one quantized base model, served over gRPC and REST."""
