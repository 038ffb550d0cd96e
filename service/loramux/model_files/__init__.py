"""The settings files that lie beside a base's or an adapter's weights.

Every key that transformers or sentence-transformers reads from them is honoured, harmless, or refused by name.
"""
