"""REST, OpenAI and gRPC. They parse requests and write responses, and the gateway decides what is run."""
