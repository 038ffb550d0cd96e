"""Runs the four tasks over REST."""

import argparse
import json
import os
from typing import Any

import httpx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--url", default="http://localhost:8000")
parser.add_argument("--filler", default="bert", help="a model for fill-mask")
parser.add_argument("--classifier", default="banking77", help="a model for text-classification")
parser.add_argument("--tagger", default="entities", help="a model for token-classification")
parser.add_argument("--writer", default="smollm", help="a model for text-generation")
args = parser.parse_args()

headers = {"Authorization": f"Bearer {os.environ.get('LORAMUX_KEY', 'none')}"}
client = httpx.Client(base_url=f"{args.url}/v1/models", headers=headers, timeout=60)


def run(model: str, task: str, text: str) -> Any:
    response = client.post(f"/{model}/{task}", json={"inputs": text})
    if response.is_error:
        raise SystemExit(response.json()["error"])
    return response.json()


candidates = run(args.filler, "fill-mask", "Paris is the [MASK] of France.")
print("Mask:", candidates[0]["token_str"])

labels = run(args.classifier, "text-classification", "My card has not arrived.")[0]
print("Label:", labels[0]["label"])

entities = run(args.tagger, "token-classification", "Ada Lovelace lived in London.")
print("Entities:", [(entity["word"], entity["entity_group"]) for entity in entities])

print("Text:", end="")
body = {"inputs": "Once upon a time", "parameters": {"max_new_tokens": 20}, "stream": True}
with client.stream("POST", f"/{args.writer}/text-generation", json=body) as stream:
    for line in filter(None, stream.iter_lines()):
        event = json.loads(line.removeprefix("data:"))
        if "error" in event:
            raise SystemExit(event["error"])
        print(event["token"]["text"], end="", flush=True)
print()
