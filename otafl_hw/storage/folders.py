"""The files of a run's or a study's folder, written so that it can resume after a kill. Light to import."""

import itertools
import json
import math
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from otafl_hw.storage import records
from otafl_hw.storage.reading import read_yaml, validate
from phy.errors import InputError

FORMAT_VERSION = 2
RUNS = Path("runs")
CONFIG = "config.yaml"
MANIFEST = "manifest.json"
METRICS = "metrics.jsonl"
TIMING = "timing.jsonl"
CHECKPOINT = "checkpoint.safetensors"
BASE = "base.safetensors"
"""The file of the model's frozen parameters, which is written once."""
RECORDINGS = "recordings"
CLIENTS = "clients"
TENSORBOARD = "tensorboard"
DIAGNOSTICS = "diagnostics.json"
REPORT = "report.html"
MEASUREMENT = "link.json"
STUDY = "study.json"
STUDY_RUNS = "runs"
"""The subfolder of a study that holds a folder for each of its runs."""
FAILURES = "failures.json"
COMPARISON = "comparison.json"
LOCK = ".lock"
PARTIAL = ".partial"
FALSE_START = "false-start-"
"""A false start is a run that stopped before its first round ended. Its files move to a subfolder of this prefix."""
_OF_A_START = (CONFIG, BASE, RECORDINGS, CLIENTS, TENSORBOARD, DIAGNOSTICS, REPORT, METRICS, TIMING, MANIFEST)
_RECORDS: dict[str, type[records.Stored]] = {MANIFEST: records.Manifest, STUDY: records.StudyRecord}


def json_ready(value: Any) -> Any:
    """Convert arrays and tuples in `value` to JSON's types. JSON has no NaN or infinity, so they become None."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): json_ready(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_ready(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested mappings to one dict with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def staging_path(path: Path) -> Path:
    """The hidden path at which a file or folder is written, before it is renamed to `path`."""
    return path.with_name(f".{path.name}{PARTIAL}")


def replace(path: Path, content: str | bytes) -> None:
    """Write a file atomically: even after a crash, it holds all of its old content or all of the new."""
    partial = staging_path(path)
    with partial.open("wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def write_json(path: Path, value: Any) -> None:
    replace(path, json.dumps(json_ready(value), indent=1) + "\n")


def read_json(path: Path, *required: str) -> dict[str, Any]:
    """Read one of our JSON files, and check its format version and entries. required: keys that it must have."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged or unreadable: {error}") from error
    if not isinstance(value, dict) or not value.keys() >= set(required):
        raise InputError(f"{path} is damaged, or was not written by otafl")
    if (version := value.get("format_version", 1)) not in range(1, FORMAT_VERSION + 1):
        raise InputError(f"{path} has format {version!r:.20}; this otafl reads 1 to {FORMAT_VERSION}")
    if record := _RECORDS.get(path.name):
        validate(record, value, f"the damaged {path}")
    return value


def read_manifest(folder: Path) -> dict[str, Any]:
    """A run's manifest, validated. Raises InputError if the folder holds no run."""
    if not (folder / MANIFEST).is_file():
        raise InputError(f"{folder} holds no run: it has no {MANIFEST}")
    return read_json(folder / MANIFEST)


def read_measurement(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The figures of a study's link measurement, and its config. An older one has that only as YAML, which is slow."""
    figures = read_json(folder / MEASUREMENT, "client_gains")
    return figures, figures.pop("config", None) or read_yaml(folder / CONFIG)


def stored_config(folder: Path) -> Path:
    """The path of the config in a run's folder. Raises InputError if it is missing."""
    if not (folder / CONFIG).is_file():
        raise InputError(f"{folder} has no {CONFIG} to resume from; name the run's CONFIG as well")
    return folder / CONFIG


def append(path: Path, record: dict[str, Any]) -> None:
    """Append a record to a JSON Lines file, and flush it to disk."""
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(json_ready(record)) + "\n")
        file.flush()
        os.fsync(file.fileno())


def read_rounds(path: Path) -> list[dict[str, Any]]:
    """Read a JSON Lines file that has one record for each round. A last line that a kill cut short is left out."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    records = []
    for number, line in enumerate((line for line in lines if line.strip()), 1):
        try:
            records.append(json.loads(line))
            if records[-1]["round"] != number:
                raise ValueError(f"it is for round {records[-1]['round']}")
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise InputError(f"{path} is damaged at record {number}: {error}") from error
    return records


def keep_rounds(path: Path, records: list[dict[str, Any]], count: int) -> None:
    """Rewrite a file of rounds with only the first `count` records, which the checkpoint covers."""
    if len(records) < count:
        raise InputError(f"{path} is damaged: it has {len(records)} rounds, and the checkpoint {count}")
    if path.exists():
        replace(path, "".join(json.dumps(record) + "\n" for record in records[:count]))


def is_unused(folder: Path) -> bool:
    """Whether a folder is absent or empty, apart from its lock, partial files, edge clients and false starts."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, not a folder")
    names = [path.name for path in folder.iterdir()] if folder.exists() else []
    return all(
        name in (LOCK, CLIENTS)
        or name.startswith(FALSE_START)
        or (name.startswith(".") and name.endswith(PARTIAL))
        for name in names
    )


def is_false_start(folder: Path) -> bool:
    """Whether the folder holds a run that stopped before its first round ended, and so has no result."""
    try:
        has_result = read_manifest(folder)["status"] == "finished" or read_rounds(folder / METRICS)
    except InputError:
        return False
    return not (has_result or (folder / CHECKPOINT).exists())


def set_aside(folder: Path) -> Path:
    """Move a false start's files into a new subfolder, and return it. The manifest goes last, in case of a kill."""
    places = (folder / f"{FALSE_START}{number}" for number in itertools.count(1))
    (aside := next(place for place in places if not place.exists())).mkdir()
    for path in (folder / name for name in _OF_A_START):
        if path.exists():
            path.rename(aside / path.name)
    return aside


def file_name(text: str) -> str:
    """A safe file name of up to 60 characters, made from any text."""
    return re.sub(r"[^A-Za-z0-9_]+", "-", text)[:60].strip("-") or "run"


def new_folder(name: str) -> Path:
    """Create a new folder under ./runs, named after `name` and the time."""
    stem = f"{file_name(name)}-{time.strftime('%Y%m%d-%H%M%S')}"
    folders = (RUNS / (stem if n == 1 else f"{stem}-{n}") for n in itertools.count(1))
    while True:
        folder = next(folders)
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError as error:
            raise InputError(f"cannot create {folder}: {error.strerror}; choose one with --out") from error
        return folder


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Create `folder` if need be, and hold its lock. The system frees the lock of a killed process."""
    lock = FileLock(folder / LOCK, timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(f"another process is writing to {folder}") from None
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from error
    try:
        yield
    finally:
        lock.release()


@contextmanager
def claimed(folder: Path | None, name: str) -> Iterator[Path]:
    """Lock `folder` for writing, or a new one named after `name`. Folders created here are removed if left unused."""
    wanted = folder or RUNS
    made = [path for path in (wanted, *wanted.parents) if not path.exists()]
    if folder is None:
        made.insert(0, folder := new_folder(name))
    with sole_writer(folder):
        try:
            yield folder
        finally:
            if made and is_unused(folder):
                with suppress(OSError):
                    (folder / LOCK).unlink()
                    for path in made:
                        path.rmdir()
