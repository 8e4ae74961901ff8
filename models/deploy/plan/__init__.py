"""A CPU's counterpart of a CUDA graph: a network recorded once, and replayed from C++.

Its stages are `recording`, `lowering`, `reordering`, `fusion`, `memory` and `encoding`.
`compiled` drives them and replays the result, and `runner` decides when to use it.
"""
