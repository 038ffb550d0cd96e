"""Generates service/loramux/v1/ and oip/ from protos/. With --check, fails if what is there is out of date."""

import argparse
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROTOS = ROOT / "protos"
TARGET = ROOT / "service"


def generated_files(folder: Path) -> dict[str, bytes]:
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.glob("loramux/*/*_pb2*")}


def generate() -> dict[str, bytes]:
    sources = sorted(str(path) for path in PROTOS.rglob("*.proto"))
    # protoc looks for the mypy plugins on PATH, and this Python's environment may not be activated.
    environment = {**os.environ, "PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]}
    with tempfile.TemporaryDirectory() as folder:
        outputs = [f"--{kind}_out={folder}" for kind in ("python", "grpc_python")]
        outputs += [f"--{kind}_out=quiet:{folder}" for kind in ("mypy", "mypy_grpc")]
        command = [sys.executable, "-m", "grpc_tools.protoc", f"-I{PROTOS}", *outputs, *sources]
        subprocess.run(command, check=True, env=environment)
        return generated_files(Path(folder))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing")
    check = parser.parse_args().check

    fresh, current = generate(), generated_files(TARGET)
    stale = sorted(name for name in fresh.keys() | current.keys() if fresh.get(name) != current.get(name))
    if check and stale:
        sys.exit(f"Out of date: {', '.join(stale)}. Run `python scripts/generate_protos.py`.")
    for name in stale:
        if name in fresh:
            (TARGET / name).write_bytes(fresh[name])
        else:
            (TARGET / name).unlink()


if __name__ == "__main__":
    main()
