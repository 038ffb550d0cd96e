"""Everything between a protocol and an engine: who is calling, limits, routing, releases and metrics."""
