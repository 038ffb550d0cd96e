"""From the files that people save to a checked adapter."""
