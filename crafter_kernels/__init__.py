"""Faster ways to compute what torch computes. Scripts use this package as `crafter_ood_env.kernels`. See docs/speed.md.

compilation  --compile and --cuda-graphs
convolution  `Conv2d` and `Sequential`: the choice of algorithm, and autograd
linear       `Linear`
patches      `extract_patches`
winograd     Winograd's algorithm on arrays
matmul       its matrix products
vectors      SIMD operations for numba
"""

from crafter_kernels.compilation import compile_function, wrap_cuda_graph
from crafter_kernels.convolution import Conv2d, Sequential
from crafter_kernels.linear import Linear
from crafter_kernels.patches import extract_patches

__all__ = ["Conv2d", "Linear", "Sequential", "compile_function", "extract_patches", "wrap_cuda_graph"]
