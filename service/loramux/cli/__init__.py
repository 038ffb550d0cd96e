"""The command line. Only `serve`, `train` and `merge` import torch, and only when they run."""
