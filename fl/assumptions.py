"""Notes that tell a user how their model's outputs and targets were interpreted, where another reading is possible."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fl.buffers import copy_of
from fl.data.samples import PADDING, Samples, are_classes
from fl.errors import TaskError
from fl.learner import Learner
from fl.losses import parts_of
from fl.objective import Objective

SAMPLES = 32
"""The number of test samples on which the model's outputs are inspected."""


@torch.no_grad()
def assumptions(learner: Learner, train: Samples, test: Samples) -> list[str]:
    """The notes on interpretation, for a run's report. Refuses a classifier whose two sets share no class."""
    objective = learner.objective
    batch = test.batch(torch.arange(min(len(test), SAMPLES))).to(learner.device)
    with learner.blaming(test, batch):
        outputs = objective.outputs(copy_of(learner.model, evaluating=True), batch)
    notes = [*_of_modes(learner), *_of_outputs(objective, outputs, batch.targets)]
    notes += _of_targets(objective, batch.targets if train.targets is None else train.targets)
    notes += _of_classes(objective, train, test)
    if unused := objective.unused_inputs(batch.inputs):
        notes.append(f"The text in {_listed(unused)} is left out, since `forward` has no such argument.")
    if objective.autocast:
        notes.append(f"The model fails on float32 inputs, so it runs under autocast to {objective.autocast}.")
    return notes


def _of_modes(learner: Learner) -> Iterator[str]:
    if learner.came_in_eval_mode:
        yield "The whole model came in evaluation mode, and is trained in training mode."
    layers = set(learner.eval_mode_layers)
    if outermost := [name for name in learner.eval_mode_layers if name.rpartition(".")[0] not in layers]:
        yield (
            f"These layers came in evaluation mode, and stay so, with no dropout and fixed statistics: "
            f"{_listed(outermost)}. To change that, call model.train() first."
        )


def _of_outputs(objective: Objective, outputs: Any, targets: Any) -> Iterator[str]:
    output_format, parts = objective.output_formats[False], parts_of(outputs)
    if output_format.loss not in (None, "loss") and not objective.users_loss:
        yield f"The model's output {output_format.loss!r} is a single number, and is taken for its loss."
    if output_format.scores not in (None, "logits") and len(parts.keys() - {output_format.loss}) > 1:
        yield f"Of the model's outputs, {output_format.scores!r} is taken for its scores. To choose, return `logits`."
    if not (layout := output_format.layout):
        if are_classes(targets):
            yield f"There is no accuracy, since the model's outputs are not read as logits: {output_format.problem}."
        return
    scores = parts[output_format.scores]
    if layout.kind == "classes" and scores.ndim > 2 and scores.shape[1] == scores.shape[-1]:
        yield f"The classes are taken to lie on axis {layout.axis} of the logits, which a cropped input leaves whole."
    if layout.kind == "values" or layout.threshold or scores.min() < 0 or scores.max() > 1:
        return
    if layout.kind == "one logit":
        yield (
            "The model's output is taken for a logit, which means class 1 above 0, though its first values lie "
            "from 0 to 1. If it is a probability, the accuracy is wrong: return the logit."
        )
    elif objective.is_default(False):
        yield (
            "The model's outputs are taken for logits, though their first values lie from 0 to 1. If they are "
            "probabilities, the loss is wrong: remove the final softmax or sigmoid."
        )


def _of_targets(objective: Objective, targets: Any) -> Iterator[str]:
    floats = isinstance(targets, Tensor) and targets.is_floating_point()
    if floats and objective.is_default(False) and not targets.frac().any():
        yield (
            "The targets are whole numbers held as floats, so this is a regression, with no accuracy. "
            "If they are classes, pass them as integers."
        )


def _of_classes(objective: Objective, train: Samples, test: Samples) -> Iterator[str]:
    layout = objective.output_formats[False].layout
    if train.targets is None or test.targets is None or train.targets.ndim != 1:
        return
    if not train.classes and (not layout or layout.kind == "values"):
        return
    trained, tested = (
        set(objective.padded(targets).unique().tolist()) - {PADDING}
        for targets in (train.targets, test.targets)
    )

    def named(classes: set[int]) -> str:
        return _listed([train.classes[each] if train.classes else each for each in sorted(classes)])

    if not trained & tested and objective.is_default(False):
        raise TaskError(
            f"data: the test set has none of the training set's labels. It has {named(tested)}, "
            f"and the training set has {named(trained)}"
        )
    if unseen := tested - trained:
        share = torch.isin(test.targets, torch.tensor(list(unseen))).float().mean()
        yield f"No training sample has these labels, which are {share:.1%} of the test set's: {named(unseen)}."
    if untested := trained - tested:
        yield f"No test sample has these labels, which are trained as classes of their own: {named(untested)}."


def _listed(names: Sequence[Any], most: int = 5) -> str:
    listed = ", ".join(f"{name!r:.60}" for name in names[:most])
    return listed if len(names) <= most else f"{listed} and {len(names) - most:,} more"
