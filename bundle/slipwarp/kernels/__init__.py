"""The hot primitives. Each is a PyTorch definition and fast kernels behind one operator."""

from slipwarp.kernels.buffers import reusing_buffers
from slipwarp.kernels.constants import constant
from slipwarp.kernels.correlation import local_correlation
from slipwarp.kernels.differences import central_differences, jacobian_determinant, squared_gradient
from slipwarp.kernels.histogram import joint_histogram
from slipwarp.kernels.lattice import expand, lattice_shape
from slipwarp.kernels.operators import plain, precise
from slipwarp.kernels.parallelograms import log_areas
from slipwarp.kernels.sampling import sample
from slipwarp.kernels.separable import blur, gaussian_taps, locally_normalised, separable, window_matrix
from slipwarp.kernels.sparse import squared_difference

__all__ = [
    "blur",
    "central_differences",
    "constant",
    "expand",
    "gaussian_taps",
    "jacobian_determinant",
    "joint_histogram",
    "lattice_shape",
    "local_correlation",
    "locally_normalised",
    "log_areas",
    "plain",
    "precise",
    "reusing_buffers",
    "sample",
    "separable",
    "squared_difference",
    "squared_gradient",
    "window_matrix",
]
