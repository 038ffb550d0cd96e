"""Runs gateways and engines on Ray Serve."""
