"""The twin of a lab: a simulator's config that reproduces its measured channels, noise and oscillators."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from otafl_hw.config.schema import Config
from otafl_hw.preflight.diagnosis import frequency_offsets
from otafl_hw.preflight.result import Preflight
from otafl_hw.preflight.sounding import Sounding
from otafl_hw.preflight.stability import Walk
from otafl_hw.preflight.survey import Prober, Survey
from otafl_hw.storage.reading import write_yaml
from phy.units import to_db
from sim_backend.channels import files


def oscillator_figures(config: Config, found: Survey, walk: Walk) -> dict[str, float]:
    """The measured oscillators as keys of `impairments`. Each of a link's two gets half of the link's variance."""
    tones = found.tones.values()
    jitter_rad2 = np.average([tone.jitter_rad2 for tone in tones], weights=[tone.snr**2 for tone in tones])
    offset_hz = max(map(abs, frequency_offsets(found).values())) * (config.clock != "shared")
    figures = {
        "frequency_offset_ppm": 1e6 * offset_hz / config.ofdm.carrier_hz,
        "phase_walk_deg_sqrt_s": math.degrees((walk.phase_rad2_s / 2) ** 0.5),
        "frequency_walk_hz_sqrt_s": (walk.frequency_hz2_s / 2) ** 0.5 * (config.clock != "shared"),
        "jitter_deg": math.degrees((max(jitter_rad2, 0) / 2) ** 0.5),
        "drift_deg_s": math.degrees(walk.drift_rad_s * (3 / 2) ** 0.5),
    }
    return {key: float(f"{value:.3g}") for key, value in figures.items()}


def channels_file(twin: Path) -> Path:
    """The path of the channel file that lies beside a twin's config."""
    return twin.with_name(f"{twin.stem}-channels.npz")


def write_twin(path: Path, prober: Prober, soundings: list[Sounding], measured: Preflight) -> None:
    """Write the twin's config and channel file. soundings: the uplink's, and the downlink's if the APs can send."""
    lab, config = prober.lab, prober.config
    # Round r of a run takes draw r, and the first sounding was of round 1.
    files.save_channel(channels_file(path), *([*each.draws[-1:], *each.draws[:-1]] for each in soundings))
    noise_dbm = {name: round(to_db(mw), 2) for each in soundings for name, mw in each.noise_mw.items()}
    # The measured channels hold the radios' timing errors and their chains' gains.
    impairments: dict[str, Any] = {"timing_offset_samples": 0, **measured.oscillator, "noise_dbm": noise_dbm}
    impairments["full_scale_dbm"] = max(levels.full_scale_dbm for levels in lab.levels.values())
    if config.clock != "free":
        impairments["clock_offset_s"] = 0
    data = config.model_dump(mode="json", exclude_defaults=True, exclude={"name", "usrp", "radios", "record"})
    data |= {
        "backend": "sionna-waveform",
        "network": config.network.model_dump(
            include={"clients", "client_radios", "aps", "antennas"}, exclude_none=True
        ),
        "channel": {"model": "file", "file": channels_file(path).name},
        "impairments": impairments,
        "hosts": config.hosts.model_dump(exclude_defaults=True) | measured.hosts,
    }
    if config.beams.design == "reciprocal":
        data["channel"]["reciprocal"] = True
    if lead := config.usrp.model_dump(include={"lead_time_s"}, exclude_defaults=True):
        data["usrp"] = lead
    kind = "virtual lab" if config.usrp.virtual else "lab"
    path.write_text(
        f"# The twin of a {kind}, as `otafl check` measured it.\n{write_yaml(data)}", encoding="utf-8"
    )
