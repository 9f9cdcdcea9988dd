"""`ota.run`: train over a link, and keep the record."""

import platform
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from threadpoolctl import threadpool_limits

from fl.errors import Diverged
from fl.server import Federation, Task
from otafl_hw.config.load import dump_config, load_config
from otafl_hw.config.schema import Config
from otafl_hw.links import check_device, open_link
from otafl_hw.runs.checkpoint import Checkpoint
from otafl_hw.runs.record import Run, load_run, shown
from otafl_hw.storage import folders as files
from otafl_hw.tasks import as_input_errors, build_task, describe_task
from phy.errors import InputError, LinkError
from phy.streams import stream

PACKAGES = ("otafl-hw", "torch", "numpy", "scipy", "sionna-no-rt")
OBJECT = "python:object"
"""In a run's config, stands for a part that was handed over in Python."""
PART_KEYS = {
    "model": "model.name",
    "data": "data.name",
    "scheduler": "training.scheduler",
    "scheme": "uplink.scheme",
    "channel": "channel.model",
}
MAY_CHANGE = ("training.rounds", "name", "data.dir")
"""What a resumed run may change. The data may move, since its labels are checked."""


def run(
    config: Config | str | Path = "demo",
    out: str | Path | None = None,
    *,
    model: torch.nn.Module | None = None,
    data: tuple[Any, Any] | None = None,
    scheduler: Any = None,
    scheme: Any = None,
    channel: Any = None,
    resume: bool = False,
    progress: bool = False,
    report: bool = True,
) -> Run:
    """Train, and return the record. A run that diverges is returned too, with that status.

    out: a new or empty folder; by default a new one under ./runs. With `resume`, a run there is continued.
    model, data, scheduler, scheme, channel: objects to use in place of those that the config names.
    `model` is copied and left as it is. data: (train, test), each a data set or (inputs, targets).
    """
    given = {"model": model, "data": data, "scheduler": scheduler, "scheme": scheme, "channel": channel}
    config = _marked(load_config(config), **given)
    manifest: dict[str, Any] = {
        "format_version": files.FORMAT_VERSION,
        "status": "running",
        "reason": None,
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": {"python": platform.python_version()} | {name: version(name) for name in PACKAGES},
        "threads": torch.get_num_threads(),
        "config": config.model_dump(mode="json"),
        "objects": {
            PART_KEYS[name]: type(part).__qualname__ for name, part in given.items() if part is not None
        },
    }
    if resume and out is None:
        raise InputError("resume needs `out`, the folder of the run to continue")
    folder = None if out is None else Path(out).expanduser()
    if folder:
        _earlier_run(folder, manifest, resume)
    check_device(config)
    task = build_task(config, model, data, scheduler)
    manifest["task"] = describe_task(config, task)

    with ExitStack() as stack:
        folder = stack.enter_context(files.claimed(folder, config.name))
        earlier = _earlier_run(folder, manifest, resume)
        if not _is_over(earlier, manifest):
            manifest |= {key: earlier[key] for key in ("started", "threads") if key in earlier}
            stack.enter_context(thread_count(manifest["threads"]))
            recordings = folder / "recordings" if config.record else None
            with open_link(
                config, record_dir=recordings, scheme=scheme, channel=channel, size=task.learner.payload.size
            ) as link:
                error = _Training(config, folder, manifest, task, link).complete(progress)
        else:
            error = None
        result = load_run(folder)
        if report:
            from otafl_hw.reports.single import write_run_report

            write_run_report(result)
    if error:
        raise error
    return result


