"""Stock Ray Serve: `@serve.multiplexed`, `@serve.batch` and PEFT, behind Serve's own proxy.

Start it only through `ray_serve.start`, whose environment keeps Ray from reaching beyond this machine.
"""

import asyncio
import json
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ray
from ray import serve
from starlette.requests import Request

MOST_ADAPTERS = 128  # a replica never has to evict


@serve.deployment(max_ongoing_requests=1024, logging_config={"enable_access_log": False})
class MultiplexedClassifier:
    def __init__(self, model: str, adapters: Path, labels: tuple[str, ...]) -> None:
        from loadtests import peft_models  # only replicas need torch

        self.peft = peft_models
        self.adapters, self.labels = adapters, labels
        self.base = peft_models.load_base(
            model, "SequenceClassification", peft_models.fastest_dtype(), labels
        )
        self.tokenizer = peft_models.load_tokenizer(model)
        self.compute = ThreadPoolExecutor(1)  # keeps the loop free to gather the next batch

    @serve.multiplexed(max_num_models_per_replica=MOST_ADAPTERS)
    async def load(self, name: str) -> Any:
        """A model for each adapter, all on one copy of the base, so no request pays for `set_adapter`."""
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(
            self.compute, self.peft.with_adapters, self.base, [self.adapters / name]
        )

    @serve.batch(max_batch_size=64, batch_wait_timeout_s=0.005)
    async def classify(self, texts: list[str]) -> list[dict[str, Any]]:
        """Serve splits each batch by model, and calls this for each part."""
        model = await self.load(serve.get_multiplexed_model_id())
        loop = asyncio.get_running_loop()
        scores = await loop.run_in_executor(
            self.compute, self.peft.label_probabilities, model, self.tokenizer, texts
        )
        return [{"label": self.labels[row.argmax()], "score": row.max().item()} for row in scores]

    async def __call__(self, request: Request) -> dict[str, Any]:
        if request.method == "GET":
            return {"ready": True}
        return await self.classify((await request.json())["inputs"])


def main(port: str, cores: str, model: str, first_adapter: str) -> None:
    if not (Path.home() / "ray_bootstrap_config.yaml").exists():
        sys.exit("Run this peer with `python -m loadtests`.")
    labels = tuple(json.loads(Path(first_adapter, "config.json").read_bytes())["id2label"].values())
    ray.init(
        address="local",
        include_dashboard=False,
        object_store_memory=256 << 20,
        _node_ip_address="127.0.0.1",
    )
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())  # after `ray.init`, which installs its own
    try:
        serve.start(
            http_options={"host": "127.0.0.1", "port": int(port)}, logging_config={"enable_access_log": False}
        )
        # Batches split by model are too small to share among threads, so each core gets a replica.
        deployment = MultiplexedClassifier.options(num_replicas=int(cores), ray_actor_options={"num_cpus": 1})
        serve.run(deployment.bind(model, Path(first_adapter).parent, labels))
        stop.wait()
    finally:
        ray.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
