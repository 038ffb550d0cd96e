"""gRPC messages and stubs, generated from protos/ by scripts/generate_protos.py."""
