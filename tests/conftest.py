import jax
import matplotlib
import pytest

matplotlib.use("Agg")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
