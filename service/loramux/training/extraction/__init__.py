"""`loramux extract`: a full fine-tune becomes a LoRA adapter. `run.py` has the steps in order."""
