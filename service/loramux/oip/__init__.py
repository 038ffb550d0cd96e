"""Generated from protos/loramux/oip/. It is apart from `loramux.v1`, since other packages define the same names."""
