"""What a user says of saving."""

import dataclasses
import os
from datetime import timedelta

from jaxgd import _checks


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """Where a run saves, how often, and how many saves it keeps. A plain path as `checkpoint=` means the defaults.

    A run also saves when it ends, and when it is interrupted.

    Attributes:
        folder: a local or mounted folder, of this run's own.
        every: a number of steps, at each multiple of which it saves; or a `datetime.timedelta`. By default it saves as
            often as takes under 1% of its time.
        keep: how many of the latest saves stay; None for all. `load(folder, step=)` opens any of them.

    >>> Checkpoint("runs/first", every=timedelta(minutes=10)).keep
    2
    """

    folder: str | os.PathLike[str]
    every: int | timedelta | None = None
    keep: int | None = 2

    def __post_init__(self) -> None:
        if not isinstance(self.folder, str | os.PathLike):
            raise TypeError(
                f"checkpoint must be the path of a folder, or a jaxgd.Checkpoint of one; got {self.folder!r}"
            )
        if not os.fspath(self.folder):
            raise ValueError("checkpoint must be the path of a folder; got an empty one")
        if isinstance(self.every, timedelta) and self.every <= timedelta(0):
            raise ValueError(f"every must be a time above 0, or a number of steps; got {self.every!r}")
        if not isinstance(self.every, timedelta | None):
            object.__setattr__(self, "every", _checks.count("every, unless it is a datetime.timedelta,", self.every, 1))
        if self.keep is not None:
            object.__setattr__(self, "keep", _checks.count("keep", self.keep, 1))

    def __fspath__(self) -> str:
        return os.fspath(self.folder)
