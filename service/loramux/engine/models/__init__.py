"""Loading a checkpoint, and running its layers: packed or padded, then a head."""
