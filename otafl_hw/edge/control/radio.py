"""The controller's modem for edge clients: it orders their bursts by recipe, and never sees their samples."""

from dataclasses import dataclass

import numpy as np
from pydantic import ValidationError

from otafl_hw.build.backends import modem_over
from otafl_hw.config.schema import Config
from otafl_hw.edge import recipes as r
from phy.seams.air import Air, Hosted, client_name
from phy.seams.grid import FrameJob, HostReading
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
            return _recipe(track, r.Read(pilot=pilot, repeats=repeats, piece=piece))
        place = burst.clients.tolist().index(self.client)
        send = r.Send(streams=len(burst.clients), place=place, pilot=pilot, repeats=repeats, piece=piece)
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


def _recipe(track: Track, job: r.Job, values: np.ndarray = NO_VALUES) -> Hosted:
    clock = (float(track.ahead), float(track.phase), float(track.offset_hz))
    recipe = r.Recipe(tick=int(track.tick), track=clock, job=job)
    return Hosted(recipe.model_dump_json(exclude_none=True).encode(), values)
