"""The controller's modem for edge clients: it orders their bursts by recipe, and never sees their samples."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import ValidationError

from otafl_hw.build.backends import modem_over
from otafl_hw.config.schema import Config
from otafl_hw.edge import recipes as r
from phy.seams.air import Air, Hosted, client_name
from phy.seams.grid import FrameJob, HostReading
from phy.seams.phy import Burst
from phy.waveform.clocks import BeaconEstimate, Track
from phy.waveform.framed import FramedPhy
from phy.waveform.ranging import Ranging

NO_VALUES = np.zeros(0, np.complex64)
MAX_CHANNEL_GAIN = 1e6
"""A report with a larger channel amplitude than this is malformed."""


def hosted_modem(air: Air, config: Config, ranging: Ranging) -> FramedPhy:
    """A `Phy` over `air` in which every client's modem runs on that client's host."""
    hosts = {client_name(client): RecipeHost(client) for client in range(config.network.clients)}
    return modem_over(air, config, ranging, hosts)


@dataclass(frozen=True)
class RecipeHost:
    """Writes the recipes for one edge client's modem, and parses its reports, as a `ModemHost`."""

    client: int

    def frame(self, track: Track, job: FrameJob) -> Hosted:
        burst = job.burst
        piece = r.NamedPiece(**vars(burst.piece)) if burst.piece else None
        pilot, repeats = job.pilot_amplitude, burst.pilots.repeats
        if burst.direction == "downlink":
            how: dict[str, Any] = {"precoded": burst.pilots.precoded, "reports_channel": job.wants_channel}
            return _recipe(track, r.Read(pilot=pilot, repeats=repeats, piece=piece, **how))
        place = burst.clients.tolist().index(self.client)
        own: dict[str, Any] = {
            "place": place,
            "sharing": _shared_pilot(burst, place),
            "shape": _own_shape(burst, place),
        }
        send = r.Send(streams=len(burst.clients), pilot=pilot, repeats=repeats, piece=piece, **own)
        precoder = NO_VALUES if burst.precoder is None else burst.precoder[:, place].numpy(force=True)
        return _recipe(track, send, precoder)

    def send_beacon(self, track: Track, short: bool) -> Hosted:
        return _recipe(track, r.Beacon(short=short))

    def hear_beacon(self, track: Track, short: bool, margin: int) -> Hosted:
        return _recipe(track, r.Watch(margin=margin) if short else r.Search(margin=margin))

    def beacon_estimate(self, report: Hosted) -> BeaconEstimate | None:
        try:
            found = r.BeaconReport.validate_json(report.text)
        except ValidationError:
            return None
        return BeaconEstimate(*found) if found else None

    def reading(self, report: Hosted) -> HostReading | None:
        try:
            reading = r.Reading.model_validate_json(report.text)
        except ValidationError:
            return None
        if not (abs(report.values) < MAX_CHANNEL_GAIN).all():
            return None
        return HostReading(channel=report.values, **dict(reading))


def _shared_pilot(burst: Burst, place: int) -> r.SharedPilot | None:
    if (sharing := burst.sharing) is None:
        return None
    return r.SharedPilot(
        pilots=sharing.pilots,
        pilot=int(sharing.pilot[place]),
        mark_tones=sharing.mark_tones,
        hop=sharing.hop,
        precoded=burst.pilots.precoded,
    )


def _own_shape(burst: Burst, place: int) -> r.OwnShape | None:
    if (shape := burst.shape) is None:
        return None
    return r.OwnShape(
        kind=shape.kind, key=shape.key, delay=0 if shape.delays is None else float(shape.delays[place])
    )


def _recipe(track: Track, job: r.Job, values: np.ndarray = NO_VALUES) -> Hosted:
    clock = (float(track.ahead), float(track.phase), float(track.offset_hz))
    recipe = r.Recipe(tick=int(track.tick), track=clock, job=job)
    return Hosted(recipe.model_dump_json(exclude_none=True).encode(), values)