@contextmanager
def thread_count(threads: int) -> Iterator[None]:
    """Sums are split by thread, so their last bits depend on the count."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with threadpool_limits(threads):
            yield
    finally:
        torch.set_num_threads(before)


@dataclass(frozen=True)
class _Training:
    config: Config
    folder: Path
    manifest: dict[str, Any]
    task: Task
    link: Any

    def complete(self, progress: bool) -> LinkError | None:
        """Play the rounds that are left. A link's failure is returned, so that the run gets its report."""
        done = self._restore()
        try:
            self._set_status("running")
            files.replace(self.folder / files.CONFIG, dump_config(self.config))
            with as_input_errors():
                self._play(done, progress)
        except Diverged as error:
            self._set_status("diverged", str(error))
        except LinkError as error:
            self._set_status("failed", str(error))
            return LinkError(f"{error}\nThe run in {self.folder} can be continued with --resume.")
        except KeyboardInterrupt:
            self._set_status("interrupted")
            if progress:
                Console(stderr=True).out(f"The run in {self.folder} can be continued with --resume.")
            raise
        except Exception as error:
            self._set_status("failed", f"{type(error).__name__}: {error}")
            raise
        else:
            self._set_status("finished")
        return None

    def _restore(self) -> int:
        if not (self.folder / files.CHECKPOINT).exists():
            if len(files.read_rounds(self.folder / files.METRICS)) > 1:
                raise InputError(f"cannot resume: {self.folder / files.CHECKPOINT} is missing")
            done = 0
        else:
            checkpoint = Checkpoint.load(self.folder)
            self.task.learner.model.load_state_dict(checkpoint.model)
            self.link.load_state_dict(checkpoint.link)
            done = checkpoint.round
        for name in (files.METRICS, files.TIMING):
            files.keep_rounds(self.folder / name, done)
        return done

    def _set_status(self, status: str, reason: str | None = None) -> None:
        if status != "running" and (diagnostics := self.link.diagnostics()):
            files.write_json(self.folder / files.DIAGNOSTICS, diagnostics)
        facts = {"status": status, "reason": reason, "link": self.link.describe()}
        files.write_json(self.folder / files.MANIFEST, self.manifest | facts)

    def _play(self, done: int, progress: bool) -> None:
        settings = self.config.training
        federation = Federation(self.task, settings, lambda *key: stream(self.config.seed, *key))
        columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
        text = TextColumn("{task.fields[accuracy]}  {task.fields[nmse]}")
        console = Console(stderr=True)
        if progress:
            facts = self.manifest["task"]
            console.out(
                f"{facts['data']}; {self.config.network.clients} clients, "
                f"{facts['parameters']:,} parameters, backend {self.config.backend}",
                highlight=False,
            )
        with Progress("Round", *columns, text, console=console, disable=not progress) as bar:
            job = bar.add_task("", total=settings.rounds, completed=done, accuracy="", nmse="")
            for number in range(done + 1, settings.rounds + 1):
                start = time.perf_counter()
                record = federation.play(number, self.link)
                timing = {"round": number, "wall_s": time.perf_counter() - start}
                files.append(self.folder / files.METRICS, record)
                files.append(self.folder / files.TIMING, timing)
                state = self.task.learner.model.state_dict()
                Checkpoint(number, state, self.link.state_dict()).save(self.folder)
                if record["test_accuracy"] is not None:
                    bar.update(job, accuracy=f"accuracy {record['test_accuracy']:.1%}")
                nmse = shown(record, "uplink_nmse_db")
                bar.update(job, advance=1, nmse="error-free" if nmse is None else f"NMSE {nmse:.1f} dB")


def _marked(config: Config, **objects: Any) -> Config:
    """Name no built-in part where an object replaced it, or config.yaml would describe another run."""
    marks = {PART_KEYS[name]: OBJECT for name, part in objects.items() if part is not None}
    named = files.flatten(config.model_dump())
    for name, key in PART_KEYS.items():
        if named[key] == OBJECT and key not in marks:
            raise InputError(f"{key}: this run was given a Python object; pass it to ota.run as `{name}=`")
    return load_config(config, marks) if marks else config


def _earlier_run(folder: Path, manifest: dict[str, Any], resume: bool) -> dict[str, Any]:
    """The manifest of the run that `manifest` continues; empty if the folder is unused."""
    if files.is_unused(folder):
        return {}
    if not resume:
        raise InputError(f"{folder} is not empty; choose another folder, or continue its run with --resume")
    earlier = files.read_manifest(folder)
    sections = [key for key in ("config", "task") if key in manifest]
    old, new = (files.flatten({key: each.get(key) for key in sections}) for each in (earlier, manifest))
    changes = [
        f"  {key.removeprefix('config.')} was {old.get(key)!r:.80}, and is now {new.get(key)!r:.80}"
        for key in old | new
        if old.get(key) != new.get(key) and key.removeprefix("config.") not in MAY_CHANGE
    ]
    if new["config.training.rounds"] < (rounds := old.get("config.training.rounds", 0)):
        changes.append(f"  training.rounds was {rounds}, and may only grow")
    if changes:
        raise InputError("\n".join([f"cannot resume {folder} as a different experiment:", *changes]))
    return earlier


def _is_over(earlier: dict[str, Any], manifest: dict[str, Any]) -> bool:
    if earlier.get("status") == "finished":
        return earlier["config"]["training"]["rounds"] == manifest["config"]["training"]["rounds"]
    return earlier.get("status") == "diverged"
