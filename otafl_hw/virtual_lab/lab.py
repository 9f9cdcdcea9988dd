"""A whole lab on one host: the shared air, a node for each radio, and the real controller."""

import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from otafl_hw.hardware.control.controller import Controller
from otafl_hw.hardware.settings import LabSettings, Radio
from otafl_hw.virtual_lab.air import SharedAir
from otafl_hw.virtual_lab.models import MODELS
from otafl_hw.virtual_lab.nodes import Nodes
from sim_backend.waveform.medium import Medium


class VirtualLab(Controller):
    """It only builds the lab around the controller, and gives each round its channel."""

    def __init__(self, settings: LabSettings, medium: Medium) -> None:
        usrp, nominal_db = settings.usrp, MODELS[settings.usrp.virtual_model].nominal_gain_db
        gains = {f"{way}_gain_db": gain for way, gain in nominal_db.items()}
        radios = {
            name: Radio.model_validate(gains | radio.model_dump(exclude_none=True))
            for name, radio in settings.radios.items()
        }
        with ExitStack() as stack:
            if usrp.virtual_air is None:
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="otafl-")))
                self.nodes = Nodes(settings, folder)
                stack.callback(self.nodes.close)
                for name, address in self.nodes.addresses.items():
                    self.nodes.start(name)
                    radios[name] = radios[name].model_copy(update={"address": address, "key": None})
                for name in radios:
                    self.nodes.await_listening(name)
            self.medium = medium
            self.air = SharedAir(settings, medium, usrp.virtual_air or self.nodes.air)
            stack.callback(self.air.close)
            nominal = {
                name: replace(levels, rx_full_scale_dbm=levels.rx_full_scale_dbm + nominal_db["rx"])
                for name, levels in medium.levels.items()
            }
            super().__init__(replace(settings, radios=radios), self.air, nominal)
            self._lab = stack.pop_all()

    def start_round(self, index: int) -> set[str]:
        self.air.start_round(index)
        return super().start_round(index)

    def close(self) -> None:
        with self._lab:
            super().close()
