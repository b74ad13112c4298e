"""Simulated power loss.

`workload` makes real calls under strace, `record` turns the trace into events, `disk` works out what a power loss
after each event could leave, and `replay` opens each of those images.
"""
