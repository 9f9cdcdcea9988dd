"""The virtual device punishes what a real one does, or passing on it would prove nothing."""

from contextlib import closing

import numpy as np
import pytest

from otafl_hw.hardware.settings import LabSettings
from otafl_hw.virtual_lab import types
from otafl_hw.virtual_lab.air import SharedAir
from otafl_hw.virtual_lab.connection import AirConnection
from otafl_hw.virtual_lab.usrp import VirtualUsrp
from tests.hardware.labs import CARRIER, MARGIN, RATE, burst, fit, flat, medium_of


class Device:
    def __init__(self, path, name, channels):
        self.usrp = usrp = VirtualUsrp("", AirConnection(path, name), types.UHD.types)
        self.arguments = types.StreamArgs("fc32", "sc16")
        self.arguments.channels = list(range(channels))
        self.rx, self.tx = usrp.get_rx_stream(self.arguments), usrp.get_tx_stream(self.arguments)
        for channel in range(channels):
            usrp.set_rx_antenna("TX/RX", channel)
            usrp.set_rx_gain(usrp.model.nominal_gain_db["rx"], channel)
            usrp.set_tx_gain(usrp.model.nominal_gain_db["tx"], channel)
            usrp.set_rx_freq(types.TuneRequest(CARRIER), channel)
            usrp.set_tx_freq(types.TuneRequest(CARRIER), channel)
        usrp.set_time_now(types.TimeSpec(0))

    def send(self, samples, tick, timed=True):
        metadata = types.TXMetadata(timed, True, True, types.TimeSpec.from_ticks(tick, RATE))
        return self.tx.send(samples, metadata)

    def events(self):
        event, names = types.TXAsyncMetadata(), []
        while self.tx.recv_async_msg(event, 0):
            names.append(event.event_code.name)
        return names

    def receive(self, tick, count=2000 + 2 * MARGIN, timeout=1.0):
        time = types.TimeSpec.from_ticks(tick - MARGIN, RATE)
        self.rx.issue_stream_cmd(types.StreamCMD(types.StreamMode.num_done, count, False, time))
        samples, self.metadata = np.zeros((2, count), np.complex64), types.RXMetadata()
        samples = samples[:, : self.rx.recv(samples, self.metadata, timeout)]
        samples[:, :30] = 0
        return samples


@pytest.fixture
def radios(folder, request):
    config = flat(getattr(request, "param", {}))
    with closing(SharedAir(LabSettings.of(config), medium_of(config), folder / "air")):
        yield Device(folder / "air", "ue0", 1), Device(folder / "air", "ap0", 2)


def test_a_late_burst_is_dropped_while_send_succeeds(radios):
    client, ap = radios
    client.usrp.air.sleep(0.02)
    assert client.send(burst(), 10_000) == 2000
    assert client.events()[0] == "time_error"
    assert fit(ap.receive(10_000), burst())[1] > 0.9


def test_without_has_time_spec_a_burst_goes_at_once(radios):
    client, ap = radios
    client.usrp.air.sleep(0.001)
    client.send(burst(), 50_000, timed=False)
    assert fit(ap.receive(1000), burst())[1] < 0.05


def test_an_unpadded_burst_loses_its_ends(radios):
    client, ap = radios
    client.send(np.full((1, 2000), 0.2, np.complex64), 10_000)
    level = abs(ap.receive(10_000)[0])
    assert max(level[MARGIN + 5], level[MARGIN + 1995]) < 0.1 * level[1000]


@pytest.mark.parametrize("spoil", [lambda x: x.astype(complex), lambda x: np.repeat(x, 2, 1)[:, ::2]])
def test_a_wrong_buffer_sends_garbage(radios, spoil):
    client, ap = radios
    client.send(spoil(burst()), 10_000)
    assert fit(ap.receive(10_000), burst())[1] > 0.9


def test_calls_return_short_and_time_out_before_the_lead_has_passed(radios):
    client, ap = radios
    assert client.send(burst(20_000), 10_000) < 20_000
    assert 0 < ap.receive(10_000, 20_000).shape[1] < 20_000
    assert client.receive(500_000, timeout=0.1).size == 0
    assert client.metadata.error_code.name == "timeout"


def test_two_channels_need_a_time_and_appending_channels_does_nothing(radios):
    ap = radios[1]
    with pytest.raises(RuntimeError):
        ap.rx.issue_stream_cmd(types.StreamCMD(types.StreamMode.num_done, 10))
    ap.arguments.channels.append(2)
    assert ap.arguments.channels == [0, 1]


def test_a_second_streamer_or_time_setting_breaks_it(radios):
    ap = radios[1]
    with pytest.raises(RuntimeError):
        ap.usrp.get_rx_stream(ap.arguments)
    ap.usrp.set_time_now(types.TimeSpec(0))
    assert ap.receive(10_000).size == 0


def test_a_b210_refuses_two_receivers_with_one_transmitter(radios):
    ap = radios[1]
    usrp = VirtualUsrp("", ap.usrp.air, types.UHD.types)
    usrp.get_rx_stream(ap.arguments)
    with pytest.raises(RuntimeError, match="B210"):
        usrp.get_tx_stream(types.StreamArgs("fc32", "sc16"))


def test_changing_a_source_loses_the_time(radios):
    usrp = radios[0].usrp
    usrp.set_clock_source("external")
    assert usrp.get_time_now().to_ticks(RATE) != 0


@pytest.mark.parametrize("radios", [{"usrp.virtual_model": "x310"}], indirect=True)
def test_with_the_digital_mixer_in_use_the_phase_depends_on_the_start(radios):
    client, ap = radios
    client.send(burst(), 10_000)
    first = fit(ap.receive(10_000), burst())[0]
    client.send(np.pad(burst(), ((0, 0), (200, 0))), 20_000 - 200)
    second = fit(ap.receive(20_000), burst())[0]
    turn = 2 * np.pi * client.usrp.chains["tx"][0].mixer_hz * 200 / RATE
    assert abs(turn) > 0.1 and np.angle(second / first / np.exp(1j * turn)) == pytest.approx(0, abs=0.01)
