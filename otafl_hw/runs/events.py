"""Writes each round's metrics as events for TensorBoard."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from otafl_hw.config.schema import Config
from otafl_hw.runs import figures
from otafl_hw.storage.folders import TENSORBOARD

_SUFFIX = ".otafl"
"""Marks the TensorBoard event files that a run wrote itself."""


@contextmanager
def written_events(
    config: Config, folder: Path, earlier: Sequence[Mapping[str, Any]]
) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Open a TensorBoard log if the config asks for one, and yield the function to call with each round's record.

    The `earlier` rounds are written anew, since a kill may have come between a checkpoint and its events.
    """
    if not config.tensorboard:
        yield lambda record: None
        return
    from torch.utils.tensorboard import SummaryWriter

    def write(record: Mapping[str, Any]) -> None:
        for name, value in figures.numbers(record).items():
            if value is not None and name != "round":
                writer.add_scalar(name, value, record["round"])
        writer.flush()

    for path in (folder / TENSORBOARD).glob(f"*{_SUFFIX}"):
        path.write_bytes(b"")  # a TensorBoard that is watching would stall if the file went
    # With purge_step, it forgets what it has read.
    with SummaryWriter(str(folder.absolute() / TENSORBOARD), purge_step=1, filename_suffix=_SUFFIX) as writer:
        for record in earlier:
            write(record)
        yield write
