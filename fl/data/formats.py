"""Readers of the publishers' files: IDX for the MNIST family, and CIFAR-10's binary and Python batches."""

import gzip
import hashlib
import io
import math
import pickle
import struct
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any

import numpy as np

from fl.errors import TaskError

MAX_BYTES = 2**30
CLASSES = 10
CIFAR_BATCHES = (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch")
Labelled = tuple[np.ndarray, np.ndarray]


@contextmanager
def _reading(name: object) -> Iterator[None]:
    try:
        yield
    except TaskError:
        raise
    except (OSError, EOFError, ValueError, zlib.error, struct.error, tarfile.TarError) as error:
        raise TaskError(f"{name} is damaged or unreadable: {error}") from error


def _content(file: IO[bytes] | gzip.GzipFile) -> bytes:
    content = bytearray()
    while block := file.read(2**22):
        content += block
        if len(content) > MAX_BYTES:
            raise ValueError(f"it holds more than {MAX_BYTES} bytes")
    return bytes(content)


def _check_labels(labels: np.ndarray) -> None:
    if not labels.size or labels.min() < 0 or labels.max() >= CLASSES:
        raise ValueError(f"it must hold labels from 0 to {CLASSES - 1}")


def read_idx(path: Path, item_shape: tuple[int, ...], published: tuple[int, str]) -> np.ndarray:
    """Read an IDX file, gzipped or not, as uint8 [items, *item_shape].

    published: the item count and the start of the SHA-256. A file with that count must have that checksum.
    """
    with _reading(path):
        with path.open("rb") as file:
            # Browsers unpack a download and keep its name, so the name does not tell.
            packed = file.peek(2)[:2] == b"\x1f\x8b"
            content = _content(gzip.GzipFile(fileobj=file) if packed else file)
        magic, count, *shape = struct.unpack_from(f">{2 + len(item_shape)}I", content)
        if magic != 0x801 + len(item_shape) or tuple(shape) != item_shape:
            raise ValueError("its IDX header is wrong")
        values = np.frombuffer(content, np.uint8, offset=8 + 4 * len(item_shape))
        if len(values) != count * math.prod(item_shape):
            raise ValueError(f"its header announces {count} items, but {len(values)} bytes follow")
        if count == published[0] and not hashlib.sha256(content).hexdigest().startswith(published[1]):
            raise ValueError("its checksum is not the published one; is it from another data set?")
        if not item_shape:
            _check_labels(values)
        return values.reshape(count, *item_shape)


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] != "numpy" or name not in ("_reconstruct", "ndarray", "dtype"):
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is no array")
        return np.empty(0).__reduce__()[0] if name == "_reconstruct" else getattr(np, name)


def _cifar_batch(content: bytes, binary: bool) -> Labelled:
    if binary:
        if len(content) % 3073:
            raise ValueError("its length is no multiple of 3,073 bytes")
        records = np.frombuffer(content, np.uint8).reshape(-1, 3073)
        images, labels = records[:, 1:], records[:, 0]
    else:
        try:
            batch = _ArraysOnly(io.BytesIO(content), encoding="latin1").load()
            images, labels = np.asarray(batch["data"], np.uint8), np.asarray(batch["labels"], np.int64)
        except Exception as error:  # a broken pickle can raise anything
            raise ValueError(f"it is no CIFAR-10 batch: {error}") from error
    _check_labels(labels)
    return images.reshape(len(labels), 3, 32, 32), labels


def read_cifar(path: Path) -> Labelled:
    """Read one CIFAR-10 batch, binary or pickled, as images [items, 3, 32, 32] and labels."""
    with _reading(path), path.open("rb") as file:
        return _cifar_batch(_content(file), binary=path.suffix == ".bin")


def read_cifar_archive(path: Path) -> list[Labelled]:
    """Read all batches of a CIFAR-10 archive, in the order of CIFAR_BATCHES."""
    batches = {}
    with _reading(path), gzip.open(path) as unpacked, tarfile.open(fileobj=unpacked, mode="r|") as archive:
        for member in archive:
            name = PurePosixPath(member.name)
            if name.stem in CIFAR_BATCHES and member.isfile() and (file := archive.extractfile(member)):
                batches[name.stem] = _cifar_batch(_content(file), binary=name.suffix == ".bin")
        _content(unpacked)  # gzip checks its CRC at the very end
        if missing := [name for name in CIFAR_BATCHES if name not in batches]:
            raise ValueError(f"it lacks {', '.join(missing)}")
    return [batches[name] for name in CIFAR_BATCHES]
