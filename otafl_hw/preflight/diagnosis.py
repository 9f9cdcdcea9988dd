"""Diagnoses a lab's faults from its survey, and proposes gains for its radios."""

from collections import defaultdict
from statistics import median
from typing import Any

import numpy as np

from otafl_hw.config.schema import Config
from otafl_hw.preflight.survey import Survey
from phy.units import from_db, to_db
from phy.waveform.clocks import SEARCH_PPM

LOCKED_WITHIN_HZ = {"shared": 2.0, "gpsdo": 5.0}
"""By `clock`, the largest frequency offset of a radio that is locked to its reference."""
DEAD_DB = 20
"""An antenna is dead if its level is this far under that of its radio's best."""
BLIND_STEP_DB = -20
"""The proposed change of gain for a receiver that clips even with all senders silent."""
LEAST_SNR_DB, TARGET_SNR_DB = 10, 30
TARGET_DBFS = -15
"""The target level of all senders adding in phase. It leaves room for OFDM's peaks, far above the last bit."""


def frequency_offsets(found: Survey) -> dict[str, float]:
    """Each radio's frequency offset from the median radio, in Hz. A link shows its sender's less its listener's."""
    offsets = {name: 0.0 for link in found.tones for name in link}
    for _ in range(3):
        for direction in ("uplink", "downlink"):
            seen = defaultdict(list)
            for (sender, listener), tone in found.tones.items():
                seen[sender].append(offsets[listener] + tone.offset_hz)
                seen[listener].append(offsets[sender] - tone.offset_hz)
            offsets |= {
                name: median(values) for name, values in seen.items() if found.roles[name].sends == direction
            }
    centre = median(offsets.values()) if offsets else 0
    return {name: offset - centre for name, offset in offsets.items()}


def diagnose(config: Config, found: Survey) -> dict[str, list[str]]:
    """The problems of each radio, in words: faults, a wrong carrier, dead antennas or cables, and weak signals."""
    problems = defaultdict(list, {name: [fault.message] for name, fault in found.faults.items()})
    tolerance_hz = LOCKED_WITHIN_HZ.get(config.clock, SEARCH_PPM * 1e-6 * config.ofdm.carrier_hz)
    for name, offset_hz in frequency_offsets(found).items():
        error_hz = max(tone.error_hz for link, tone in found.tones.items() if name in link)
        if abs(offset_hz) > tolerance_hz + 5 * error_hz:
            problems[name].append(
                f"wrong carrier: it is {offset_hz:+,.0f} Hz off the other radios: check its 10 MHz "
                "reference, and that its daughterboard covers ofdm.carrier_hz"
            )
    for name in found.roles:
        sent = [level.sum(1) for link, level in found.signal.items() if link[0] == name]
        heard = [level.sum(0) for link, level in found.signal.items() if link[1] == name]
        silent = [
            words
            for end, levels, words in ((0, sent, "no radio hears it"), (1, heard, "it hears no radio"))
            if levels and not any(link[end] == name for link in found.tones)
        ]
        dead = {
            int(antenna)
            for levels in (sent, heard)
            if levels
            for total in [np.sum(levels, axis=0)]
            for antenna in np.flatnonzero(total < total.max() * from_db(-DEAD_DB))
        }
        if silent:
            problems[name].append(f"{' and '.join(silent)}: a dead antenna or cable, or too little gain")
        problems[name] += [
            f"dead antenna: channel {antenna} is over {DEAD_DB} dB under its best: check the cable"
            for antenna in sorted(dead)
        ]
    for name, line in _too_weak(config, found).items():
        problems[name] = problems[name] or [line]
    return {name: lines for name, lines in problems.items() if lines}


