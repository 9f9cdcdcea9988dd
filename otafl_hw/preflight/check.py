"""The pre-flight test's steps, in order. After a fault, the steps that need a working link are left out."""

import math
import tempfile
from contextlib import closing
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from fl.vectors import length_of
from otafl_hw.build.backends import modem_over, open_lab, ranging_over, timing_budget_of
from otafl_hw.build.parts import link_parts, link_settings
from otafl_hw.config.load import load_config
from otafl_hw.config.schema import Config
from otafl_hw.measure import measure_link, run_trials, summarise
from otafl_hw.preflight.clients import ClientCheck
from otafl_hw.preflight.diagnosis import (
    bounded_gains,
    diagnose,
    frequency_offsets,
    link_snr_db,
    propose_gains,
)
from otafl_hw.preflight.figures import phase_figure, response_figure, snr_figure
from otafl_hw.preflight.latency import measure_network, measure_turnaround
from otafl_hw.preflight.result import Preflight
from otafl_hw.preflight.self_test import self_test
from otafl_hw.preflight.sounding import sound
from otafl_hw.preflight.stability import HOLD_DEG, Stability, measure_stability
from otafl_hw.preflight.survey import Prober, Survey, survey
from otafl_hw.preflight.twin import channels_file, oscillator_figures, write_twin
from otafl_hw.round.link import Link, local_clients
from otafl_hw.round.server import LinkState
from otafl_hw.validation import check_config
from phy.errors import InputError, LinkError
from phy.settings import Direction
from phy.units import to_db
from phy.waveform.framed import FramedPhy
from phy.waveform.ranging import Ranging

VALUES_IN_ALL = 10**6
"""A large model is tried for fewer rounds, so that they carry about this many values. It gets at least two."""
WORST_NMSE_DB = -10
"""A lab is not ready if a configured scheme's measured error is over this."""
MAX_NOTES = 10
PREDICTED = ("mrc", "mmse", "aligned")
"""The uplink schemes whose error is predicted on the twin, beside the configured one."""
LEAD_MARGIN = 2
"""The factor of safety on the longest time that an exchange took to build and send off."""
HOSTS_MARGIN = 1.5
"""The factor of safety on a host's measured times, since it is now and then slower than in a few tries."""


