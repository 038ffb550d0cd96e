"""The HTTP API."""

from loramux.api.rest.app import create_app

__all__ = ["create_app"]
