"""`make test-cuda`: the engine against PEFT on a GPU, for answers and for speed.

It needs torch, transformers and peft, and no network: weights are random, in real models' shapes.
"""
