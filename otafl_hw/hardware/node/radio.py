"""An open radio: locked, tuned, and ready for timed bursts. The same for all drivers."""

from collections.abc import Callable, Iterable, Sequence
from threading import RLock
from typing import Any

import numpy as np

from otafl_hw.hardware.clock import NodeClock
from otafl_hw.hardware.node.driver import GRACE_S, LATE_ADVICE, ClockSource, Driver, Tuning
from otafl_hw.hardware.node.limits import Guard
from otafl_hw.hardware.node.orders import LoadedOrder, clip_to_full_scale, load
from otafl_hw.hardware.node_file import NodeFile
from otafl_hw.hardware.wire import PPS_WAIT_S, WAYS, Open, Part, RadioError, TimedOrder, Way
from phy.seams.air import guard_ticks
from phy.settings import Clock

SOURCES: dict[Clock, ClockSource] = {"shared": "external", "gpsdo": "gpsdo", "free": "internal"}
POLL_S = 0.05
LOCK_WAIT_S = 5.0
GPS_PERIOD_S = 2.0
"""The least time between readings of the GPS sensor, which is on a serial line and may take a second."""
MIN_LEAD_S = 0.0005
"""An order is late unless it reaches the driver at least this long before its start."""
MAX_RESIDUAL = 0.01
"""How far the synthesiser's nearest step may lie from the carrier, as a share of the sample rate."""
HALF_STEP_HZ = 6200.0
"""The distance from the carrier that is allowed at any sample rate, since a UBX tunes in steps of up to 12.2 kHz."""
LO_READINGS = 3
"""Readings of a synthesiser's lock sensor, of which one must be true. A UBX's is sometimes wrongly false."""
CLIP_LEVEL, CLIP_SHARE = 0.98, 0.01
"""A capture clips if the magnitude reaches this level in more than this share of an antenna's samples."""


