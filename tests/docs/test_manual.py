"""Each page's commands and code run as printed, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import otafl_hw as ota
from otafl_hw.config.reference import reference
from tests.docs import api_reference, scripts

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(<!-- not run: .*? -->\n)?^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def blocks(page):
    found = BLOCK.findall(page.read_text("utf-8"))
    return [(kind, code) for skipped, kind, code in found if kind in ("sh", "python") and not skipped]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_the_blocks_run(page, tmp_path):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for kind, code in blocks(page):
        if kind == "python":
            assert scripts.run(code, tmp_path) == 0, code
            continue
        done = subprocess.run(
            ["bash", "-euc", code], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, f"{code}\n{done.stdout}\n{done.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for target, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text("utf-8"))
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_config_reference_is_current():
    assert (ROOT / "docs" / "config.md").read_text("utf-8") == reference()


def test_the_api_reference_is_current():
    assert (ROOT / "docs" / "api.md").read_text("utf-8") == api_reference.reference()


def test_every_public_name_has_a_docstring_and_an_entry():
    assert api_reference.undocumented() == []
    page = api_reference.reference()
    assert [name for name in ota.__all__ if not re.search(rf"`ota\.(\w+\.)?{name}`", page)] == []


def test_the_architecture_names_files_that_exist():
    named = re.findall(
        r"\b(?:otafl_hw|phy|fl|sim_backend)/[\w/]*(?:\.py)?",
        (ROOT / "docs/architecture.md").read_text("utf-8"),
    )
    assert len(named) > 20 and [name for name in named if not (ROOT / name).exists()] == []


def test_each_metric_of_a_round_is_described(tmp_path):
    settings = {"backend": "sionna-waveform", "training.rounds": 1}
    record = ota.run(ota.load_config("virtual-lab", settings), tmp_path, report=False).metrics[0]
    text = (ROOT / "docs/runs.md").read_text("utf-8")
    assert [key for key in record if f"`{key}`" not in text] == []
