"""Runs the four tasks over gRPC."""

import argparse
import os

import grpc

from loramux.v1 import inference_pb2 as pb
from loramux.v1.inference_pb2_grpc import InferenceServiceStub

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--address", default="localhost:8001")
parser.add_argument("--filler", default="bert", help="a model for fill-mask")
parser.add_argument("--classifier", default="banking77", help="a model for text-classification")
parser.add_argument("--tagger", default="entities", help="a model for token-classification")
parser.add_argument("--writer", default="smollm", help="a model for text-generation")
args = parser.parse_args()

metadata = [("authorization", f"Bearer {os.environ.get('LORAMUX_KEY', 'none')}")]
options = {"metadata": metadata, "timeout": 60}

with grpc.insecure_channel(args.address) as channel:
    stub = InferenceServiceStub(channel)

    request = pb.FillMaskRequest(model=args.filler, texts=["Paris is the [MASK] of France."])
    print("Mask:", stub.FillMask(request, **options).results[0].masks[0].candidates[0].token_str)

    request = pb.ClassifyRequest(model=args.classifier, texts=["My card has not arrived."])
    print("Label:", stub.Classify(request, **options).results[0].labels[0].label)

    request = pb.TagTokensRequest(model=args.tagger, texts=["Ada Lovelace lived in London."])
    entities = stub.TagTokens(request, **options).results[0].entities
    print("Entities:", [(entity.word, entity.entity_group) for entity in entities])

    print("Text:", end="")
    request = pb.GenerateStreamRequest(model=args.writer, prompt="Once upon a time", max_new_tokens=20)
    for message in stub.GenerateStream(request, **options):
        print("".join(result.text for result in message.results), end="", flush=True)
    print()
