"""Convolutions in the one layout that XLA has a fast kernel for on a CPU.

That layout is (batch, space, features) for images and (space, features in, features out) for filters. XLA converts to
it only outside loops, and a gradient's convolutions never have it. So inside a loop they run over ten times slower,
unless they are converted here first.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd import _internals
from jaxgd._internals import Equation, Jaxpr

CONVOLUTION = "conv_general_dilated"
SMALL_PATCH = 32  # numbers under a filter, up to which a matrix product was measured to be as fast, or up to 5x faster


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
    if _has_small_patches(equation.params, kernel):
        output = _product_with_patches(equation.params, image, kernel)
    else:
        output = barrier(_internals.apply(equation, image, kernel, dimension_numbers=layout))
    return output.transpose(np.argsort([output_axes[0], *output_axes[2:], output_axes[1]]))


def _has_small_patches(options: dict[str, Any], kernel: jax.Array) -> bool:
    """Whether it is a plain convolution over few channels, as a network's first one is. XLA's kernel is slow there."""
    spreads = *options["lhs_dilation"], *options["rhs_dilation"]
    is_plain = {*spreads, options["feature_group_count"], options["batch_group_count"]} == {1}
    most = min(SMALL_PATCH, 2 * kernel.shape[-1])  # so that the patches take about as much memory as the output
    return is_plain and 0 < math.prod(kernel.shape[:-1]) <= most


def _product_with_patches(options: dict[str, Any], image: jax.Array, kernel: jax.Array) -> jax.Array:
    """The convolution as one matrix product, with a row for each patch of the image (im2col)."""
    padding = [(0, 0, 0), *((low, high, 0) for low, high in options["padding"]), (0, 0, 0)]
    padded = jax.lax.pad(image, jnp.zeros((), image.dtype), padding)
    window = kernel.shape[:-2]
    places = np.maximum(np.subtract(padded.shape[1:-1], window) + 1, 0)

    def shifted(offset: tuple[int, ...]) -> jax.Array:
        return padded[:, *map(slice, offset, places + offset, options["window_strides"], strict=True)]

    patches = jnp.concatenate([shifted(offset) for offset in np.ndindex(window)], -1)
    filters = kernel.reshape(patches.shape[-1], kernel.shape[-1])
    arithmetic = {name: options[name] for name in ("precision", "preferred_element_type")}
    product = jnp.dot(patches.reshape(-1, len(filters)), filters, **arithmetic)
    return product.reshape(*patches.shape[:-1], kernel.shape[-1])
