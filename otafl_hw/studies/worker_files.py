"""The user's files that a study depends on, carried to remote workers."""

import hashlib
import importlib
import shutil
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from distributed import Worker, WorkerPlugin, get_worker

from fl.data import datasets
from otafl_hw import identity
from otafl_hw.config.schema import Config
from otafl_hw.plugins import is_plugin
from otafl_hw.sources import OURS
from otafl_hw.studies.jobs import JobResult, StudyJob, perform_apart
from phy.errors import InputError
from sim_backend.channels.scenery import parts_of

FILE_SECTIONS = ("network", "channel")


def named_files(config: Config) -> list[Path]:
    """The network and channel files that a config names."""
    return [path for section in FILE_SECTIONS if (path := getattr(config, section).file)]


def _with_parts(path: Path) -> dict[str, Path]:
    """A file, with its meshes if it is a ray tracer's scene, each by its path from the file's folder."""
    parts = parts_of(path) if path.suffix.lower() == ".xml" else {}
    if outside := [name for name in parts if Path(name).is_absolute() or ".." in Path(name).parts]:
        raise InputError(
            f"{path}: a cluster's workers get only meshes under the scene's folder, not {outside[0]}"
        )
    return parts | {path.name: path}


def _local_modules() -> dict[str, Path]:
    """The loaded modules that come from the working folder."""
    found = {}
    for name, module in list(sys.modules.items()):
        stem, file = Path.cwd().joinpath(*name.split(".")), getattr(module, "__dict__", {}).get("__file__")
        if name.partition(".")[0] not in OURS and file in (f"{stem}.py", str(stem / "__init__.py")):
            found[name] = Path(file)
    return found


def _slot(*names: object) -> str:
    """The name of the worker's subfolder for the copy of one file or data set."""
    return hashlib.sha256(repr(names).encode()).hexdigest()[:16]


class WorkerFiles(WorkerPlugin):
    """A Dask plugin that copies the study's modules, data sets and channel files to each worker, late ones included."""

    def __init__(self, name: str, configs: Iterable[Config], trains: bool) -> None:
        self.name = name
        paths: dict[str, Path] = {}
        data_sets, has_modules = set(), False
        for config in configs:
            for path in filter(Path.is_file, named_files(config)):
                paths |= {f"{_slot(path)}/{name}": part for name, part in _with_parts(path).items()}
            has_modules = has_modules or any(is_plugin(text) for _, text in identity.references(config))
            if trains and config.data.reads_folder:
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


def perform_on_copies(job: StudyJob, plugin: str) -> JobResult:
    """Carry out a job on a remote worker, with its paths changed to the copies that `WorkerFiles` put there."""
    root, config = Path(get_worker().local_directory, plugin), job.config
    moved = {
        name: section.model_copy(update={"file": root / _slot(section.file) / section.file.name})
        for name in FILE_SECTIONS
        if (section := getattr(config, name)).file
    }
    if config.data.reads_folder:
        moved["data"] = config.data.model_copy(
            update={"dir": root / _slot(config.data.name, config.data.dir)}
        )
    return perform_apart(replace(job, config=config.model_copy(update=moved)))
