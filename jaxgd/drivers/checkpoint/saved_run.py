"""A run as a checkpoint of any format holds it."""

from typing import Any, NamedTuple

from jaxgd._tree import Tree
from jaxgd.drivers.checkpoint.numbers import SETTINGS
from jaxgd.drivers.host.runner import Runner
from jaxgd.drivers.rows import Row
from jaxgd.storage.names import by_name

IN_WORDS = {name: f"setting of jax_{name}" for name in SETTINGS} | {
    "to_minimum": "goal, of fixed steps or of a minimum",
    "earlier": "earlier run",
    "rungs": "pruning (which depends on steps)",
}


class SavedRun(NamedTuple):
    step: int
    every: int
    carries: list[dict[str, Tree]]  # for each family, the fields of its `Carry`, with `stopping` as a dict
    history: Row
    position: dict[str, Any]  # of a sweep: which settings are active, and which rungs lie behind
    needs_scores: bool  # whether the stored scores are not those of this run's `score`
    told: Any = None  # the step of each lane's last row that a callback has had
    batch_steps: tuple[int, ...] = ()
    batch_values: Any = None


class AnotherRunError(Exception):
    """A folder holds another run than the call's."""

    def __init__(self, differing: dict[str, list[str]]) -> None:
        """For each part of the call that differs, what is known of how."""
        said_of = {IN_WORDS.get(part, part): said for part, said in differing.items()}
        causes = [f"{part} ({'; '.join(said)})" if said else part for part, said in said_of.items()]
        if causes[0].startswith("setting of"):  # one of JAX's, which changes all else
            super().__init__(f"was saved under another {causes[0]}")
        else:
            super().__init__(f"belongs to another run, which differs in its {', '.join(causes)}")


def from_tree(tree: dict[str, Tree], differing: dict[str, list[str]], runner: Runner) -> SavedRun:
    """What a save of format 2 or 3 holds, unless the parts in which its run is `differing` matter."""
    run = tree["run"]
    result = tree["result"]
    # A score that has decided nothing may change. The rows that it scored are then left without one.
    decides = runner.options.patience is not None or runner.layout.job.observers.rungs is not None
    needs_scores = not decides and differing.pop("score", None) is not None
    if needs_scores:
        result["history"].pop("score", None)
    if _shapes_of_parameters(run["carries"]) != _shapes_of_parameters(runner.carries()):
        differing["shapes of the parameters"] = []
    if differing:
        raise AnotherRunError(differing)

    carries = [dict(carry._children) for carry in run["carries"]]
    for carry, part in zip(carries, result.get("_families", [result]), strict=True):
        if carry["state"] is None:
            carry["state"] = part["state"]
    history, batch_values = runner.layout.from_result((result["history"], result["batch_values"]))
    saved = SavedRun(run["step"], run["every"], carries, history, run["sweep"], needs_scores, run.get("told"))
    return saved._replace(batch_steps=result["batch_steps"], batch_values=batch_values)


def _shapes_of_parameters(carries: list[Any]) -> list[Any]:
    return [[(name, x.shape) for name, x in by_name(carry.last.report.params).items()] for carry in carries]
