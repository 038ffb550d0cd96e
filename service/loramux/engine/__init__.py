"""One base model and the loop that serves it. Imports neither Ray nor a web framework."""
