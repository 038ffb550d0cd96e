"""Runs gateways and engines on Ray Serve."""

DEFAULT_ENGINE = "loramux.engine.engine:Engine"
