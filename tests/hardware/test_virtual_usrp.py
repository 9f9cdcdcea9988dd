"""The virtual device punishes what a real one does, or passing on it would prove nothing."""

from contextlib import closing

import numpy as np
import pytest

from otafl_hw.hardware.node.usrp_driver import STREAM_OPTIONS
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
        self.arguments.args = STREAM_OPTIONS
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


@pytest.mark.parametrize(
    ("radios", "events", "sends_the_rest"),
    [({}, ["time_error"], False), ({"usrp.virtual_model": "x310"}, ["time_error"] * 2 + ["burst_ack"], True)],
    indirect=["radios"],
)
def test_send_succeeds_with_a_late_burst_of_which_only_an_x310_radiates_the_rest(
    radios, events, sends_the_rest
):
    client, ap = radios
    client.usrp.air.sleep(0.013)
    assert client.send(burst(8000), 10_000) == 8000
    assert client.events() == events
    power = abs(ap.receive(10_000, 8000)[0]) ** 2
    assert (power[5000:].mean() > 100 * power[100:4000].mean()) == sends_the_rest


@pytest.mark.parametrize(
    ("clock_hz", "share"), [(16e6, 0), (30.72e6, 7.8e-10), (15.36e6, 7.8e-10), (23.04e6, 7.3e-9)]
)
def test_a_b210_rounds_its_master_clock(radios, clock_hz, share):
    usrp = VirtualUsrp(f"master_clock_rate={clock_hz}", radios[0].usrp.air, types.UHD.types)
    usrp.set_rx_rate(clock_hz / 16)
    assert usrp.get_rx_rate() / (clock_hz / 16) - 1 == pytest.approx(share, rel=0.01)


@pytest.mark.parametrize("radios", [{"usrp.virtual_model": "x310"}], indirect=True)
def test_a_ubx_now_and_then_denies_its_lock(radios):
    usrp = radios[0].usrp
    usrp.air.sleep(0.1)
    assert 0.8 < np.mean([usrp.get_tx_sensor("lo_locked").to_bool() for _ in range(50)]) < 1


def test_a_b210s_receive_phase_turns_over_between_two_gains(radios):
    (client, ap), gains = radios, []
    for place, gain_db in enumerate((32, 33, 34), 1):
        ap.usrp.set_rx_gain(gain_db)
        client.send(burst(), place * 10_000)
        gains.append(fit(ap.receive(place * 10_000), burst())[0][0] / 10 ** (gain_db / 20))
    assert np.divide(gains, gains[0]) == pytest.approx([1, 1, -1], abs=0.02)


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
