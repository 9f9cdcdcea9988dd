"""The air that all virtual radios share, and their common time.

Time moves only where the controller says that it has. A node's queued order waits for its turn, which the
controller gives to an exchange's senders and then to its listeners, with the time at which that node would
have been ready. So results do not depend on how the host schedules the nodes.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from threading import Condition, Lock
from typing import NamedTuple

import numpy as np

from otafl_hw.hardware.settings import Device, LabSettings
from otafl_hw.hardware.wire import Way
from otafl_hw.virtual_lab.transport import AirServer, Header
from phy.errors import InputError
from phy.streams import complex_normal, stream
from sim_backend.waveform.medium import Medium

CLIPPING_GAIN_DB = 36
"""The extra gain of a receiver with the fault `clipping`, as if its attenuator were missing."""
INTERFERENCE = 0.1
"""The RMS level, relative to full scale, that the fault `interference` adds to the last third of a capture."""
ECHO, ECHO_S = 0.4, 40e-6
"""The amplitude and the delay of the echo that the fault `long-echo` adds to a radio's bursts."""
TURN_WAIT_S = 0.02
"""How often a node that waits for its turn checks whether its order was dropped."""


class Turn(NamedTuple):
    """Permission for a node to carry out one order: its id, and the air's ticks at which it arrived and could begin."""

    order: int
    arrival: int
    ready: int
    watches: bool = False


