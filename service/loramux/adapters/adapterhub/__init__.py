"""AdapterHub's format, as the `adapters` library saves and runs it. That library is never imported."""
