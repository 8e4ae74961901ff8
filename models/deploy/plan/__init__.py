"""A CPU's counterpart of a CUDA graph: a network recorded once, and replayed from C++.

A plan passes through `recording`, `lowering`, `fusion`, `memory` and `encoding`, in that order.
`compiled` drives them and replays the result, and `runner` decides when to use it.
"""