class SharedAir:
    """Serves a `Medium` at a Unix socket, and is the controller's `LabClock`.

    Each device has one time, and takes one turn for all its roles. `faults[role]` is the set of faults planted in a
    radio. It may be changed at any time, and a device has those of all its roles. Beside the names in `SetUpFault`:

    - at any time: `late`, `underflow`, `overflow`, `no-ack`, `slip` (its time moves), `interference`, `lost-beacon`,
      `no-lo` and `lo-misses-once` (its synthesiser does not lock);
    - on opening: `no-images`, `gpsdo-fitted`, `gpsdo-unpowered` and `b200mini` (one input for 10 MHz or PPS).
    """

    def __init__(self, settings: LabSettings, medium: Medium, path: Path) -> None:
        self._settings, self._medium = settings, medium
        self._roles, self._rate = settings.roles, settings.sample_rate_hz
        self.faults = {name: set[str](settings.usrp.virtual_faults.get(name, ())) for name in self._roles}
        self.tick = 0
        self._waited = dict.fromkeys(settings.devices, 0)
        """The tick that each device has reached by its own waits, bursts and captures."""
        self._lock = Lock()
        self._turns: dict[str, Turn] = {}
        self._called = {name: Condition(self._lock) for name in settings.devices}
        self._server = AirServer(path, self._answer)

    def now(self) -> float:
        return self.tick / self._rate

    def sleep(self, seconds: float) -> None:
        self.tick += round(seconds * self._rate)

    @contextmanager
    def turns(self, turns: Mapping[str, Turn], first_tick: int) -> Iterator[None]:
        """Let these devices carry out one order each inside the context. None begins before `first_tick`."""
        with self._lock:
            self._medium.forget(first_tick)
            self._turns = dict(turns)
            for name, turn in turns.items():
                self._waited[name] = turn.ready
                self._called[name].notify_all()
        try:
            yield
        finally:
            with self._lock:
                self._turns = {}
                self._waited |= dict.fromkeys(turns, 0)

    def catch_up(self) -> None:
        with self._lock:
            self.tick = max(self.tick, *self._waited.values())

    def start_round(self, index: int) -> None:
        with self._lock:
            self._medium.start_round(index)

    def close(self) -> None:
        self._server.close()

    def _answer(self, name: str, request: Header, samples: np.ndarray) -> tuple[Header, np.ndarray | None]:
        with self._lock:
            return self._carry_out(name, request, samples)

    def _carry_out(self, name: str, request: Header, samples: np.ndarray) -> tuple[Header, np.ndarray | None]:
        """Carry out one request of the radio `name`, and advance its device's time by as long as that takes."""
        if name not in self._roles:
            raise InputError(f"the network has no radio named {name!r}")
        device = self._settings.device_of[name]
        name, reply, heard = device.name, {}, None
        if request["op"] == "turn":
            return self._await_turn(device, request["order"]), None
        tick = self._waited[name] if name in self._turns else max(self.tick, self._waited[name])
        match request["op"]:
            case "attach":
                reply = {"name": name, "model": device.virtual_model, "duplex": device.duplex}
                reply |= {"rate": self._rate, "carrier_hz": self._settings.carrier_hz}
                reply["gpsdo"] = self._settings.clock == "gpsdo"
            case "retune":
                self._medium.restart(name)
            case "wait":
                tick += request["ticks"]
            case "emit":
                burst = samples.reshape(len(request["channels"]), -1)
                for role, rows, gain_db, more in self._wired(device, "tx", request):
                    self._emit(role, request["tick"], burst[rows] * more, gain_db)
                tick = request["tick"] + burst.shape[1]
            case "capture":
                heard = np.zeros((len(request["channels"]), request["count"]), np.complex64)
                for role, rows, gain_db, more in self._wired(device, "rx", request):
                    heard[rows] = self._capture(role, request["tick"], request["count"], gain_db) * more
                tick = request["tick"] + request["count"]
        self._waited[name] = tick
        return reply | {"tick": tick, "faults": self._faults_of(device)}, heard

    def _wired(
        self, device: Device, way: Way, request: Header
    ) -> Iterator[tuple[str, list[int], float, np.ndarray]]:
        """The roles whose antennas a stream reaches.

        Each comes with its rows in the stream, its first channel's gain in dB, and its channels' factors over that.
        """
        for role in device.roles:
            channels, is_client = self._settings.channels(role), self._roles[role].is_client
            wired = not self._settings.is_one_way(role) or is_client == (way == "tx")
            if wired and set(channels) <= set(request["channels"]):
                rows = [request["channels"].index(channel) for channel in channels]
                gains_db = np.array(request["gains_db"], np.float32)[rows, None]
                yield role, rows, request["gains_db"][rows[0]], 10 ** ((gains_db - gains_db[0]) / 20)

    def _faults_of(self, device: Device) -> list[str]:
        return sorted({fault for role in device.roles for fault in self.faults[role]})

    def _await_turn(self, device: Device, order: int) -> Header:
        """Wait briefly for this order's turn. The reply is empty if it has not come, and the node then asks again."""
        name = device.name
        if not self._called[name].wait_for(
            lambda: name in self._turns and self._turns[name].order == order, TURN_WAIT_S
        ):
            return {}
        turn = self._turns[name]
        return {"arrival": turn.arrival, "tick": turn.ready, "faults": self._faults_of(device)}

    def _emit(self, name: str, tick: int, burst: np.ndarray, gain_db: float) -> None:
        """Put a burst on the simulated air, spoiled by the faults of the radio `name`."""
        dead = "dead-antenna" in self.faults[name]
        burst[-1] *= not dead
        if "long-echo" in self.faults[name]:
            late = round(ECHO_S * self._rate)
            burst = np.pad(burst, ((0, 0), (0, late))) + ECHO * np.pad(burst, ((0, 0), (late, 0)))
        if len(burst) > dead:  # or its carrier would still leak
            self._medium.emit(name, tick, burst, gain_db)

    def _capture(self, name: str, tick: int, count: int, gain_db: float) -> np.ndarray:
        """Capture from the simulated air, spoiled by the faults of the radio `name`: [antennas, count]."""
        faults, turn = self.faults[name], self._turns.get(self._settings.device_of[name].name)
        gain_db += CLIPPING_GAIN_DB * ("clipping" in faults)
        heard = self._medium.capture(name, tick, count, gain_db)
        if "dead-antenna" in faults:
            noise = complex_normal(stream(self._medium.scene.seed, "dead antenna", name, tick), count)
            heard[-1] = noise * self._floor(name, gain_db)
        if "lost-beacon" in faults and turn and turn.watches:
            rng = stream(self._medium.scene.seed, "lost beacon", name, tick)
            heard[:] = complex_normal(rng, *heard.shape) * self._floor(name, gain_db)
        if "interference" in faults:
            rng = stream(self._medium.scene.seed, "interference", name, tick)
            heard[:, count - count // 3 :] += INTERFERENCE * complex_normal(rng, len(heard), count // 3)
        return heard

    def _floor(self, name: str, gain_db: float) -> float:
        """The RMS level of the receiver's own noise, relative to full scale."""
        port = self._medium.ports[name]
        return port.noise_mw**0.5 * 10 ** ((gain_db - port.levels.rx_full_scale_dbm) / 20)
