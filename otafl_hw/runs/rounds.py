"""Plays a run's rounds, and saves the metrics and a checkpoint after each."""

import inspect
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Console
from torch import Tensor

from fl import state
from fl.errors import Diverged
from fl.limits import StoppingRule
from fl.seeding import seeded
from fl.server import GlobalModel
from fl.task import Task
from otafl_hw.build.parts import as_input_errors
from otafl_hw.config.load import dump_config
from otafl_hw.config.schema import Config
from otafl_hw.round.link import Link, is_of_codec
from otafl_hw.round.loop import Round, play
from otafl_hw.runs import resuming
from otafl_hw.runs.checkpoint import Checkpoint, load_base, save_base
from otafl_hw.runs.events import written_events
from otafl_hw.runs.live_view import LiveView
from otafl_hw.runs.record import read_run
from otafl_hw.storage import folders as files
from phy.errors import InputError, LinkError


@dataclass(frozen=True)
class Rounds:
    """The rounds of one training run, whose task is built and whose link is open. `complete` plays them."""

    config: Config
    folder: Path
    manifest: dict[str, Any]
    task: Task
    link: Link
    model: GlobalModel
    on_round: Callable[[dict[str, Any]], object] | None

    def complete(self, earlier: dict[str, Any], progress: bool) -> None:
        """Play the rounds that are left. A link's failure only sets the status, so that the run gets its report."""
        metrics = read_run(self.folder).metrics if earlier else []
        done = self._restore(metrics)
        limits = StoppingRule(self.config.training.until, metrics[:done])
        self.manifest.update(resuming.continued(earlier, self.manifest, done))
        cut_short = earlier.get("status", "finished") != "finished"
        if cut_short and self.link.conceals and self.config.backend == "usrp":  # its noise is not drawn again
            self.link.forfeit_round()
            self._save(done)
        try:
            self._set_status("running")
            files.replace(self.folder / files.CONFIG, dump_config(self.config))
            save_base(self.folder, self.task.learner.base())
            with as_input_errors():
                self._play(metrics[:done], limits, progress)
        except Diverged as error:
            self._set_status("diverged", str(error))
        except LinkError as error:
            self._set_status("failed", str(error))
        except KeyboardInterrupt:
            self._set_status("interrupted")
            if progress:
                Console(stderr=True).out(f"The run in {self.folder} can be continued with --resume.")
            raise
        except Exception as error:
            self._set_status("failed", f"{type(error).__name__}: {error}")
            raise
        else:
            self._set_status("finished", limits.reason)

    def _restore(self, metrics: list[dict[str, Any]]) -> int:
        """Load the checkpoint, if there is one, and drop later records. Returns the number of rounds that it covers."""
        if not (self.folder / files.CHECKPOINT).exists():
            if len(metrics) > 1:
                raise InputError(f"cannot resume: {self.folder / files.CHECKPOINT} is missing")
            done = 0
        else:
            checkpoint = Checkpoint.load(self.folder)
            with as_input_errors():
                self.task.learner.load_state_dict(load_base(self.folder) | checkpoint.model)
            self.link.load_state_dict(checkpoint.link)
            states, memory = state.unpack(checkpoint.server), self.link.shared.clients.memory
            self.model.restore(states)
            memory.restore(memory.states | states, range(len(self.model.sizes)))
            done = checkpoint.round
        timing = files.read_rounds(self.folder / files.TIMING)
        for name, records in ((files.METRICS, metrics), (files.TIMING, timing)):
            files.keep_rounds(self.folder / name, records, done)
        return done

    def _save(self, done: int) -> None:
        at_clients = self.link.shared.clients.memory.states
        states = self.model.states() | {key: each for key, each in at_clients.items() if not is_of_codec(key)}
        checkpoint = Checkpoint(
            done, self.task.learner.state_dict(), self.link.state_dict(), state.pack(states)
        )
        checkpoint.save(self.folder)

    def _set_status(self, status: str, reason: str | None = None) -> None:
        if status != "running" and (diagnostics := self.link.diagnostics()):
            files.write_json(self.folder / files.DIAGNOSTICS, diagnostics)
        facts = {"status": status, "reason": reason, "link": self.link.describe()}
        files.write_json(self.folder / files.MANIFEST, self.manifest | facts)

    def _play(self, earlier: list[dict[str, Any]], limits: StoppingRule, progress: bool) -> None:
        settings, done = self.config.training, len(earlier)
        record = earlier[-1] if earlier else None
        watch = resuming.UnsavedStateCheck(self._parts())
        with (
            written_events(self.config, self.folder, earlier) as write_events,
            LiveView(self.manifest, done, self.link) if progress else nullcontext() as view,
        ):
            for number in range(done + 1, settings.rounds + 1):
                if limits.reason:
                    break
                start = time.perf_counter()
                round = self.link.start_round(number)
                if view:
                    view.begin_round(round.air)
                training = Round(round, self.model, files.json_ready(record))
                self._run_loop(training)
                record = training.finish(limits)
                self.link.end_round()
                if "unkept" not in self.manifest and (changed := watch.changed()):
                    self.manifest["unkept"] = changed
                    self._set_status("running")
                    if progress:
                        print(resuming.explain_unsaved(changed), file=sys.stderr)
                timing = {"round": number, "wall_s": time.perf_counter() - start}
                files.append(self.folder / files.METRICS, record)
                files.append(self.folder / files.TIMING, timing)
                self._save(number)
                write_events(files.json_ready(record))
                if view:
                    view.end_round(round.air, record, timing["wall_s"])
                if self.on_round:
                    self._tell(self.on_round, record)

    def _parts(self) -> dict[str, Any]:
        """The objects that may keep a memory from round to round, by the names that messages give them."""
        policy = self.task.policy
        parts: dict[str, Any] = {"scheduler": policy.scheduler, "algorithm": policy.algorithm}
        if loss := self.task.learner.objective.users_loss:
            parts["loss"] = loss
        loop = policy.loop or play
        if not inspect.isfunction(owner := getattr(loop, "__self__", loop)):
            parts["loop"] = owner
        return parts | self.link.parts.by_role()

    def _run_loop(self, training: Round) -> None:
        if (loop := self.task.policy.loop) is None:
            return play(training)
        with seeded(self.model.streams("loop", training.number, "global"), self.task.learner.device):
            if isinstance(loop(training), Tensor):
                raise InputError(
                    "training.loop: what it returns is not used; assign the model to `round.model`"
                )

    def _tell(self, on_round: Callable[[dict[str, Any]], object], record: dict[str, Any]) -> None:
        """Call `on_round`. A part's method may change that part's state, which is then saved again."""
        try:
            on_round(files.json_ready(record))
        finally:
            if getattr(getattr(on_round, "__self__", None), "state", None):
                self._save(record["round"])
