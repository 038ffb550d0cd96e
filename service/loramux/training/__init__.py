"""Trains and merges adapters with PEFT and transformers' Trainer. The server never imports this."""
