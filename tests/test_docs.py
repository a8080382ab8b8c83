"""The manual runs, names everything, and describes the layout truly."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

from docs import make_reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
LAYERS = [
    "__main__",
    "drivers",
    "storage",
    "batches",
    "plot",
    "theory",
    "solvers",
    "tracing",
    "problems",
    "optimizers",
    "prox",
    "schedules",
    "_tree",
    "_checks",
    "_user_code",
    "_internals",
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.slow
def test_snippets_run_and_links_resolve(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text("utf-8"), {"__name__": "__main__"}
    for snippet in re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        exec(compile(snippet, page.name, "exec"), namespace)
    plt.close("all")
    links = re.findall(r"\]\((?!http)([\w./-]+)(?:#[\w-]+)?\)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_reference_is_that_of_the_docstrings():
    assert make_reference.PAGE.read_text("utf-8") == make_reference.reference(), "run docs/make_reference.py"


def test_no_modules_import_each_other_in_a_circle():
    paths = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in (ROOT / "jaxgd").rglob("*.py")}
    imports = {name: set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            for alias in node.names if isinstance(node, ast.ImportFrom) else ():
                candidates = f"{node.module}.{alias.name}", f"{node.module}.{alias.name}.__init__", node.module
                imports[name].add(next((x for x in candidates if x in paths), f"{node.module}.__init__"))
    assert set(graphlib.TopologicalSorter(imports).static_order()) >= set(paths)


def test_imports_point_down():
    upward = []
    for path in (ROOT / "jaxgd").rglob("*.py"):
        own = path.relative_to(ROOT / "jaxgd").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if own in LAYERS and isinstance(node, ast.ImportFrom) and node.module.startswith("jaxgd"):
                layers = node.module.split(".")[1:2] or [alias.name for alias in node.names]
                upward += [(path.name, layer) for layer in layers if LAYERS.index(layer) < LAYERS.index(own)]
    assert upward == []


def test_import_leaves_the_heavy_libraries_alone():
    code = "import sys, jaxgd; print(sorted({'matplotlib', 'pandas', 'orbax', 'tqdm', 'sklearn'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).strip() == "[]"
