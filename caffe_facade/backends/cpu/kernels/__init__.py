"""Code that Numba compiles. Kernels take raw pointers and trust the sizes that they are given."""
