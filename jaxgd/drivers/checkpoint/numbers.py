"""Every number of a call, found where it stands: in the arguments, in the fields of nodes, and in the traces.

Each function here gives the parts of a call by name, and each part is a list of (name, value). Saves hold these names.
"""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from jaxgd import _internals
from jaxgd._tree import Node, Tree
from jaxgd._user_code import Fixed, Opaque, is_array, is_ours
from jaxgd.drivers.checkpoint import probes
from jaxgd.drivers.checkpoint.call import Call, Specimen
from jaxgd.drivers.job import Job
from jaxgd.drivers.start import is_function
from jaxgd.drivers.sweep.lanes import Lanes
from jaxgd.drivers.sweep.settings import Space, is_numbers
from jaxgd.problems import Problem
from jaxgd.problems.linear.classifiers import Classifier
from jaxgd.problems.linear.model import LinearModel
from jaxgd.prox import penalty
from jaxgd.storage.names import name_of
from jaxgd.tracing import jaxprs
from jaxgd.tracing.calls import Packed, Trace
from jaxgd.tracing.compile import Compiler

type Parts = dict[str, list[tuple[str, Any]]]

SETTINGS = "enable_x64", "default_prng_impl", "threefry_partitionable"  # of JAX, that change a run's numbers


def in_arguments(call: Call) -> Parts:
    """All that is the same to the bit whenever the run is, under any version of the libraries."""
    options = call.options
    inputs = {
        "data": call.data,
        "report_on": "batch_means" if call.job.observers.has_batch_means else options.report_on,
        "args": options.args,
        "batch_size": options.batch_size,
        "sampling": options.batch_size and options.sampling,
        "tol": options.tol,
        "to_minimum": options.to_minimum,
        "record_every": options.record_every,
        "patience": options.patience,
        "seed": call.seed,
        "earlier": call.earlier and {"steps": call.earlier.steps},
        "folds": call.folds,
        "rungs": call.rungs,
        "problem": call.objective if isinstance(call.objective, Problem) else None,
    }
    parts: Parts = {name: [("", str(_internals.setting(name)))] for name in SETTINGS}
    parts |= {name: list(_leaves(name, value)) for name, value in inputs.items()}
    parts["grid"] = [] if call.space is None else list(_settings(call.space))
    methods = [specimen.lanes.first.method for specimen in call.specimens]
    updates = [method.optimizer and method.optimizer.update for method in methods]  # a rule stands in its `update`
    parts["optimizer"] = [leaf for update in updates for leaf in _leaves("", update)]
    parts["prox"] = [leaf for method in methods for leaf in _leaves("", method.prox)]
    return parts


def in_start(call: Call) -> Parts:
    starts = [{"x0": each.params, "model_state": each.model_state} for each in call.specimens]
    found = (leaf for start in starts for name, tree in start.items() for leaf in _leaves(name, tree))
    return {"x0": [(name, x if x.ndim else x[None]) for name, x in found if is_array(x)]}


def _settings(space: Space) -> Iterator[tuple[str, Any]]:
    """For each name in its order, its values in all the settings."""
    yield "shape", str(space.shape)
    for name in space.settings[0]:
        values = [setting[name] for setting in space.settings]
        if is_numbers(values):
            yield name, np.array(values, float)
        else:
            yield from _leaves(name, [name_of(x) if is_function(x) else x for x in values])


def _leaves(name: str, node: Any) -> Iterator[tuple[str, Any]]:
    """The numbers, strings and arrays in a tree, with static fields too. What a function holds shows in its trace."""
    match node:
        case Opaque() | Fixed():
            yield from _leaves(name, node.value) if not callable(node.value) else ()
        case Partial():
            yield from (leaf for argument in node.args for leaf in _leaves(name, argument))
        case Node():
            yield from (leaf for field, value in _fields(node).items() for leaf in _leaves(field, value))
        case None | bool() | int() | float() | complex() | str():
            yield name, node
        case _ if is_array(node):
            yield name, node
        case Mapping():
            yield from (leaf for key in sorted(node, key=str) for leaf in _leaves(f"{name}[{key!r}]", node[key]))
        case _ if not jax.tree_util.all_leaves([node]):
            for path, child in jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node):
                yield from _leaves(name + jax.tree_util.keystr(path), child)


def _fields(node: Node) -> dict[str, Any]:
    """A field that is None, or a flag at its default, is left out, so that a later release may add one."""
    fields = {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    defaults = {field.name: field.default for field in dataclasses.fields(node)}
    if isinstance(node, LinearModel):
        # Its own fields hold the data, and figures derived from it that another machine may round otherwise.
        own = {field.name for field in dataclasses.fields(Classifier)}
        given = {"l1": 0.0 if node.l1 is None else node.l1, "l2": node.l2, "intercept": node.intercept}
        fields = given | {"loss": node.risk.loss} | {name: x for name, x in fields.items() if name not in own}

    def is_default(name: str, value: Any) -> bool:
        return value is None or (is_ours(type(node)) and type(value) is bool and value is defaults.get(name))

    return {name: value for name, value in fields.items() if not is_default(name, value)}


def traces_of(compiler: Compiler, specimens: list[Specimen]) -> dict[str, list[Trace]]:
    """The calls to the user's code that each part makes."""
    parts: dict[str, list[Trace]] = collections.defaultdict(list)
    for lanes, params, model_state in specimens:
        # The optimizer's factory would show in every part.
        without_factory = Packed(lanes.replace(recipe=None) if isinstance(lanes, Lanes) else lanes)
        for name, use in _USES.items():
            parts[name] += compiler.traces_in(_in_each_lane, without_factory, Partial(use), params, model_state)
        parts["optimizer"] += compiler.traces_in(probes.updates, Packed(lanes), params, np.zeros(1, np.int32))
    return parts


def in_traces(traces: dict[str, list[Trace]]) -> Parts:
    """The literals and the captured arrays of the user's code, in the order in which it uses them."""

    def numbers(trace: Trace) -> list[tuple[str, Any]]:
        return [("captured" if x.ndim else "literal", x) for x in jaxprs.numbers(trace.jaxpr, trace.captured)]

    return {part: [entry for trace in of_part for entry in numbers(trace)] for part, of_part in traces.items()}


def _in_each_lane(lanes: Any, use: Callable[..., Tree], params: Tree, model_state: Tree) -> Tree:
    return lanes.map(use, params, model_state)


def _use_objective(job: Job, params: Tree, model_state: Tree) -> Tree:
    objective = probes.on_some_rows(job, model_state)
    return objective.value_and_grad(params), objective.problem and objective.evaluate(params)


def _use_prox(job: Job, params: Tree, _: Tree) -> Tree:
    return job.method.prox and (job.method.prox(params, 0.5), penalty(job.method.prox, params))


def _use_score(job: Job, params: Tree, model_state: Tree) -> Tree:
    return job.observers.score and job.score(params, model_state)


def _use_record(job: Job, params: Tree, model_state: Tree) -> Tree:
    return job.observers.columns(job.objective.replace(model_state=model_state), params, {}, 0.0, {})


_USES = {"objective": _use_objective, "prox": _use_prox, "score": _use_score, "record": _use_record}
