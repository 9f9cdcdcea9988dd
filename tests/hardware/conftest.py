import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from otafl_hw.build.backends import open_ready_lab
from tests.hardware.labs import Bench, flat


@pytest.fixture
def folder():
    """Short enough for the path of a Unix socket, which pytest's own need not be."""
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


@pytest.fixture
def make_bench(folder):
    with ExitStack() as stack:

        def make(*arguments, **options):
            bench = Bench(folder, *arguments, **options)
            stack.callback(bench.air.close)
            stack.callback(bench.service.release, "the test ended")
            return bench

        yield make


@pytest.fixture
def bench(make_bench):
    return make_bench().arm()


@pytest.fixture(scope="module")
def lab():
    with closing(open_ready_lab(flat())) as lab:
        yield lab


@pytest.fixture
def driver():
    """The settings of a driver. The tests under tests/radio replace them with each real library's."""
    return {}
