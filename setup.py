"""Builds the CPU kernels. Without a C compiler the package still installs, and runs on torch's kernels."""

import glob
import platform
import sys

from setuptools import Extension, setup

FOLDER = "service/loramux/engine/kernels/cpu"
AVX512 = ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni", "-mfma"]
INSTRUCTION_SETS = {
    "avx2": ["-mavx2", "-mfma"],
    "avx512": AVX512,
    "amx": [*AVX512, "-mamx-tile", "-mamx-int8"],
}

kernels = [
    Extension(
        f"loramux.engine.kernels.cpu._{name}",
        sources=[f"{FOLDER}/{name}.c"],
        depends=glob.glob(f"{FOLDER}/*.[ch]"),
        extra_compile_args=["-O3", "-fopenmp", *flags],
        extra_link_args=["-fopenmp"],
        libraries=["m"],
        optional=True,
    )
    for name, flags in INSTRUCTION_SETS.items()
]

setup(ext_modules=kernels if sys.platform == "linux" and platform.machine() == "x86_64" else [])
