"""Runs a Flower app's training over the air: `OverTheAir(strategy, "experiment.yaml")`."""

from importlib.util import find_spec

if find_spec("flwr") is None:
    raise ModuleNotFoundError(
        "otafl_hw.flower needs the extra `flower`: pip install 'otafl-hw[flower]'", name="flwr"
    )

from otafl_hw.flower.strategy import OverTheAir

__all__ = ["OverTheAir"]
