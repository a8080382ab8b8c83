"""Reference values from plain NumPy in float64 and from exact fractions. Keys "1".."50" count the steps taken."""

import json
from pathlib import Path

CASES = json.loads(Path(__file__).with_name("reference_values.json").read_text())["cases"]


def case(name):
    """The inputs and the expected values of one case."""
    return CASES[name]["inputs"], CASES[name]["expected"]
