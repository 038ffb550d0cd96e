"""REST, OpenAI and gRPC. Translation only: what to do with a request is the gateway's to decide."""
