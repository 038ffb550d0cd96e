"""A package, so that the browser can close after these tests. While it runs, `asyncio.run` cannot."""
