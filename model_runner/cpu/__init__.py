"""The `cpu` back end: integer register tiles over weights packed once, driven by Numba kernels."""
