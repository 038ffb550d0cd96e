"""Where the Triton back end is tested: under Triton's interpreter, or on a GPU when `make test-cuda` asks."""

import os

DEVICE = os.environ.get("TRITON_TEST_DEVICE", "cpu")
DTYPES = [
    "float32",
    "float16",
    *(["bfloat16"] if DEVICE == "cuda" else []),
]  # The interpreter has no bfloat16.

if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported.
