"""Benchmarks of loramux and its peers. See docs/benchmarks.md."""
