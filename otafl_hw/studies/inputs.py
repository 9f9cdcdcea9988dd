"""The user's files that a study depends on: fingerprinted for resuming, and carried to remote workers."""

import hashlib
import importlib
import json
import re
import shutil
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from distributed import Worker, WorkerPlugin, get_worker

from fl.data import datasets
from otafl_hw import plugins
from otafl_hw.config.schema import Config
from otafl_hw.storage.folders import flatten
from otafl_hw.studies.jobs import Job, Outcome, perform_apart
from phy.errors import InputError

OURS = ("otafl_hw", "phy", "fl", "sim_backend", "testbed_configs")
FILE_SECTIONS = ("network", "channel")


def _named_modules(config: Config) -> list[Path]:
    paths = []
    for key, value in flatten(config.model_dump(exclude={"name"})).items():
        if isinstance(value, str) and re.fullmatch(r"[\w.]+:[^\W\d][\w.]*", value):
            # An option may only look like `module:name`. The real ones have been loaded by now.
            with suppress(InputError):
                plugins.find(key, value)
                if file := getattr(sys.modules[value.partition(":")[0]], "__file__", None):
                    paths.append(Path(file))
    return paths


def _named_files(config: Config) -> list[Path]:
    return [path for section in FILE_SECTIONS if (path := getattr(config, section).file)]


def fingerprinter(trains: bool) -> Callable[[Config], str]:
    """Returns a function that hashes a config, less its seed, with the data, files and modules that it names."""

    @cache
    def content(path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def fingerprint(config: Config) -> str:
        settings = flatten(config.model_dump(mode="json", exclude={"name", "seed"}))
        del settings["data.dir"]
        paths = _named_files(config) + _named_modules(config)
        if trains and _reads_files(config):
            paths += datasets.locate(config.data.name, config.data.dir)
        elif trains and config.data.dir:
            settings["data.dir"] = str(config.data.dir)
        contents = [content(path) for path in paths if path.is_file()]
        return hashlib.sha256(json.dumps([settings, contents], sort_keys=True).encode()).hexdigest()

    return fingerprint


def _local_modules() -> dict[str, Path]:
    """The loaded modules that come from the working folder."""
    found = {}
    for name, module in list(sys.modules.items()):
        stem, file = Path.cwd().joinpath(*name.split(".")), getattr(module, "__dict__", {}).get("__file__")
        if name.partition(".")[0] not in OURS and file in (f"{stem}.py", str(stem / "__init__.py")):
            found[name] = Path(file)
    return found


def _slot(*names: object) -> str:
    return hashlib.sha256(repr(names).encode()).hexdigest()[:16]


class WorkerFiles(WorkerPlugin):
    """Puts the study's modules, data sets and channel files on each worker, late comers included."""

    def __init__(self, name: str, configs: Iterable[Config], trains: bool) -> None:
        self.name = name
        paths: dict[str, Path] = {}
        data_sets, has_modules = set(), False
        for config in configs:
            paths |= {f"{_slot(path)}/{path.name}": path for path in _named_files(config) if path.is_file()}
            has_modules = has_modules or bool(_named_modules(config))
            if trains and _reads_files(config):
                data_sets.add((config.data.name, config.data.dir))
        for data_set in data_sets:
            paths |= {f"{_slot(*data_set)}/{path.name}": path for path in datasets.locate(*data_set)}
        modules = _local_modules() if has_modules else {}
        paths |= {f"modules/{path.relative_to(Path.cwd()).as_posix()}": path for path in modules.values()}
        self._modules = list(modules)
        self._contents = {place: path.read_bytes() for place, path in paths.items()}

    def setup(self, worker: Worker) -> None:
        root = Path(worker.local_directory, self.name)
        for place, content in self._contents.items():
            (root / place).parent.mkdir(parents=True, exist_ok=True)
            (root / place).write_bytes(content)
        self._contents = {}
        sys.path.insert(0, str(root / "modules"))
        for name in self._modules:  # an earlier study may have left an older version
            sys.modules.pop(name, None)
            sys.modules.pop(name.partition(".")[0], None)
        importlib.invalidate_caches()

    def teardown(self, worker: Worker) -> None:
        root = Path(worker.local_directory, self.name)
        sys.path.remove(str(root / "modules"))
        shutil.rmtree(root, ignore_errors=True)


def _reads_files(config: Config) -> bool:
    return config.data.name in datasets.SOURCES and config.data.name != "mnist-5k"


def perform_from_luggage(job: Job, luggage: str) -> Outcome:
    """On a worker: carry out the job on the worker's copies of its files."""
    root, config = Path(get_worker().local_directory, luggage), job.config
    moved = {
        name: section.model_copy(update={"file": root / _slot(section.file) / section.file.name})
        for name in FILE_SECTIONS
        if (section := getattr(config, name)).file
    }
    if _reads_files(config):
        moved["data"] = config.data.model_copy(
            update={"dir": root / _slot(config.data.name, config.data.dir)}
        )
    return perform_apart(replace(job, config=config.model_copy(update=moved)))
