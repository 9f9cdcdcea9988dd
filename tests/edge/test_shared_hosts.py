"""Edge clients whose radios are channels of one device, and who so share one process."""

import pytest

import otafl_hw as ota
from tests.edge.benches import ALLOWED, PARTS, SMALL, check_residuals
from tests.edge.test_runs import FEEDBACK, distance_db
from tests.hardware.rig import Rig

VIRTUAL = SMALL | {"usrp.virtual": True, "training.rounds": 2}


def test_two_clients_on_one_device_learn_what_the_controller_would(tmp_path):
    """On free clocks, so that both also watch beacons and receive the model, each by its own recipes."""
    config = ota.load_config("lab-two-b210", VIRTUAL | FEEDBACK | {"edge.audit": True})
    edge = ota.run(config, tmp_path / "edge", report=False)
    exact = {"backend": "sionna-waveform", "uplink.scheme": "ideal", "downlink.scheme": "ideal"}
    central = ota.run(ota.load_config(config, exact), tmp_path / "central", report=False)
    assert all(record["uplink_nmse_db"] < -22 and not record["notes"] for record in edge.metrics)
    assert distance_db(edge, central) < -15
    check_residuals(edge.metrics)


@pytest.mark.parametrize("apart", [True, False])
def test_clients_of_one_host_train_on_its_own_data_only_if_each_has_its_own(tmp_path, apart):
    own = {"name": PARTS + "points", "options": {"count": 30, "seed": 0}}
    file = {"parts": ALLOWED, "folder": str(tmp_path / "host"), "data": own}
    file["data_of"] = {"ue1": own | {"options": {"count": 24, "seed": 1}}} if apart else {}
    with Rig(ota.load_config("lab-one-b210", VIRTUAL), {"ap0": file}, lease_s=600) as rig:
        direct = {f"radios.{name}.address": rig.nodes.addresses["ap0"] for name in rig.config.radios}
        config = ota.load_config(
            rig.config, direct
        )  # The rig's relay would merge the two clients' connections.
        if apart:
            run = ota.run(config, tmp_path / "run", report=False)
            sizes = [client["size"] for client in run.manifest["edge"]["clients"]]
            assert run.status == "finished" and sizes == [30, 24]
        else:
            with pytest.raises(ota.InputError, match="give each its own under `data_of`"):
                ota.run(config, tmp_path / "run", report=False)
