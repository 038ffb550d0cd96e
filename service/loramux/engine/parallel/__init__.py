"""Tensor parallelism: one base on several devices of one machine, with a worker for each.

Every worker loads its shard of the layers, and runs each step's backbone in lockstep with the others. The first is the
engine's own process, the leader. It alone has the scheduler, the heads and the sampler.
"""
