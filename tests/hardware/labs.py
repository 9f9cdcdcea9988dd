"""Small labs for the hardware tests."""

import io
import itertools
import json
import time
from queue import SimpleQueue

import numpy as np
import psutil

from otafl_hw.build.backends import scene_of
from otafl_hw.config.load import load_config
from otafl_hw.hardware import wire
from otafl_hw.hardware.node.limits import Guard
from otafl_hw.hardware.node.service import NodeService
from otafl_hw.hardware.node_file import NodeFile
from otafl_hw.hardware.settings import LabSettings
from otafl_hw.virtual_lab.air import SharedAir, Turn
from otafl_hw.virtual_lab.libraries import libraries_for
from phy.seams.air import Emission, Window
from phy.streams import stream
from sim_backend.waveform.medium import Medium

RATE = 1_000_000
CARRIER = 915e6
MARGIN = 256


def small(overrides=()):
    """Two clients and one AP of two antennas. No wait is short enough for a busy host to matter."""
    sizes = {"network.clients": 2, "network.aps": 1, "usrp.timeout_s": 30, "usrp.rejoin_s": 0}
    return load_config("virtual-lab", sizes | dict(overrides))


def flat(overrides=()):
    """The same with a channel of one tap and perfect radios, so that a capture is the burst times a gain."""
    channel = {"tap_delays_samples": [0], "tap_powers_db": [0], "snr_db": 70, "static": True}
    return small({"channel": channel, "impairments.enabled": False} | dict(overrides))


def medium_of(config):
    return Medium(scene_of(config), config.impairments, config.clock)


def burst(count=2000, antennas=1, key=0):
    """Noise in the middle half of the band, 14 dB under full scale."""
    rng = stream(key, "test burst")
    spectrum = np.exp(2j * np.pi * rng.random((antennas, count))) * (abs(np.fft.fftfreq(count)) < 0.25)
    samples = np.fft.ifft(spectrum)
    return (0.2 * samples / samples.std() * np.hanning(count) ** 0.1).astype(np.complex64)


def send(lab, senders=("ue0",), listeners=("ap0",), samples=None, delay=0):
    """The captures and the typed faults of one exchange."""
    samples = burst() if samples is None else samples
    tick = lab.next_tick(dict.fromkeys(senders, samples.shape[1])) + MARGIN + delay
    window = Window(tick - MARGIN, samples.shape[1] + 2 * MARGIN)
    return lab.fire(dict.fromkeys(senders, Emission(tick, samples)), dict.fromkeys(listeners, window))


def stream_bursts(air, count, senders=("ue0",), samples=None, gap=5600):
    """The tickets of so many bursts to the first AP, all ordered ahead."""
    samples, tick, tickets = burst() if samples is None else samples, 0, []
    for _ in range(count):
        tick = max(tick, air.next_tick(dict.fromkeys(senders, samples.shape[1])) + MARGIN)
        window = Window(tick - MARGIN, samples.shape[1] + 2 * MARGIN)
        tickets.append(air.order(dict.fromkeys(senders, Emission(tick, samples)) | {"ap0": window}))
        tick += samples.shape[1] + gap
    return tickets


def fit(capture, samples):
    """Each antenna's gain, and the share of the capture's energy that the burst does not explain."""
    padded = np.pad(samples[0], MARGIN)
    gains = capture @ padded.conj() / np.vdot(padded, padded)
    return gains, float((abs(capture - np.outer(gains, padded)) ** 2).sum() / (abs(capture) ** 2).sum())


def send_order(tick, count, oldest=0, follows=False, role="ue0"):
    return wire.SendOrder(
        parts=(wire.SendPart(role=role, tick=tick, count=count, follows=follows),), oldest=oldest
    )


def capture_order(tick, count, oldest=0, role="ue0"):
    return wire.CaptureOrder(parts=(wire.Part(role=role, tick=tick, count=count),), oldest=oldest)


