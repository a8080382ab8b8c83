"""Convolutions in the one layout that XLA has a fast kernel for on a CPU.

That layout is (batch, space, features) for images and (space, features in, features out) for filters. XLA converts to
it only outside loops, and a gradient's convolutions never have it. So inside a loop they run over ten times slower,
unless they are converted here first.
"""

import functools
from collections.abc import Callable

import jax
import numpy as np

from jaxgd import _internals
from jaxgd._internals import Equation, Jaxpr

CONVOLUTION = "conv_general_dilated"


def has_convolutions(jaxpr: Jaxpr) -> bool:
    return _internals.has_primitive(jaxpr, CONVOLUTION)


def with_fast_convolutions(jaxpr: Jaxpr) -> Jaxpr:
    return _internals.rewritten(jaxpr, CONVOLUTION, _converted)


def _converted(equation: Equation) -> Callable[..., jax.Array] | None:
    is_sharded = any(any(operand.aval.sharding.spec) for operand in equation.invars)
    return None if is_sharded else functools.partial(_convolve, equation)  # a sharding is stated in the old layout


def _convolve(equation: Equation, image: jax.Array, kernel: jax.Array) -> jax.Array:
    """The equation's convolution, between transposes. The barriers keep XLA from folding those back into it."""
    image_axes, kernel_axes, output_axes = equation.params["dimension_numbers"]
    last = image.ndim - 1
    features_last = (0, last, *range(1, last))
    layout = jax.lax.ConvDimensionNumbers(features_last, (last, last - 1, *range(last - 1)), features_last)

    barrier = jax.lax.optimization_barrier
    image = barrier(image.transpose(image_axes[0], *image_axes[2:], image_axes[1]))
    kernel = barrier(kernel.transpose(*kernel_axes[2:], kernel_axes[1], kernel_axes[0]))
    output = barrier(_internals.apply(equation, image, kernel, dimension_numbers=layout))
    return output.transpose(np.argsort([output_axes[0], *output_axes[2:], output_axes[1]]))