def _too_weak(config: Config, found: Survey) -> dict[str, str]:
    """A line for each client whose best link, in a direction that the experiment uses, is under LEAST_SNR_DB."""
    best_db: dict[tuple[str, bool], float] = {}
    for (sender, listener), snr_db in link_snr_db(config, found).items():
        uplink = found.roles[sender].is_client
        if (sender, listener) in found.tones and (uplink or config.downlink.scheme != "ideal"):
            key = sender if uplink else listener, uplink
            best_db[key] = max(snr_db, best_db.get(key, snr_db))
    return {
        name: f"its best {'uplink' if uplink else 'downlink'} has an SNR of {snr_db:.1f} dB, and {LEAST_SNR_DB} dB "
        "are needed: take the proposed gains, attenuate less, or move it closer"
        for (name, uplink), snr_db in best_db.items()
        if snr_db < LEAST_SNR_DB
    }


def link_snr_db(config: Config, found: Survey) -> dict[tuple[str, str], float]:
    """The SNR of each (sender, listener) on a used subcarrier, between single antennas, at the configured power."""
    crowding = config.ofdm.fft_size / int(config.ofdm.tones)
    return {
        link: to_db(float((level / found.noise[link[1]]).mean()) * crowding)
        for link, level in found.signal.items()
    }


def _shortfalls_db(config: Config, found: Survey) -> dict[str, float]:
    """How far each sender is under the target SNR: a client at its best AP, and an AP at its weakest client."""
    snrs_db = defaultdict(list)
    for link, snr in link_snr_db(config, found).items():
        if link in found.tones:
            snrs_db[link[0]].append(snr)
    return {
        name: TARGET_SNR_DB - (max(own) if found.roles[name].is_client else min(own))
        for name, own in snrs_db.items()
    }


def bounded_gains(config: Config, found: Survey, facts: dict[str, Any]) -> list[str]:
    """A line for each sender whose proposed gain cannot reach the target SNR."""
    lines = []
    for name, shortfall_db in _shortfalls_db(config, found).items():
        limit_db, top_db = facts[name]["limits"]["max_tx_gain_db"], facts[name]["tx_gain_range_db"][1]
        if (missing_db := round(facts[name]["tx_gain_db"]["got"] + shortfall_db - min(limit_db, top_db))) > 0:
            bound = (
                f"its node's limits.max_tx_gain_db of {limit_db:g}"
                if limit_db < top_db
                else "its highest gain"
            )
            lines.append(
                f"{name} stays {missing_db} dB under the target SNR of {TARGET_SNR_DB} dB, held by {bound}: "
                f"{'raise that, or ' * (limit_db < top_db)}attenuate less."
            )
    return lines


def propose_gains(config: Config, found: Survey, facts: dict[str, Any]) -> dict[str, dict[str, float]]:
    """Propose each radio's gains: TX gains for the target SNR, and then RX gains for the levels that will arrive."""
    proposed: dict[str, dict[str, float]] = defaultdict(dict)

    def move(name: str, way: str, change_db: float) -> float:
        low, high = facts[name][f"{way}_gain_range_db"]
        high = min(high, facts[name]["limits"]["max_tx_gain_db"]) if way == "tx" else high
        now = facts[name][f"{way}_gain_db"]["got"]
        proposed[name][f"{way}_gain_db"] = float(max(np.floor(min(round(now + change_db), high)), low))
        return proposed[name][f"{way}_gain_db"] - now

    raised_db = {name: move(name, "tx", more_db) for name, more_db in _shortfalls_db(config, found).items()}
    for name, noise in found.noise.items():
        levels = [
            level * from_db(raised_db[sender])
            for (sender, listener), level in found.signal.items()
            if listener == name and (sender, name) in found.tones
        ]
        if levels:
            in_phase = np.sqrt(np.concatenate(levels)).sum(0) ** 2 + noise
            move(name, "rx", TARGET_DBFS - to_db(float(in_phase.max())))
    for name, fault in found.faults.items():
        if fault.kind == "clipping" and name not in found.noise:
            move(name, "rx", BLIND_STEP_DB)
    return dict(proposed)
