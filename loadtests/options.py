"""What a run was asked to do."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Options:
    scenarios: list[str]
    peers: list[str]
    peers_only: bool
    data: Path
    work: Path
    out: Path
    decoder: str
    quantization: str
    seconds: float
    warm_up: float
    repeats: int
    many_adapters: int
    soak_requests: int
    accuracy_texts: int | None
    llama_server: Path | None
    llama_source: Path | None

    @property
    def banking77(self) -> Path:
        return self.data / "banking77" / "test.csv"

    @property
    def universal_ner(self) -> Path:
        return self.data / "uner-ewt" / "test.iob2"

    def work_folder(self, name: str) -> Path:
        folder = self.work / name
        folder.mkdir(parents=True, exist_ok=True)
        return folder
