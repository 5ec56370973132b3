"""Kernels that are written for one thread, as CUDA kernels are, and traced to PTX.

Decoding streams weights from memory straight into registers, and Pallas has no words for who holds which bytes.
"""