def check_lab(
    config: Config | str | PathLike[str],
    out: str | PathLike[str] | None = None,
    *,
    twin: str | PathLike[str] | None = None,
    rounds: int = 20,
) -> Preflight:
    """Test a lab's radios, hosts and link, and write `check.html` in `out`, by default runs/NAME-check.

    twin: where to save a simulator's config that reproduces the lab. rounds: how many to sound and to try.
    """
    config = load_config(config)
    if config.backend != "usrp":
        raise InputError(f"backend: only `usrp` has a pre-flight test, not `{config.backend}`")
    size = length_of(check_config(config, "check lab").shapes)
    trials = min(rounds, max(2, VALUES_IN_ALL // size))
    folder = Path(out or f"runs/{Path(config.name).name}-check")
    twin_path = Path(twin) if twin else None
    _make_room(folder, twin_path)
    figures: dict[str, Figure] = {}
    clients = ClientCheck(config) if config.at_edge else None
    with tempfile.TemporaryDirectory() as scratch:
        path = twin_path or Path(scratch) / "twin.yaml"
        with closing(open_lab(config, clients=clients and clients.local_files(Path(scratch)))) as lab:
            if not lab.faults:
                lab.start_round(1)
            prober = Prober(lab, config)
            ranging = ranging_over(lab, config, downlink=all(map(prober.transmits, prober.aps)))
            lab.correct_time(ranging.ahead)
            found = survey(prober)
            result = _judge(prober, found, ranging)
            result.values = size
            if result.links:
                figures["Uplink SNR"] = snr_figure(result.links)
            try:
                if not found.faults:
                    result.devices = self_test(prober)
                if result.ok:
                    _measure_hosts(prober, result)
                if result.ok:
                    phy = modem_over(lab, config, ranging)
                    _measure_link(prober, phy, found, result, figures, trials)
                    _make_twin(prober, phy, result, figures, path, rounds)
            except LinkError as error:
                result.problems.append(_one_line(error))
            if clients:
                clients.run(lab, result)
        if path.exists():
            result.twin = str(twin_path) if twin_path else None
            _predict(config, load_config(path), result, trials)
        else:
            result.notes.append("Predictions and the twin need a lab without faults.")
    result.write(folder / "check.html", f"Pre-flight test of {config.name}", figures)
    return result


def _make_room(folder: Path, twin: Path | None) -> None:
    """Make the output folders before the radios are opened. Refuses an unwritable one, or an existing twin."""
    try:
        for path in (twin, channels_file(twin)) if twin and twin.name else (twin,):
            if path and path.exists():
                raise InputError(f"the twin would replace {path}: remove it, or choose another name")
        for each in (folder, twin.parent) if twin else (folder,):
            each.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=each).close()
    except OSError as error:
        raise InputError(f"cannot write in {error.filename}: {error.strerror}") from error


def _judge(prober: Prober, found: Survey, ranging: Ranging) -> Preflight:
    """Begin the result from the survey: each radio's problems, facts and proposed gains, and each link's SNR."""
    lab, config = prober.lab, prober.config
    facts = lab.describe()["radios"]
    problems = diagnose(config, found) | {name: [fault.message] for name, fault in lab.faults.items()}
    measured: dict[str, dict[str, Any]] = {
        "noise_dbfs": {name: [to_db(float(each)) for each in noise] for name, noise in found.noise.items()},
        "frequency_offset_hz": frequency_offsets(found),
        "proposed": propose_gains(config, found, facts),
        "advance_samples": ranging.advances,
    }
    radios = {
        name: {"problems": problems.get(name, []), "reachable": "limits" in own, **own}
        | {key: values[name] for key, values in measured.items() if name in values}
        for name, own in facts.items()
    }
    snr_db, delays = link_snr_db(config, found), {link: own.first for link, own in ranging.profiles.items()}
    links = [
        {"client": client, "ap": ap, "uplink_snr_db": snr, "downlink_snr_db": snr_db.get((ap, client))}
        | {"delay_samples": delays.get((client, ap))}
        for (client, ap), snr in snr_db.items()
        if client in prober.clients
    ]
    notes = ranging.notes + bounded_gains(config, found, facts)
    return Preflight(config.usrp.virtual, radios, notes=notes, links=links)


def _measure_link(
    prober: Prober, phy: FramedPhy, found: Survey, result: Preflight, figures: dict[str, Figure], trials: int
) -> None:
    """Measure the oscillators and the configured schemes, and judge whether they suit each other."""
    config, stability = prober.config, measure_stability(prober, found)
    figures["Phase"] = phase_figure(stability)
    result.oscillator = oscillator_figures(config, found, stability.pooled)
    delay_s = _try_the_link(prober, phy, result, trials)
    _judge_phase(config, stability, delay_s, result)
    _judge_lead_time(prober, result)
    _propose_hosts(config, result)


def _make_twin(
    prober: Prober, phy: FramedPhy, result: Preflight, figures: dict[str, Figure], twin: Path, rounds: int
) -> None:
    """Sound the channels, draw them, and write the simulator's config that reproduces them at `twin`."""
    aps_send = all(map(prober.transmits, prober.aps))
    directions: list[Direction] = ["uplink", "downlink"] if aps_send else ["uplink"]
    soundings = [sound(phy, prober, direction, rounds) for direction in directions]
    figures["Channels"] = response_figure(soundings[0], prober.config.ofdm)
    if not aps_send:
        result.notes.append("An AP only listens, so the twin's downlink is not measured.")
    write_twin(twin, prober, soundings, result)


def _measure_hosts(prober: Prober, result: Preflight) -> None:
    """Measure the turnaround and the network, and report each node that is slower than the config plans for."""
    planned, turnaround = prober.config.hosts, measure_turnaround(prober)
    network = {key: float(f"{value:.2g}") for key, value in measure_network(prober).items()}
    result.hosts = {"planning_s": planned.planning_s} | network | {"turnaround_s": turnaround.seconds}
    task = "begin an order" if prober.config.clock == "shared" else "follow a beacon"
    for name in sorted(turnaround.too_slow):
        result.radios[name]["problems"].append(
            f"its node, with driver {result.radios[name]['driver']}, cannot {task} within "
            f"{1e3 * planned.turnaround_s:g} ms: set hosts.turnaround_s: {HOSTS_MARGIN * turnaround.seconds:.2g}"
        )


def _propose_hosts(config: Config, result: Preflight) -> None:
    """Add notes with the `hosts` and `impairments` to set for this lab."""
    margin = 1 if config.usrp.virtual else HOSTS_MARGIN
    proposed = {key: value * margin ** (-1 if "bits" in key else 1) for key, value in result.hosts.items()}
    result.notes.append(f"For these hosts, set hosts: {_flow(proposed)}")
    if config.clock != "shared":
        walks = {key: value for key, value in result.oscillator.items() if "walk" in key}
        result.notes.append(f"To size the bursts for these oscillators, set impairments: {_flow(walks)}")


def _flow(figures: dict[str, float]) -> str:
    """Format figures as a YAML mapping on one line."""
    return "{" + ", ".join(f"{key}: {value:.3g}" for key, value in figures.items()) + "}"


def _judge_phase(config: Config, stability: Stability, delay_s: float, result: Preflight) -> None:
    """Report each client whose phase drifts too fast for the scheme.

    delay_s: the time from a sounding to its data. Without a shared clock, the phase need only hold from a beacon.
    """
    since, advice = "sounding", "lower usrp.lead_time_s, check the 10 MHz cables"
    if config.clock != "shared":
        since, advice = "beacon", "lower hosts.turnaround_s or ofdm.burst_symbols, share a clock"
        band = timing_budget_of(config).band(config.ofdm, "uplink")
        delay_s = config.hosts.turnaround_s + (band.coherent_symbols or 0) * config.ofdm.symbol_s
    sounds = link_parts(config).scheme.sounds
    for name, walk in stability.walks.items():
        result.radios[name]["phase_holds_s"] = walk.holds_s
        if walk.holds_s < delay_s and sounds:
            result.radios[name]["problems"].append(
                f"its phase holds within {HOLD_DEG} degrees for {1e3 * walk.holds_s:.0f} ms, but data "
                f"follows a {since} by {1e3 * delay_s:.0f} ms: {advice}, or set "
                "uplink.scheme: mmse, whose clients take turns in groups"
            )


def _try_the_link(prober: Prober, phy: FramedPhy, result: Preflight, rounds: int) -> float:
    """Measure the configured schemes on the radios. Returns the time from a sounding to its data, in seconds."""
    lab, config = prober.lab, prober.config
    parts, settings = link_parts(config), link_settings(config)
    link = Link(phy, settings, LinkState(local_clients(config.network.clients, parts, settings), parts))
    lab.longest_load_s, usual_s = 0.0, timing_budget_of(config).round_trip_s
    lab.plannings_s.clear()
    try:
        figures = summarise(run_trials(link, rounds, result.values))
    except LinkError as error:
        result.problems.append(_one_line(error))
        return usual_s
    result.measured_nmse_db = _errors(config, figures)
    result.notes += figures["notes"][:MAX_NOTES]
    if lab.plannings_s:
        result.hosts["planning_s"] = min(round(float(np.quantile(lab.plannings_s, 0.9)), 3), 2)
    for scheme, nmse_db in result.measured_nmse_db.items():
        if nmse_db > WORST_NMSE_DB and (parts.scheme.linear or scheme == config.downlink.scheme):
            why = "see the notes above, take the proposed gains, or choose a scheme that is predicted to do better"
            result.problems.append(
                f"`{scheme}` has an NMSE of {nmse_db:.1f} dB, over {WORST_NMSE_DB} dB: {why}"
            )
    return figures.get("sounding_delay_s", usual_s)


def _judge_lead_time(prober: Prober, result: Preflight) -> None:
    """Compare `usrp.lead_time_s` with the shortest safe one. In a virtual lab, building a burst takes no time."""
    usrp = prober.config.usrp
    building_s = 0 if usrp.virtual else LEAD_MARGIN * prober.lab.longest_load_s
    at_node_s = HOSTS_MARGIN * (result.hosts["message_s"] + result.hosts["turnaround_s"])
    result.shortest_lead_time_s = shortest_s = math.ceil(1e3 * (building_s + at_node_s)) / 1e3
    words = f"The shortest safe usrp.lead_time_s on these hosts is {shortest_s:g}; it is set to {usrp.lead_time_s:g}"
    if usrp.lead_time_s < shortest_s:
        result.problems.append(f"{words}: raise it")
    else:
        result.notes.append(f"{words}.")


def _errors(config: Config, figures: dict[str, float]) -> dict[str, float]:
    """The NMSE in dB of the config's uplink and downlink, by their schemes' names. `ideal` is left out."""
    schemes = {"uplink_nmse_db": config.uplink.scheme, "downlink_nmse_db": config.downlink.scheme}
    return {scheme: figures[key] for key, scheme in schemes.items() if scheme != "ideal"}


def _predict(config: Config, twin: Config, result: Preflight, rounds: int) -> None:
    """Predict each scheme's NMSE on the twin: the configured ones as they are set, others with their defaults."""
    variants = [twin] + [
        load_config(twin, {"uplink.scheme": scheme, "downlink.scheme": "ideal", "beams.design": "unbiased"})
        for scheme in PREDICTED
        if scheme != config.uplink.scheme
    ]
    for variant in variants:
        try:
            result.predicted_nmse_db |= _errors(variant, measure_link(variant, rounds, size=result.values))
        except (InputError, LinkError) as error:
            result.notes.append(f"`{variant.uplink.scheme}` would fail: {_one_line(error)}")


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())
