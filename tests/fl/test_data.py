import dataclasses
import gzip
import hashlib
import io
import pickle
import struct
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fl.data import datasets, formats
from fl.data.partitions import partition
from fl.data.reading import as_samples
from fl.errors import TaskError
from fl.settings import Data

RNG = np.random.default_rng(0)
DIGITS, LABELS = RNG.integers(0, 256, (30, 28, 28), np.uint8), np.arange(30, dtype=np.uint8) % 10
PHOTOS = RNG.integers(0, 256, (6, 10, 3072), np.uint8)


def idx(array):
    return struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


def write_digits(folder, suffix="", pack=bytes):
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in zip(datasets.IDX_FILES, (DIGITS, LABELS, DIGITS[:10], LABELS[:10]), strict=True):
        (folder / (name + suffix)).write_bytes(pack(idx(array)))
    return folder


def pixels(samples, name):
    source = datasets.SOURCES[name]
    return ((samples.inputs(torch.arange(len(samples))) * source.deviation + source.mean) * 255).round()


@pytest.mark.parametrize(
    ("place", "suffix", "pack"),
    [("", "", bytes), ("", ".gz", gzip.compress), ("MNIST/raw", "", bytes), ("raw", ".gz", bytes)],
)
def test_idx_layouts_give_the_same_images(tmp_path, place, suffix, pack):
    write_digits(tmp_path / place, suffix, pack)
    train, test = datasets.load("mnist", tmp_path)
    assert np.array_equal(pixels(train, "mnist")[:, 0], DIGITS)
    assert train.targets.tolist() == LABELS.tolist() and len(test) == 10


@pytest.mark.parametrize(
    ("index", "content"),
    [
        (0, b""),
        (0, idx(DIGITS)[:-1]),
        (0, gzip.compress(idx(DIGITS))[:-20]),
        (0, idx(LABELS)),
        (0, b"<html>404</html>" * 9),
        (1, idx(LABELS[:-1])),
        (1, idx(LABELS + 1)),
        (1, idx(np.zeros(60_000, np.uint8))),
        (3, None),
    ],
    ids=range(9),
)
def test_a_damaged_or_missing_file_is_named(tmp_path, index, content):
    path = write_digits(tmp_path) / datasets.IDX_FILES[index]
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(TaskError, match=path.name):
        datasets.load("mnist", tmp_path)


def test_unpacking_stops_at_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "MAX_BYTES", 1000)
    with pytest.raises(TaskError, match="more than 1000 bytes"):
        datasets.load("mnist", write_digits(tmp_path, ".gz", gzip.compress))


def cifar_files(binary):
    for name, images in zip(formats.CIFAR_BATCHES, PHOTOS, strict=True):
        if binary:
            yield f"cifar-10-batches-bin/{name}.bin", np.column_stack([LABELS[:10], images]).tobytes()
        else:
            yield f"cifar-10-batches-py/{name}", pickle.dumps({"data": images, "labels": [*range(10)]}, 3)


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("packed", [True, False])
def test_cifar_layouts_give_the_same_images(tmp_path, binary, packed):
    if packed:
        with tarfile.open(tmp_path / f"cifar-10-{'binary' if binary else 'python'}.tar.gz", "w:gz") as tar:
            for name, content in cifar_files(binary):
                member = tarfile.TarInfo(name)
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    else:
        for name, content in cifar_files(binary):
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(content)
    train, test = datasets.load("cifar10", tmp_path)
    assert np.array_equal(pixels(train, "cifar10"), PHOTOS[:5].reshape(50, 3, 32, 32))
    assert np.array_equal(pixels(test, "cifar10"), PHOTOS[5].reshape(10, 3, 32, 32))
    assert test.targets.tolist() == [*range(10)]


def test_a_cifar_pickle_may_hold_only_arrays(tmp_path):
    (tmp_path / "data_batch_1").write_bytes(pickle.dumps({"data": print}))
    with pytest.raises(TaskError, match=r"data_batch_1.*builtins\.print"):
        datasets.load("cifar10", tmp_path)


