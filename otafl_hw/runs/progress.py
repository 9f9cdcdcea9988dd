"""Watching a run as it trains: a progress bar in the terminal, and events for TensorBoard."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

from otafl_hw.config.schema import Config
from otafl_hw.runs import figures, notices
from otafl_hw.storage.folders import TENSORBOARD

_SUFFIX = ".otafl"
"""Marks the TensorBoard event files that a run wrote itself."""


@contextmanager
def shown_progress(
    manifest: Mapping[str, Any], done: int, shown: bool
) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Show a run's notices and progress bar, and yield the function to call with each round's record.

    done: the rounds that were played before. shown: False shows nothing.
    """
    if not shown:
        yield lambda record: None
        return
    config, task, console = manifest["config"], manifest["task"], Console(stderr=True, highlight=False)
    console.out(
        f"{task['data']}; {config['network']['clients']} clients, "
        f"{task['parameters']:,} parameters, backend {config['backend']}"
    )
    for line in notices.of_run(manifest, []):
        console.out(line)
    columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}"))
    bar = Progress("Round", *columns, console=console)
    job = bar.add_task("", total=config["training"]["rounds"], completed=done)

    def advance(record: Mapping[str, Any]) -> None:
        accuracy = record["test_accuracy"]
        bar.update(job, advance=1, description=None if accuracy is None else f"accuracy {accuracy:.1%}")
        live.update(Group(bar, Text(", ".join(figures.in_words(record)))))

    try:
        with Live(bar, console=console) as live:
            yield advance
    finally:
        if not (console.is_terminal or console.is_jupyter):  # only there does rich end the last line
            console.line()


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
