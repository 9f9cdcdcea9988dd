"""The controller's modem for edge clients, over an air that keeps the orders and gives prepared reports."""

import numpy as np
import pytest
import torch

from otafl_hw.edge import recipes as r
from otafl_hw.edge.control.radio import hosted_modem
from phy.seams.air import ExchangeResult, Hosted, Levels
from phy.seams.phy import Burst, PieceId, Pilots
from phy.waveform.ranging import Ranging
from tests.link.support import bench

TONES = 52
GOOD = r.Reading(noise=2e-9, error=(1e-10,), mse=0.25, spoiled=True, logs={"gain": 3.0})
CHANNEL = np.full(TONES, 1e-3j, np.complex64)


class PreparedAir:
    def __init__(self, reports=(), faults=()):
        self.levels = {name: Levels(30, 0) for name in ("ap0", "ue0", "ue1", "ue2")}
        self.orders, self._result = [], ExchangeResult({}, dict(faults), reports=dict(reports))

    def now(self):
        return 0

    def next_tick(self, sending):
        return 1000

    def order(self, orders):
        self.orders.append(orders)
        return len(self.orders)

    def result(self, ticket):
        return self._result


def modem(air):
    network = {"network.clients": 3, "network.aps": 1, "network.antennas": 1}
    return hosted_modem(air, bench(network), Ranging())


def report(reading=GOOD, channel=CHANNEL):
    return Hosted(reading.model_dump_json().encode(), channel)


def broadcast(air):
    phy, pilots = modem(air), Pilots(0.01, precoded=True)
    band, beam = phy.band("downlink", 100), torch.full((1, 1), 0.1 + 0j)
    burst = Burst("downlink", np.array([0, 2]), band, pilots, 100, beam, piece=PieceId(7, 0, 1.0))
    return phy.transmit(burst, torch.ones(1, 100, dtype=torch.complex64)).trace()


def test_each_client_is_sent_its_own_place_and_precoder_in_each_queued_burst():
    phy = modem(air := PreparedAir())
    band, precoder = phy.band("uplink", 100), torch.tensor([[1j, 2j]])
    for index in range(2):
        piece = PieceId(7, index)
        phy.transmit(Burst("uplink", np.array([0, 2]), band, Pilots(0.25), 100, precoder, piece=piece))
    assert len(air.orders) == 2
    for index, orders in enumerate(air.orders):
        assert orders.keys() == {"ap0", "ue0", "ue2"} and orders["ap0"].hosted is None
        for place, order in enumerate([orders["ue0"], orders["ue2"]]):
            job = r.Recipe.model_validate_json(order.hosted.text).job
            assert job == r.Send(
                streams=2, place=place, pilot=0.5, piece=r.NamedPiece(payload=7, index=index)
            )
            assert order.hosted.values.tolist() == [(place + 1) * 1j]
            assert not order.samples.any()


def test_the_hosts_reports_on_a_broadcast_are_in_its_trace():
    trace = broadcast(PreparedAir({"ue0": report(), "ue2": report(channel=2 * CHANNEL)}))
    assert trace.verdict.faults == {}
    assert (trace.readings[2].mse, trace.readings[2].spoiled, trace.readings[2].logs) == (
        0.25,
        True,
        GOOD.logs,
    )
    np.testing.assert_array_equal(trace.reading.channel[:, 0, 0], [CHANNEL, 2 * CHANNEL])


@pytest.mark.parametrize(
    "bad",
    [
        Hosted(b""),
        report(channel=CHANNEL[1:]),
        report(channel=CHANNEL * np.nan),
        report(r.Reading(noise=1, error=())),
    ],
    ids=["no text", "short channel", "NaN", "no error"],
)
def test_a_malformed_report_is_the_fault_of_its_client_alone(bad):
    trace = broadcast(PreparedAir({"ue0": report(), "ue2": bad}))
    assert trace.verdict.faults == {"ue2": "its client's report is malformed"}
    assert trace.readings.keys() == {0}


@pytest.mark.parametrize(("failed", "blamed"), [({}, {"ue0", "ue2"}), ({"ap0": "it was late"}, {"ap0"})])
def test_clients_that_heard_nothing_are_blamed_only_if_an_ap_sent(failed, blamed):
    deaf = report(r.Reading(noise=1, error=(1,), fault="it heard no pilots"))
    assert broadcast(PreparedAir({"ue0": deaf, "ue2": deaf}, failed)).verdict.faults.keys() == blamed
