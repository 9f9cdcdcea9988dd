"""Checks that transmit powers leave enough room under a radio's full scale. Light to import."""

from collections.abc import Iterable
from typing import NamedTuple

from phy.settings import PILOT_BACKOFF_DB, Direction, DownlinkSettings, Ofdm, UplinkSettings


class Drive(NamedTuple):
    """A symbol's transmit power at one antenna, to be checked against full scale."""

    key: str
    """The config key that would lower this power."""
    power_dbm: float
    pilots: bool = False
    slack_db: float = 1e-3


def planned_drives(direction: Direction, link: UplinkSettings | DownlinkSettings) -> list[Drive]:
    """The data and pilot powers that the settings fix. Under `uplink.alpha` they depend on the symbols."""
    data = Drive(f"{direction}.power_dbm", link.power_dbm)
    pilots = Drive(f"{direction}.pilot_boost_db", link.power_dbm + link.pilot_boost_db, pilots=True)
    if isinstance(link, DownlinkSettings):
        return [] if link.scheme == "ideal" else [data, pilots]
    if link.alpha is not None:
        return []
    return [data, pilots] if link.pilot_power_dbm is None else [data]


def headroom_problems(drives: Iterable[Drive], ofdm: Ofdm, full_scale_dbm: float, whose: str) -> list[str]:
    """One message for each power whose peaks would clip. whose: the full scale's name in that message."""
    found = []
    for key, power_dbm, pilots, slack_db in drives:
        room_db = PILOT_BACKOFF_DB if pilots else ofdm.backoff_db
        if power_dbm > full_scale_dbm - room_db + slack_db:
            room = f"the {room_db} dB that pilots need" if pilots else "ofdm.backoff_db"
            found.append(
                f"{key}: {power_dbm:.4g} dBm is above {whose} less {room} ({full_scale_dbm - room_db:g} dBm)"
            )
    return found