def test_a_download_is_checked_and_kept(tmp_path, monkeypatch):
    served = write_digits(tmp_path / "served", ".gz", gzip.compress)
    sums = tuple((path.name, hashlib.md5(path.read_bytes()).hexdigest()) for path in sorted(served.iterdir()))
    monkeypatch.setattr(datasets.pooch, "os_cache", lambda name: tmp_path / name)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=served)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        source = dataclasses.replace(datasets.SOURCES["mnist"], url=f"http://127.0.0.1:{server.server_port}/")
        try:
            monkeypatch.setitem(datasets.SOURCES, "mnist", source)
            with pytest.raises(TaskError, match=r"data\.dir.*MD5"):
                datasets.load("mnist", None)
            assert not any((tmp_path / "otafl-hw/mnist").iterdir())
            monkeypatch.setitem(datasets.SOURCES, "mnist", dataclasses.replace(source, downloads=sums))
            assert len(datasets.load("mnist", None)[0]) == 30
        finally:
            server.shutdown()
    assert len(datasets.load("mnist", None)[0]) == 30


def test_the_bundled_digits_are_split_evenly():
    train, test = datasets.load("mnist-5k", None)
    assert train.targets.bincount().tolist() == [400] * 10
    assert test.targets.bincount().tolist() == [100] * 10


def test_arrays_and_data_sets_give_the_same_samples():
    inputs, targets = RNG.normal(size=(6, 3)), np.arange(6, dtype=np.int32)
    forms = [
        (inputs, targets),
        (inputs, targets[:, None]),
        list(zip(inputs, targets.tolist(), strict=True)),
        torch.utils.data.TensorDataset(torch.tensor(inputs), torch.tensor(targets)),
    ]
    for samples in (as_samples(form, "test") for form in forms):
        assert torch.equal(samples.inputs(torch.tensor([4, 1])), torch.tensor(inputs[[4, 1]]).float())
        assert torch.equal(samples.targets, torch.arange(6))


@pytest.mark.parametrize(
    "source",
    [[], 3, (np.ones((3, 2)), np.ones(2)), (np.ones((2, 2)), [0, np.nan]), iter([(1, 2)])],
)
def test_unusable_data_is_refused(source):
    with pytest.raises(TaskError, match="the test set"):
        as_samples(source, "test")


LABELLED = as_samples((np.zeros((1000, 1)), np.arange(1000) % 10), "training")


def dealt(clients, seed=0, **settings):
    return partition(LABELLED, clients, Data(**settings), np.random.default_rng(seed))


@given(
    st.sampled_from(["iid", "one-class", "shards", "dirichlet"]),
    st.integers(10, 250),
    st.sampled_from([1e-3, 0.1, 10]),
    st.integers(0, 99),
)
def test_every_sample_goes_to_one_client(kind, clients, concentration, seed):
    shares = dealt(clients, seed, partition=kind, concentration=concentration)
    assert len(shares) == clients and min(map(len, shares)) >= 2
    assert sorted(np.concatenate(shares)) == [*range(1000)]


def test_partitions_limit_the_classes_of_a_client():
    def classes(**settings):
        return [len(set(share % 10)) for share in dealt(20, **settings)]

    assert set(classes(partition="one-class")) == {1}
    assert max(classes(partition="shards")) == 2
    assert np.mean(classes(partition="dirichlet", concentration=0.05)) < 4
    assert set(classes(partition="dirichlet", concentration=1e4)) == {10}


@pytest.mark.parametrize(
    ("clients", "kind", "cause"), [(501, "iid", "too few"), (9, "one-class", "10 classes")]
)
def test_impossible_partitions_are_refused(clients, kind, cause):
    with pytest.raises(TaskError, match=cause):
        dealt(clients, partition=kind)