class OpenRadio:
    """A radio that is locked to its reference and tuned. It checks, pads and carries out timed orders."""

    def __init__(self, driver: Driver, asked: Open, file: NodeFile, guard: Guard, clock: NodeClock) -> None:
        self._driver, self.asked, self._guard, self._clock = driver, asked, guard, clock
        self._name, self._rows = file.driver or asked.driver, range(len(asked.channels))
        self._control = RLock()
        """Serialises UHD's control calls. Only its streamers may run on threads of their own."""
        self._time_is_set = False
        self._edge_before_set: int | None = None
        """While a new time waits for its PPS edge: the tick of the edge before."""
        self._tuned: dict[Way, list[Tuning]] = {}
        self._lock_to_reference()
        self._rate = driver.start(asked.sample_rate_hz)
        if abs(self._rate / asked.sample_rate_hz - 1) > 1e-7:
            raise RadioError(
                "coerced",
                f"it gave {self._rate:.7g} samples/s for {asked.sample_rate_hz:.7g}: choose a rate that "
                "divides its master clock, or set master_clock_rate in its node file's `device`",
            )
        self._pad = guard_ticks(asked.sample_rate_hz) // 2
        """The samples added at each end of a burst or a capture, for the radio's transients."""
        self._tune("rx", _rx_antenna(file, asked))
        if asked.users("tx"):
            self._tune("tx", file.tx_antenna)
            for got in self._tuned["tx"]:
                guard.check_tuning(got.carrier_hz, self._rate, got.gain_db)

    def _lock_to_reference(self) -> None:
        driver, clock = self._driver, self.asked.clock
        has_gpsdo = driver.has_lock_sensor("gps")
        if clock == "gpsdo" and not has_gpsdo:
            raise RadioError("unlocked", "it finds no GPSDO: fit one, and on a B2x0 plug in the DC supply")
        advice = "check the cable to REF IN, or set clock: free"
        if clock == "shared" and has_gpsdo and driver.facts().get("model") in ("B200", "B210"):
            advice = "a B2x0 cannot use REF IN while its GPSDO is fitted: remove that, or set clock: gpsdo"
        unlocked = RadioError("unlocked", f"no lock to the 10 MHz reference: {advice}")
        if not driver.select_reference(SOURCES[clock]):
            raise unlocked
        # On its own oscillator, a B2x0 reports no lock.
        self._has_reference = clock != "free" and driver.has_lock_sensor("ref")
        if clock == "gpsdo" and not self._gps_locked():
            raise RadioError("unlocked", "no GPS lock: give the antenna a view of the sky, and 15 minutes")
        if not self._poll(self._reference_locked, LOCK_WAIT_S):
            raise unlocked

    def _gps_locked(self) -> bool:
        self._gps_read_at = self._clock.now()
        return self._driver.is_locked("gps")

    def check_gps(self) -> None:
        """Raise if a GPSDO has lost its lock. The sensor is read at most once in GPS_PERIOD_S."""
        stale = self.asked.clock == "gpsdo" and self._clock.now() - self._gps_read_at >= GPS_PERIOD_S
        if stale and not self._gps_locked():
            raise RadioError("unlocked", "it lost its GPS lock: check the antenna and its view of the sky")

    def _reference_locked(self) -> bool:
        return not self._has_reference or self._driver.is_locked("ref")

    def _lo_locked(self, way: Way, rows: Iterable[int]) -> bool:
        return all(any(self._driver.lo_locked(way, row) for _ in range(LO_READINGS)) for row in rows)

    def _poll(self, condition: Callable[[], bool], wait_s: float) -> bool:
        for _ in range(round(wait_s / POLL_S)):
            if condition():
                return True
            self._clock.sleep(POLL_S)
        return condition()

    def _tune(self, way: Way, antenna: str) -> None:
        """Tune all channels, and wait for their lock. It tries twice, since a UBX may lock only the second time.

        A channel that no role uses this way gets the lowest gain.
        """
        asked, lowest_db = self.asked, self._driver.gain_range(way)[0]
        gains_db = {
            row: role.gain_db(way) or 0.0
            for name, role in asked.users(way).items()
            for row in asked.rows(name)
        }
        wanted = [Tuning(asked.carrier_hz, gains_db.get(row, lowest_db), antenna) for row in self._rows]
        for _ in range(2):
            self._tuned[way] = [self._driver.tune(way, row, wanted[row]) for row in self._rows]
            for one, got in zip(wanted, self._tuned[way], strict=True):
                self._check_coercion(way, one, got)
            if self._poll(lambda: self._lo_locked(way, self._rows), 1.0):
                return
        raise RadioError("unlocked", f"its {way} synthesiser does not lock: check the 10 MHz level")

    def _check_coercion(self, way: Way, asked: Tuning, got: Tuning) -> None:
        """Raise if the device gave a carrier or a gain that is too far from the one asked for."""
        if abs(got.carrier_hz - asked.carrier_hz) > max(MAX_RESIDUAL * self._rate, HALF_STEP_HZ):
            raise RadioError(
                "coerced",
                f"wrong carrier: it tuned to {got.carrier_hz / 1e6:.4f} MHz for "
                f"{asked.carrier_hz / 1e6:.4f}: choose an ofdm.carrier_hz that it covers",
            )
        if abs(got.gain_db - asked.gain_db) > 1:
            low, high = self._driver.gain_range(way)
            raise RadioError(
                "coerced",
                f"it gave {got.gain_db:g} dB for {asked.gain_db:g}: choose a {way}_gain_db from {low:g} to {high:g}",
            )

    def check_locks(self, ways: Iterable[Way] = WAYS, rows: Sequence[int] | None = None) -> None:
        """Raise if the reference, or the synthesiser of one of these channels, has lost its lock.

        Each reading is a round trip to the device, during which no other thread of the node runs.
        """
        with self._control:
            if not self._reference_locked():
                raise RadioError("unlocked", "it lost its lock to the 10 MHz reference: check the cable")
            for way in ways:
                if way in self._tuned and not self._lo_locked(way, rows or self._rows):
                    raise RadioError("unlocked", f"its {way} synthesiser lost its lock")

    def facts(self) -> dict[str, Any]:
        """The facts of the device and of its `roles` for the manifest, with each setting as asked for and as given."""
        asked = self.asked
        roles: dict[str, dict[str, Any]] = {
            name: {"channels": role.channels} for name, role in asked.roles.items()
        }
        for way, tuned in self._tuned.items():
            for name, role in asked.users(way).items():
                got = tuned[asked.rows(name)[0]]
                roles[name] |= {
                    f"{way}_carrier_hz": {"asked": asked.carrier_hz, "got": got.carrier_hz},
                    f"{way}_gain_db": {"asked": role.gain_db(way), "got": got.gain_db},
                    f"{way}_gain_range_db": list(self._driver.gain_range(way)),
                    f"{way}_antenna": got.antenna,
                }
        return self._driver.facts() | {
            "driver": self._name,
            "clock_source": SOURCES[asked.clock],
            "reference_locked": self._has_reference or None,
            "sample_rate_hz": {"asked": asked.sample_rate_hz, "got": self._rate},
            "roles": roles,
        }

    def now(self) -> int:
        """The device's time, in ticks."""
        with self._control:
            return self._driver.now()

    def last_pps(self) -> int:
        """The device's time at the latest PPS edge, in ticks."""
        return self._driver.last_pps()

    def await_pps(self) -> None:
        """Return just after the next PPS edge, or raise if none comes."""
        before = self.last_pps()
        if not self._poll(lambda: self.last_pps() != before, PPS_WAIT_S):
            raise RadioError(
                "no_pps", f"no PPS edge in {PPS_WAIT_S} s: check the cable to PPS IN, or set clock: free"
            )

    def set_time(self, tick: int, at_pps: bool) -> None:
        """Set the device's time, at once or at the next PPS edge. It can be set only once after opening."""
        if self._time_is_set:
            raise RadioError("out_of_order", "time is set once: open the radio again first")
        self._time_is_set = True
        self._driver.set_time(tick, at_pps)
        self._edge_before_set = self.last_pps() if at_pps else None

    def prepare(self, order: TimedOrder, samples: np.ndarray) -> LoadedOrder:
        """Check an order and pad it. A burst is also shifted from the synthesiser's frequency to the carrier."""
        if not self._time_is_set:
            raise RadioError("out_of_order", "its time has not been set")
        if self._edge_before_set is not None:
            if self.last_pps() == self._edge_before_set:
                raise RadioError("out_of_order", "its time is about to change, at the next PPS edge")
            self._edge_before_set = None
        loaded = load(order, samples, self.asked)
        if (burst := loaded.samples) is not None:
            self._guard.check_samples(samples)
            burst *= self._residual("tx", loaded.tick, loaded.count)
            clip_to_full_scale(burst)
        return loaded

    def lead_s(self, order: LoadedOrder, waited_s: float = 0.0) -> float:
        """The time until an order starts. Raises if it is late or too far ahead. waited_s: since it arrived."""
        lead_s = (order.tick - self.now()) / self._rate
        if lead_s < MIN_LEAD_S:
            raise RadioError(
                "late", f"its order was {1e3 * (MIN_LEAD_S - lead_s):.1f} ms late: {LATE_ADVICE}"
            )
        if (ahead_s := waited_s + lead_s + order.count / self._rate) > self._guard.limits.max_ahead_s:
            raise RadioError(
                "too_far",
                f"its order ends {ahead_s:.3g} s ahead, over its limits.max_ahead_s of "
                f"{self._guard.limits.max_ahead_s:g}",
            )
        return lead_s

    def _residual(self, way: Way, tick: int, count: int) -> np.ndarray:
        """The phasors [antennas, count] that shift a signal from the synthesiser's frequency to the carrier.

        The device's own mixer starts again at each burst, which would make the phase depend on the start
        time. This one runs on device time.
        """
        cycles = np.array([self.asked.carrier_hz - got.carrier_hz for got in self._tuned[way]]) / self._rate
        return rotation(cycles, tick, count)

    def send(self, order: LoadedOrder, **labels: Any) -> Callable[[], None]:
        """Log a burst and hand it to the driver. Returns a function that waits for the radio's confirmation."""
        assert order.samples is not None
        self._guard.check_samples(order.samples)
        lead_s, duration_s = self.lead_s(order), order.count / self._rate
        start_s, tuned = self._clock.now() + lead_s, [self._tuned["tx"][row] for row in order.used_rows]
        self._guard.book(
            start_s,
            duration_s,
            **labels,
            tick=order.tick + self._pad,
            roles=list(order.rows),
            carrier_hz=tuned[0].carrier_hz,
            sample_rate_hz=self._rate,
            gain_db=max(each.gain_db for each in tuned),
        )
        return self._driver.send(order.tick, order.samples, lead_s + duration_s + GRACE_S)

    def receive(self, order: LoadedOrder, parts: Iterable[Part]) -> list[np.ndarray]:
        """Capture an order. Returns each part's samples [its channels, count]. Raises if they are late or clip."""
        wait_s = self.lead_s(order) + order.count / self._rate + GRACE_S
        first, samples = self._driver.receive(order.tick, order.count, wait_s)
        if abs(first - order.tick) > self._pad // 2:
            raise RadioError("late", f"its capture began {first - order.tick} samples off its time")
        if not np.isfinite(samples).all():
            raise RadioError("bad_samples", "its driver gave samples that are not finite")
        samples = samples * self._residual("rx", first, order.count).conj()
        captures = {part.role: order.cut(samples, first, part) for part in parts}
        for role, capture in captures.items():
            if (clipped := (np.abs(capture) >= CLIP_LEVEL).mean(axis=1).max()) > CLIP_SHARE:
                advice = f"lower radios.{role}.rx_gain_db"
                raise RadioError("clipping", f"its receiver clips in {clipped:.0%} of samples: {advice}")
        # A converter's lowest code is one step beyond full scale, and the rotation may add to it.
        return [clip_to_full_scale(capture) for capture in captures.values()]


def _rx_antenna(file: NodeFile, asked: Open) -> str:
    """The port to listen on. While a USRP sends on a port, it cannot listen there."""
    if asked.duplex and file.rx_antenna == file.tx_antenna:
        why = "it holds a client and an AP, so it sends and listens at once"
        raise RadioError("mismatch", f"{why}: set rx_antenna: RX2 in its node file, and wire that port")
    return file.rx_antenna or ("RX2" if asked.duplex else "TX/RX")


def rotation(cycles: np.ndarray, tick: int, count: int) -> np.ndarray:
    """The phasors exp(j 2 pi c t) for t = tick, tick + 1, ...: [n, count]. cycles: c, [n], in cycles a sample."""
    turns = (cycles * tick % 1)[:, None] + cycles[:, None] * np.arange(count)
    angles = (2 * np.pi * (turns - np.rint(turns))).astype(np.float32)
    return (np.cos(angles) + 1j * np.sin(angles)).astype(np.complex64, copy=False)
