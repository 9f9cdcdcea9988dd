"""The stand-in refuses what CUDA refuses, and allows what it allows."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tests.devices.stand_in import Misplaced, gpus

REFUSED = {
    "sum": lambda there, here: there + here,
    "other GPU": lambda there, here: there * here.to("cuda"),
    "number from a GPU": lambda there, here: there.sum() * here,
    "into a number": lambda there, here: here.sum().add_(there.sum()),
    "cat": lambda there, here: torch.cat([there, here]),
    "stack of numbers": lambda there, here: torch.stack([there[0], here[0]]),
    "numpy": lambda there, here: there[1:].detach().numpy(),
    "asarray": lambda there, here: np.asarray(there),
    "array": lambda there, here: there * np.ones(3),
    "indices": lambda there, here: here[there.long()],
    "index_select": lambda there, here: there.index_select(0, here.long()),
    "scatter": lambda there, here: there.__setitem__([0, 1, 2], here),
    "integers": lambda there, here: there.long() @ there.long(),
    "unordered sum": lambda there, here: there.index_add_(0, there.long(), there.clone()),
    "cumsum": lambda there, here: there.cumsum(0),
    "layer": lambda there, here: torch.nn.Linear(3, 1)(there),
    "CPU generator": lambda there, here: torch.rand(3, device=there.device, generator=torch.Generator()),
    "GPU generator": lambda there, here: torch.rand(3, generator=torch.Generator("cuda:1")),
    "thread": lambda there, here: ThreadPoolExecutor(1).submit(lambda: there + here).result(),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cuda_refuses_is_refused(name):
    with gpus(), pytest.raises(Misplaced):
        REFUSED[name](torch.ones(3, device="cuda:1"), torch.ones(3))


def test_results_and_gradients_are_where_cuda_would_put_them():
    with gpus():
        here, layer = torch.ones(3), torch.nn.Linear(3, 1).to("cuda:1")
        there = here.to("cuda:1")
        there[:] = 2 * here
        layer(there).backward()
        moved = there[here.long()], there * here.sum(), there.new_zeros(2), here.to(there), layer.weight.grad
        assert {str(each.device) for each in moved} == {"cuda:1"}
        assert here.is_cpu and there.cpu().is_cpu and here.tolist() == [1] * 3
        assert there.numpy(force=True).tolist() == [2] * 3


def test_each_device_has_a_global_generator_of_its_own():
    with gpus():
        before = torch.get_rng_state()
        first = torch.nn.functional.dropout(torch.ones(99, device="cuda:1"))
        assert torch.equal(torch.get_rng_state(), before)
        assert not torch.equal(torch.nn.functional.dropout(torch.ones_like(first)), first)
