"""The simulated medium behind the modem's Air interface."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from phy.seams.air import Emission, Exchange, Levels, Window
from phy.settings import Clock
from sim_backend.channels.paths import ChannelModel
from sim_backend.scene import Scene
from sim_backend.settings import Impairments
from sim_backend.waveform.medium import Medium

ROUND_START_S = 0.1


class WaveformAir:
    """Each round starts its time, oscillators and noise afresh, and so depends on no round before it."""

    def __init__(
        self, scene: Scene, impairments: Impairments, clock: Clock, model: ChannelModel | None = None
    ) -> None:
        self.medium = Medium(scene, impairments, clock, model)
        self._figures = {"clock": clock, "oscillator": impairments.oscillator(clock)._asdict()}
        self._first_tick = round(ROUND_START_S * scene.ofdm.sample_rate_hz)
        self._gap_ticks = round(impairments.gap_s * scene.ofdm.sample_rate_hz)
        self.start_round(0)

    @property
    def levels(self) -> Mapping[str, Levels]:
        return self.medium.levels

    def start_round(self, index: int) -> set[str]:
        self._next_tick = self._first_tick
        self.medium.reset(index, self._first_tick)
        return set(self.levels)

    def recover(self) -> set[str]:
        return set()

    def next_tick(self) -> int:
        return self._next_tick

    def exchange(self, emissions: Mapping[str, Emission], windows: Mapping[str, Window]) -> Exchange:
        spans = [(emission.tick, emission.samples.shape[-1]) for emission in emissions.values()]
        spans += [(window.tick, window.count) for window in windows.values()]
        if spans:
            self.medium.forget(min(tick for tick, _ in spans))
            end = max(int(tick + count) for tick, count in spans)
            self._next_tick = max(self._next_tick, end + self._gap_ticks)
        for name, emission in emissions.items():
            self.medium.emit(name, emission.tick, emission.samples)
        return Exchange({name: self.medium.capture(name, w.tick, w.count) for name, w in windows.items()})

    def describe(self) -> dict[str, Any]:
        levels = {name: asdict(levels) for name, levels in self.levels.items()}
        return self._figures | {"channel": self.medium.propagation.describe(), "levels": levels}

    def close(self) -> None:
        """A simulation holds nothing that must be released."""