def watch_order(tick, count, oldest=0, fresh=True, wander=(0, 0), role="ue0"):
    part = wire.WatchPart(role=role, tick=tick, count=count, fresh=fresh, wander=wander)
    return wire.WatchOrder(parts=(part,), oldest=oldest)


def kinds(faults):
    return {name: fault.kind for name, fault in faults.items()}


def bursts_in(log):
    return [line for line in log if line["event"] == "burst"]


def until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def node_processes(parent=None):
    found = []
    for child in psutil.Process(parent).children(recursive=True):
        try:
            found += [child] * ("otafl_hw.virtual_lab" in child.cmdline())
        except psutil.Error:
            continue
    return found


class Bench:
    """One node's service in this process, spoken to without a socket."""

    def __init__(self, folder, name="ue0", overrides=(), device="", **limits):
        config = flat(overrides)
        self.medium, self.emitted = medium_of(config), []
        emit = self.medium.emit
        self.medium.emit = lambda *order: self.emitted.append(order) or emit(*order)
        self.air = SharedAir(LabSettings.of(config), self.medium, folder / "air")
        limits = {"bands_hz": [[902e6, 928e6]], "max_tx_gain_db": 50.2, "lease_s": 600} | limits
        self.file = NodeFile(virtual={"air": folder / "air", "name": name}, device=device, limits=limits)
        self.stream = io.StringIO()
        self.service = NodeService(self.file, Guard(self.file.limits, self.stream), libraries_for(self.file))
        self.ids, self.session = itertools.count(1), ""
        self.name, self.replies = name, SimpleQueue()

    def frames(self, command, samples=None):
        self.last_id = next(self.ids)
        return wire.encode(
            wire.Request(id=self.last_id, session=self.session, command=command),
            *[samples] * (samples is not None),
        )

    def post(self, frames):
        self.service.answer(frames, self.replies.put)

    def reply(self):
        return wire.Reply.model_validate_json(self.replies.get(timeout=60)[0])

    def run(self, number, arrival=None):
        """Give the order its turn, at the air's present time."""
        self.air.catch_up()
        turn = Turn(number, self.air.tick if arrival is None else arrival, self.air.tick)
        with self.air.turns({self.name: turn}, 0):
            reply = self.reply()
            self.air.catch_up()
        self.service.watch_radio()
        return reply

    def answer(self, frames):
        self.post(frames)
        return self.run(wire.id_of(frames))

    def ask(self, command, samples=None):
        return self.answer(self.frames(command, samples))

    def claim(self, controller="first"):
        reply = self.ask(wire.Claim(controller=controller))
        self.session = reply.session or self.session
        return reply

    def open(self, antennas=1, tx_gain_db=50, rx_gain_db=30, **changes):
        role = wire.RoleChannels(
            channels=tuple(range(antennas)), tx_gain_db=tx_gain_db, rx_gain_db=rx_gain_db
        )
        settings = {"driver": "uhd", "clock": "shared", "carrier_hz": CARRIER, "sample_rate_hz": RATE}
        settings |= {"roles": {self.name: role}}
        return self.ask(wire.Open(**settings | changes))

    def arm(self, **changes):
        assert self.claim().fault is None
        assert self.open(**changes).fault is None
        assert self.ask(wire.SetTime(tick=0, at_pps=False)).fault is None
        return self

    def now(self):
        return self.ask(wire.Status()).now or 0

    def queue(self, tick, samples=None, follows=False, oldest=0):
        """Returns the id of a burst that waits for its turn."""
        samples = burst() if samples is None else samples
        self.post(self.frames(send_order(tick, samples.shape[1], oldest, follows, self.name), samples))
        return self.last_id

    def send(self, samples=None, lead=50_000):
        """The kind of fault, or None."""
        fault = self.run(self.queue(self.now() + lead, samples)).fault
        return fault and fault.kind

    @property
    def log(self):
        return [json.loads(line) for line in self.stream.getvalue().splitlines()]
