import numpy as np
import torch

from fl import state
from otafl_hw.storage.tensors import read_tensors, write_tensors


def test_complex_doubles_come_back_from_a_file_as_they_were(tmp_path):
    phases = np.exp(1j * np.arange(3))
    kept = {"array": phases, "scalar": phases[1], "number": 2j, "tensors": [torch.from_numpy(phases).conj()]}
    write_tensors(tmp_path / "saved", state.pack({("server", ""): kept}))
    (restored,) = state.unpack(read_tensors(tmp_path / "saved")).values()
    assert [type(each) for each in restored.values()] == [type(each) for each in kept.values()]
    np.testing.assert_array_equal(restored.pop("array"), phases, strict=True)
    assert torch.equal(restored.pop("tensors")[0], kept["tensors"][0])
    assert restored == {"scalar": phases[1], "number": 2j}
