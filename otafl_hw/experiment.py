"""`ota.run` and `otafl link`: carry out one experiment, and write its page."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from otafl_hw.config.conditions import unused_settings
from otafl_hw.config.load import load_config
from otafl_hw.config.schema import Config
from otafl_hw.measure import measure_link
from otafl_hw.runs.record import RunRecord
from otafl_hw.runs.resuming import how_to_resume
from otafl_hw.runs.stopping import sigterm_as_interrupt
from otafl_hw.runs.training import train
from otafl_hw.storage import folders as files
from otafl_hw.validation import check_config
from phy.errors import InputError, LinkError

if TYPE_CHECKING:
    from torch import nn

    from otafl_hw.reports.single import Run


def run(
    config: Config | str | Path = "demo",
    out: str | Path | None = None,
    *,
    model: "nn.Module | None" = None,
    data: tuple[Any, Any] | None = None,
    collate: Callable[[list[Any]], Any] | None = None,
    partition: Any = None,
    loop: Callable[[Any], object] | None = None,
    algorithm: Any = None,
    loss: Callable[[Any, Any], Any] | None = None,
    metrics: Mapping[str, Callable[[Any, Any], Any]] | None = None,
    lr_schedule: Callable[[int], float] | None = None,
    scheduler: Any = None,
    scheme: Any = None,
    downlink: Any = None,
    codecs: Sequence[Any] | None = None,
    channel: Any = None,
    on_round: Callable[[dict[str, Any]], object] | None = None,
    resume: bool = False,
    progress: bool = False,
    report: bool = True,
) -> "Run":
    """Train, and return the record. A run that diverges is returned too, with that status.

    out: a new or empty folder; by default a new one under ./runs. With `resume`, a run there is continued.
    model to channel: objects to use in place of those that the config names; see docs/learning.md. The model,
    the loss and the parts are copied together, and left as they are.
    data: (train, test), each a data set or (inputs, targets); a list in the training set's place has one for each
    client. on_round: gets each round's record, once it is saved.
    """
    given = {
        "model": model,
        "data": data,
        "scheduler": scheduler,
        "scheme": scheme,
        "channel": channel,
        "downlink": downlink,
        "codecs": codecs,
        "collate": collate,
        "partition": partition,
        "algorithm": algorithm,
        "loss": loss,
        "metrics": metrics,
        "lr_schedule": lr_schedule,
        "loop": loop,
    }
    with sigterm_as_interrupt():
        record = train(
            load_config(config),
            None if out is None else Path(out).expanduser(),
            {role: part for role, part in given.items() if part is not None},
            resume=resume,
            progress=progress,
            on_round=on_round,
            at_end=_write_report if report else None,
        )
    if record.status == "failed":
        raise LinkError(f"{record.manifest['reason']}\n{how_to_resume(record.folder)}")

    from otafl_hw.reports.single import Run  # matplotlib loads only once the run has ended

    return Run(**vars(record))


def _write_report(result: RunRecord) -> None:
    from otafl_hw.reports.single import write_run_report

    write_run_report(result)


def measure_into(config: Config, trials: int, out: Path | None, page: bool) -> dict[str, Any]:
    """Measure the link for `otafl link`, and save the figures and the page in `out`.

    page: write the page even without `out`, in a new folder.
    """
    if out and not files.is_unused(out):
        raise InputError(f"{out} is not empty; choose another with --out")
    if config.backend != "replay":
        check_config(config, "link")
    if config.record and config.backend != "replay":
        with files.claimed(out, f"link-{config.name}") as out:
            try:
                figures = measure_link(config, trials, record_dir=out / files.RECORDINGS)
            except InputError:
                if config.backend != "usrp":  # or it would block the corrected command
                    shutil.rmtree(out / files.RECORDINGS, ignore_errors=True)
                raise
    else:
        figures = measure_link(config, trials)
    figures["unused"] = unused_settings(config, trains=False)
    if out or page:
        from otafl_hw.reports.link import write_link_page

        out = out or files.new_folder(f"link-{config.name}")
        out.mkdir(parents=True, exist_ok=True)
        files.write_json(out / files.MEASUREMENT, {"format_version": files.FORMAT_VERSION} | figures)
        figures["page"] = str(write_link_page(out / "link.html", config, figures))
    return figures
