"""The working model that clients train and the server evaluates, and its checks against the data."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fl.buffers import base_of, buffers_of, copy_of, find_base, same
from fl.data.samples import PADDING, Batch, Samples, are_classes, tensors_in
from fl.errors import TaskError, cause
from fl.logs import Log
from fl.losses import CrossEntropies, parts_of
from fl.objective import Loss, LossError, Objective
from fl.payload import ModelVector
from fl.seeding import seeded
from fl.trials import Trials

EVALUATION_BATCH = 100
"""The batch size of evaluation, small enough for a CNN's activations to stay in the CPU's cache."""
UNSAVED = "unsaved:"
"""The prefix, in a learner's state, of a buffer that the module's own `state_dict` leaves out."""
Metrics = Mapping[str, Callable[[Any, Any], Any]]
"""A user's metrics by name. Each maps the whole test set's scores and targets to one number."""


@dataclass(frozen=True)
class Evaluation:
    """A model's results on the test set. The accuracy is None unless the model classifies."""

    loss: float
    accuracy: float | None
    metrics: dict[str, float]


def module_state(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """The part of a learner's state that `module.load_state_dict` takes."""
    return {name: value for name, value in state.items() if not name.startswith(UNSAVED)}


class Learner:
    """A working model with its loss, checked against the data.

    It takes `model` over: that is moved to `device`, and its weights change with every call. Checks and evaluation
    run on a copy, so that nothing they see stays in the model.
    """

    def __init__(
        self,
        model: nn.Module,
        example: Samples,
        device: torch.device,
        loss: Loss | None = None,
        keeps_settings: bool = True,
    ) -> None:
        """Try the model on `example`, some training samples, and find which of its values go on the air.

        keeps_settings: False overrides layers in evaluation mode and a BatchNorm momentum of 0, as some stored runs
        did.
        """
        dtypes = {each.dtype for each in model.parameters() if each.requires_grad}
        if dtypes := dtypes - {torch.float32, torch.complex64}:
            raise TaskError(
                f"model: its trainable parameters must be float32 or complex64, not {dtypes.pop()}. Call "
                "model.float(), or .float() on the layers that train. training.precision sets the arithmetic"
            )
        if any(each.is_meta for each in model.parameters()):
            raise TaskError("model: its parameters are on the meta device, and have no values")
        self.model, self.device = model.to(device), device
        self.objective = Objective(model, loss, device)
        self.eval_mode_layers = [name for name, layer in model.named_modules() if not layer.training]
        """The names of the layers that stay in evaluation mode while the rest trains."""
        self.came_in_eval_mode = not any(layer.training for layer in model.modules())
        if self.came_in_eval_mode or not keeps_settings:
            self.eval_mode_layers = []
        self.set_training_mode()
        batch = self._trial_batch(example)
        self._kind = _kind_of(batch.targets)
        with seeded(np.random.default_rng(0), device):
            find_base(model, lambda probe: self._probe(probe, batch))
        self._try(tried := copy_of(model, evaluating=True), example, batch, False)
        built = [name for name, each in model.named_parameters() if not nn.parameter.is_lazy(each)]
        if built != [name for name, _ in tried.named_parameters()]:  # its first pass makes some layers
            self.model = tried
            self.set_training_mode()
        self._try(copy_of(self.model), example, batch, True)
        if others := {name for name, each in self.model.state_dict().items() if not isinstance(each, Tensor)}:
            raise TaskError(
                f"model: a checkpoint holds only tensors, and `{min(others)}` is none. Use register_buffer"
            )
        variants = (example.batch(each) for each in (batch.indices[:1].repeat(4), batch.indices.flip(0)))
        with self.blaming(example, batch):
            self.payload = ModelVector(
                self.model, Trials(self._answer, device, batch, *variants), keeps_settings
            )

    def set_training_mode(self, model: nn.Module | None = None) -> None:
        """Put the working model, or a copy of it, in training mode, except for its `eval_mode_layers`."""
        model = self.model if model is None else model
        model.train()
        layers = dict(model.named_modules()) if self.eval_mode_layers else {}
        for name in layers.keys() & self.eval_mode_layers:
            layers[name].training = False

    def twin(self) -> "Learner":
        """A second learner with its own copy of the model. The two share only the frozen parameters."""
        other = copy.copy(self)
        other.model = copy_of(self.model)
        other.payload = self.payload.of(other.model)
        return other

    def check(self, samples: Samples) -> None:
        """Refuse samples on which the model cannot be evaluated."""
        batch = self._trial_batch(samples)
        if (kind := _kind_of(batch.targets)) != self._kind:
            raise TaskError(
                f"data: the training set's targets are {self._kind}, and the test set's are {kind}"
            )
        if are_classes(batch.targets) and (batch.targets == PADDING).all():
            raise TaskError("data: all the test set's targets are padding")
        self._try(copy_of(self.model, evaluating=True), samples, batch, False)

    @contextmanager
    def blaming(self, samples: Samples, batch: Batch) -> Iterator[None]:
        """Turn an exception from a user's model or loss into a TaskError that names the sample on which it fails."""
        try:
            yield
        except Exception as error:  # a user's code may raise anything
            if str(error).startswith(("model: ", "training.")):
                raise
            indices = list(dict.fromkeys(batch.indices.tolist()))
            failing = [index for index in indices if self._fails(samples, index)]
            which = f"the batch that begins with {samples.name(indices[0])}" if indices else "a batch"
            which = samples.name(failing[0]) if 0 < len(failing) < len(indices) else which
            what, error = (
                ("training.loss: it fails on", error.args[0])
                if isinstance(error, LossError)
                else ("model: it does not fit", error)
            )
            raise TaskError(
                f"{what} {which}, whose inputs are {_described(batch.inputs)} and whose "
                f"targets are {_described(batch.targets)}: {cause(error)}"
            ) from error

    def base(self) -> dict[str, Tensor]:
        """The frozen parameters that nothing changes, under their names in the module's state."""
        frozen = {id(each) for each in base_of(self.model).values()}
        return {
            name: each for name, each in self.model.state_dict(keep_vars=True).items() if id(each) in frozen
        }

    def state_dict(self) -> dict[str, Tensor]:
        """The model's state for a checkpoint: without the frozen base, but with changing non-persistent buffers."""
        state, held, base = self.model.state_dict(), buffers_of(self.model), self.base()
        unsaved = {UNSAVED + name: held[name] for name in self.payload.carried if name not in state}
        return {name: each for name, each in state.items() if name not in base} | unsaved

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Load a learner's state, or a module's own. Frozen or unsaved tensors that it lacks stay as they are."""
        held, base = buffers_of(self.model), self.base()
        for key, value in state.items():
            if (name := key.removeprefix(UNSAVED)) in self.payload.carried:
                held[name].data = value.to(self.device, copy=True)  # a counter may have grown
            elif name in base and not same(base[name], value := value.to(self.device)):
                base[name].data = value.clone()  # not in place: the user's module holds it too
        own = {name: each for name, each in module_state(state).items() if name not in base}
        if lacking := set(self.model.load_state_dict(own, strict=False).missing_keys) - base.keys():
            raise TaskError(f"model: the checkpoint lacks its `{min(lacking)}`")

    @torch.no_grad()
    def evaluate(
        self, samples: Samples, rng: np.random.Generator, metrics: Metrics | None = None
    ) -> Evaluation:
        """The working model's mean loss, its accuracy if it classifies, and the user's metrics."""
        objective = self.objective
        model, output_format = copy_of(self.model, evaluating=True), objective.output_formats[False]
        layout = (
            output_format.layout if output_format.layout and output_format.layout.kind != "values" else None
        )
        loss, weights, correct, counted, kept = 0.0, 0.0, 0, 0, []
        with seeded(rng, self.device):
            for batch in samples.batches(EVALUATION_BATCH):
                batch, calls = batch.to(self.device), CrossEntropies()
                # A batch weighs as much as its mean divided by, so that the result is the whole set's mean.
                weight: float = batch.targets.numel() if output_format.layout else len(batch.indices)
                with self.blaming(samples, batch):
                    with nullcontext() if objective.users_loss or output_format.loss is None else calls:
                        outputs = objective.outputs(model, batch)
                    with calls if objective.users_loss else nullcontext():
                        mean = objective.loss(outputs, batch.targets, False).item()
                    scores = parts_of(outputs).get(output_format.scores, outputs)
                    if layout:
                        hits, weight = layout.hits(scores, objective.padded(batch.targets))
                        correct, counted = correct + hits, counted + int(weight)
                weight = weight if calls.denominator is None else calls.denominator
                loss, weights = loss + (mean * weight if weight else 0), weights + weight
                if metrics:
                    kept.append((scores, batch.targets))
            if not weights:
                raise TaskError("data: all the test set's targets are padding")
            return Evaluation(
                loss / weights, correct / counted if layout else None, _measured(metrics or {}, kept)
            )

    def _trial_batch(self, samples: Samples) -> Batch:
        indices = torch.linspace(0, len(samples) - 1, 4, dtype=torch.float64).long()
        indices[0] = samples.notable[0]
        return samples.batch(indices).to(self.device)

    @torch.no_grad()
    def _probe(self, model: nn.Module, batch: Batch) -> None:
        """Run one forward pass in each mode, and find whether half-precision frozen layers need autocast."""
        halves = {each.dtype for each in model.parameters()} & {torch.float16, torch.bfloat16}
        for self.objective.autocast in (None, *halves):
            with suppress(Exception):  # the trials that follow will say what is wrong
                for set_mode in (model.eval, lambda: self.set_training_mode(model)):
                    set_mode()
                    self.objective.outputs(model, batch.to(self.device, copy=True))
                return

    @torch.no_grad()
    def _try(self, model: nn.Module, samples: Samples, batch: Batch, training: bool) -> None:
        """Run the model on trial batches in one mode, to find or to check how its outputs are read."""
        with self.blaming(samples, batch):
            self.objective.learn(model, batch, training)
        # Another size too, so that no other axis passes for the batch's.
        other = samples.batch(torch.tensor(samples.notable * 3)[:3]).to(self.device)
        with self.blaming(samples, other):
            self.objective.learn(model, other, training)

    def _answer(self, model: nn.Module, batch: Batch) -> Tensor:
        """The model's outputs on a batch as one flat vector, for trial passes to compare."""
        outputs = self.objective.outputs(model, batch.to(self.device, copy=True))
        parts = [each.flatten() for each in parts_of(outputs).values()]
        return torch.cat(parts) if parts else self.objective.loss(outputs, batch.targets, True)

    @torch.no_grad()
    def _fails(self, samples: Samples, index: int) -> bool:
        """Whether the model raises an exception, or gives a NaN loss, on this sample alone."""
        with suppress(Exception):
            batch = samples.batch(torch.tensor([index, index])).to(self.device)
            outputs = self.objective.outputs(copy_of(self.model, evaluating=True), batch)
            if False in self.objective.output_formats:
                return bool(self.objective.loss(outputs, batch.targets, False).isnan())
            return False
        return True


def _kind_of(targets: Any) -> str:
    if isinstance(targets, Tensor):
        return "integer classes" if are_classes(targets) else "real values"
    return "absent" if targets is None else "no single tensor"


def _described(tree: Any) -> str:
    if isinstance(tree, Mapping):
        return ", ".join(f"{name}: {_described(each)}" for name, each in tree.items())
    found = [f"{each.dtype} {list(each.shape[1:])}" for each in tensors_in(tree)]
    return ", ".join(found) or ("absent" if tree is None else f"a {type(tree).__name__}")


def _measured(metrics: Metrics, batches: list[tuple[Any, Any]]) -> dict[str, float]:
    """Apply the user's metrics to the whole test set. batches: each one's scores and targets."""
    log = Log()
    for name, metric in metrics.items():
        try:
            scores, targets = zip(*batches, strict=True)
            value = metric(_joined(scores, 0), _joined(targets, PADDING))
        except Exception as error:
            raise TaskError(f"training.metrics: {name}: {cause(error)}") from error
        log(**{name: value})
    return log.means()


def _joined(parts: Any, padding: int) -> Any:
    """Concatenate batches on the CPU, padding each axis to the longest."""
    if isinstance(parts[0], Mapping):
        return {name: _joined([each[name] for each in parts], padding) for name in parts[0]}
    if isinstance(parts[0], tuple | list):
        return tuple(_joined(each, padding) for each in zip(*parts, strict=True))
    if not isinstance(parts[0], Tensor):
        return None
    parts = [each.cpu() if each.ndim == parts[0].ndim else each.cpu()[None] for each in parts]
    longest = np.max([each.shape for each in parts], axis=0)
    gaps = ([n for gap in (longest - each.shape)[:0:-1] for n in (0, gap)] for each in parts)
    return torch.cat(
        [nn.functional.pad(each, gap, value=padding) for each, gap in zip(parts, gaps, strict=True)]
    )
