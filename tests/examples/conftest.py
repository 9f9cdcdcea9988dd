import importlib
import sys

import pytest

from tests.examples.support import EXAMPLES, NAMES
from tests.studies.conftest import in_process  # noqa: F401


@pytest.fixture(autouse=True)
def example(monkeypatch):
    """Lets configs name the examples' modules, and returns a function that imports one."""
    monkeypatch.syspath_prepend(EXAMPLES)
    yield importlib.import_module
    for name in NAMES:  # other tests have modules of their own, perhaps under these names
        sys.modules.pop(name, None)
