"""How much of a minimum rounding may cost before a run warns. Bare functions and linear models are held to the same."""

import numpy as np

from jaxgd.problems.linear.data import USE_X64

MAX_EXCUSED = 1e-4  # of the value: a fit to 10,000 rows is then within a standard error of the minimiser
CANCELLATION = 30  # terms so many times the size of what they add up to have cost over a digit


def too_few_digits(cause: str, dtype: np.dtype) -> str:
    """The warning for variables whose effects the precision cannot tell apart."""
    cure = "Centre the columns before forming their powers or products, or drop that column"
    if dtype == np.float32:
        cure += f", or turn on x64: {USE_X64}"
    return f"{cause}, so their terms cancel, and {dtype} parameters have too few digits for the minimum. {cure}"
