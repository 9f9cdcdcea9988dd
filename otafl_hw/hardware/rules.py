"""Checks that a config's `usrp` and `radios` sections can serve its network. Light to import."""

from collections.abc import Iterator
from itertools import combinations

from otafl_hw.hardware.addresses import is_local
from otafl_hw.hardware.settings import MAX_TIME_DOUBT_S, VIRTUAL_CHANNELS, Device, LabSettings, Sections
from otafl_hw.hardware.wire import MAX_CHANNELS
from phy.seams.air import roles_of

MAX_RADIOS = 256
MAX_VIRTUAL_RADIOS = 64


def problems(sections: Sections) -> list[str]:
    """A message for each problem in a lab's settings. Radios that the network does not use are ignored."""
    usrp, network = sections.usrp, sections.network
    count, most = network.transmitters + network.aps, MAX_VIRTUAL_RADIOS if usrp.virtual else MAX_RADIOS
    if count > most:
        advice = "network.client_radios puts the clients on fewer"
        return [f"network: {count} radios are more than this lab's limit of {most}; {advice}"]
    if network.antennas > MAX_CHANNELS:
        return [f"network.antennas: a radio has at most {MAX_CHANNELS}"]
    lab = LabSettings.of(sections)
    found = list(_names(sections, lab))
    if wrong := list(_channels(lab)):
        return found + wrong
    for device in lab.devices.values():
        found += _sharing(sections, lab, device)
        if usrp.virtual:
            found += _virtual(lab, device)
        if device.name in sections.radios and (not usrp.virtual or usrp.virtual_air):
            found += _reach(lab, device)
    if not usrp.virtual:
        found += _gains(sections, lab)
    if lab.clock == "free" and lab.hosts.message_s > MAX_TIME_DOUBT_S:
        found.append(f"hosts.message_s: free-running clocks need a network under {MAX_TIME_DOUBT_S:g} s")
    return list(dict.fromkeys(found))


def _names(sections: Sections, lab: LabSettings) -> Iterator[str]:
    """The radios that are misnamed, or that the network needs and the config lacks."""
    usrp, possible = lab.usrp, roles_of(MAX_RADIOS, MAX_RADIOS, 1)
    for name in sections.radios:
        if name not in possible:
            yield f"radios.{name}: radios are named ue0, ue1, ... and ap0, ap1, ..."
    for name in usrp.virtual_faults:
        if name not in lab.roles:
            yield f"usrp.virtual_faults.{name}: the network has no such radio"
    missing = [name for name in lab.roles if name not in sections.radios]
    if missing and (not usrp.virtual or usrp.virtual_air):
        hint = "" if usrp.virtual else ", or set usrp.virtual: true"
        if all(lab.roles[name].is_client for name in missing) and "ue0" not in missing:
            hint = (
                f", or set network.client_radios: {lab.roles[missing[0]].index}, so that clients share radios"
            )
        yield f"radios: the network needs {', '.join(missing)}: list each with its address{hint}"


def _channels(lab: LabSettings) -> Iterator[str]:
    """The radios whose `channels` do not match their antennas."""
    for name, role in lab.roles.items():
        if not len(set(channels := lab.channels(name))) == len(channels) == role.antennas:
            yield f"radios.{name}.channels: name one channel for each antenna, {role.antennas} in all"


def _sharing(sections: Sections, lab: LabSettings, device: Device) -> Iterator[str]:
    """The problems between the roles of one device."""
    for first, second in combinations(device.roles, 2):
        radios = lab.radios[first], lab.radios[second]
        common = sorted(set(lab.channels(first)) & set(lab.channels(second)))
        if not all(radio.channels for radio in radios):
            yield f"radios.{second}.address: {first} has it too. To share a device, each role names its `channels`"
        elif common and lab.roles[first].sends == lab.roles[second].sends:
            yield f"radios.{second}.channels: {first} has channel {common[0]} of the same device"
        elif common and sections.aps_send:
            yield (
                f"radios.{first}.channels: {second} sends on channel {common[0]}, so {first} can only listen. "
                "Set downlink.scheme: ideal, clock: shared and beams.design: unbiased, or give it channels of its own"
            )
        for key in ("key", "driver", "virtual_model"):
            if len({getattr(radio, key) for radio in radios} - {None}) > 1:
                yield f"radios.{second}.{key}: {first} is on the same device, and has another"


def _virtual(lab: LabSettings, device: Device) -> Iterator[str]:
    """The roles that ask for more channels than their virtual USRP has."""
    most = VIRTUAL_CHANNELS[device.virtual_model]
    for name, role in device.roles.items():
        if max(role.channels) >= most:
            key = f"radios.{name}.channels" if lab.radios[name].channels else "network.antennas"
            yield f"{key}: a virtual {device.virtual_model} has at most {most} channels, counted from 0"


def _reach(lab: LabSettings, device: Device) -> Iterator[str]:
    """The problems in reaching a device's node."""
    usrp, key = lab.usrp, f"radios.{device.name}"
    if device.address is None:
        yield f"{key}.address: say where its node listens, as tcp://HOST:PORT"
    elif (name := device.local_node) is None:
        if device.key is None and not is_local(device.address):
            yield f"{key}.key: any address but 127.0.0.1 needs the node's public key"
        if device.key and usrp.key is None:
            yield "usrp.key: radios with keys need the controller's secret key; see `otafl keys`"
    elif usrp.virtual_air:
        yield f"{key}.address: with usrp.virtual_air you start the nodes, so say where this one listens"
    elif name not in usrp.nodes:
        yield f"{key}.address: usrp.nodes has no entry {name!r}"


def _gains(sections: Sections, lab: LabSettings) -> Iterator[str]:
    """The real radios that lack a gain for a direction that they use."""
    for name in filter(sections.radios.__contains__, lab.roles):
        radio, is_client, one_way = lab.radios[name], lab.roles[name].is_client, lab.is_one_way(name)
        if radio.tx_gain_db is None and (is_client or (sections.aps_send and not one_way)):
            yield f"radios.{name}.tx_gain_db: this radio transmits, so give it a gain; start low"
        if radio.rx_gain_db is None and not (is_client and one_way):
            why = "its channel is no AP's, so it listens: " * (is_client and lab.device_of[name].duplex)
            yield f"radios.{name}.rx_gain_db: {why}give it a gain; `otafl check` proposes a better one"
