"""The CPU runner: Numba kernels, and a synchronous runner that samples on the host."""
