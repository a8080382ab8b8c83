import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxgd
from tests.drivers.common import bowl


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_result_plot():
    result = jaxgd.minimize(bowl, 2.0, jaxgd.gd(0.01), steps=100)
    ax = result.plot("grad_norm")
    np.testing.assert_array_equal(ax.lines[0].get_data(), [result.history["step"], result.history["grad_norm"]])
    with pytest.raises(ValueError, match="grad_norm"):
        result.plot("loss")


def test_diverged_settings_are_marked_and_do_not_stretch_the_axis():
    runs = jaxgd.sweep(bowl, 2.0, jaxgd.gd, {"learning_rate": [0.001, 0.01, 3.0]}, steps=20)
    curves, scores = runs.plot()
    assert len(curves.lines) == 2
    assert max(curves.get_ylim()[1], scores.get_ylim()[1]) < 2
    assert scores.lines[1].get_xdata().tolist() == [3.0]
    assert scores.get_xlim()[1] > 3


def test_labels_stay_text():
    label = r"_cost in $\nonsense$"
    ax = jaxgd.plot.scores([label, "b"], np.ones((1, 2, 3)), [label])
    ax.figure.canvas.draw()
    assert ax.get_legend().get_texts()[0].get_text() == ax.get_xticklabels()[0].get_text() == label
