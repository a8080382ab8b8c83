"""Write reference.md from the docstrings of the public names."""

import inspect
import re
from annotationlib import Format
from pathlib import Path

import jaxgd

PAGE = Path(__file__).with_name("reference.md")
MODULES = jaxgd, jaxgd.prox, jaxgd.schedules, jaxgd.problems, jaxgd.theory, jaxgd.plot
INTRODUCTION = "# Reference\n\nEvery public name, with its docstring. `docs/make_reference.py` writes this page."


def signature(function):
    """Without annotations, and without `self`."""
    parameters = inspect.signature(function, annotation_format=Format.FORWARDREF).parameters.values()
    plain = [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]
    return str(inspect.Signature(plain))


def markdown(docstring):
    """Lists for the Args and Attributes, and code blocks for the examples."""
    paragraphs = []
    for paragraph in docstring.split("\n\n"):
        if re.match(r"(Args|Attributes|Returns|Raises):\n", paragraph):
            entries = re.sub(r"\n {8,}", " ", paragraph.partition("\n")[2])
            paragraph = re.sub(r"(?m)^ {4}(?:([\w*, ]+): )?", lambda m: f"- `{m[1]}`: " if m[1] else "- ", entries)
        elif paragraph.startswith(">>>"):
            paragraph = f"```pycon\n{paragraph}\n```"
        paragraphs.append(paragraph)
    return "\n\n".join(paragraphs)


def members(cls):
    """A list of the documented methods and properties that a class defines."""
    lines = []
    for name, member in vars(cls).items():
        is_public = not name.startswith("_") and (inspect.isfunction(member) or isinstance(member, property))
        if is_public and member.__doc__:
            call = signature(member) if inspect.isfunction(member) else ""
            lines.append(f"- `{name}{call}`: {' '.join(inspect.getdoc(member).split())}")
    return "\n".join(lines)


def entry(name, value):
    title = name if inspect.isclass(value) else name + signature(value)
    parts = [f"### `{title}`", markdown(inspect.cleandoc(value.__doc__))]
    if inspect.isclass(value):
        parts.append(members(value))
    return "\n\n".join(filter(None, parts))


def reference():
    parts = [INTRODUCTION]
    for module in MODULES:
        parts += [f"## `{module.__name__}`", markdown(inspect.getdoc(module))]
        values = {name: getattr(module, name) for name in module.__all__}
        parts += [entry(name, value) for name, value in values.items() if not inspect.ismodule(value)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), "utf-8")
