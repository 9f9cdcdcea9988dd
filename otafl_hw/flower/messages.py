"""Reading and replacing the content of Flower's messages."""

import copy
from collections.abc import Mapping

from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict

from otafl_hw.flower.layout import Arrays


def numbers(record: Mapping[str, Array]) -> Arrays:
    """Convert a record of Flower's arrays to numpy arrays."""
    return {name: array.numpy() for name, array in record.items()}


def arrays_of(message: Message) -> Arrays:
    """The model in a message, as numpy arrays by name."""
    [record] = message.content.array_records.values()
    return numbers(record)


def packed(arrays: Arrays) -> dict[str, Array]:
    """Convert numpy arrays to Flower's arrays."""
    return {name: Array(each) for name, each in arrays.items()}


def with_arrays(message: Message, arrays: Mapping[str, Array]) -> Message:
    """A copy of a message, with these arrays in place of those of the same names. The original is left as it is."""
    [(key, record)] = message.content.array_records.items()
    return _with_content(
        message, RecordDict(dict(message.content) | {key: ArrayRecord({**record, **arrays})})
    )


def with_weight_alone(reply: Message, weight_key: str) -> Message:
    """A copy of a reply with its arrays and its weight, and with no other metric or record."""
    [(key, metrics)] = reply.content.metric_records.items()
    weight = MetricRecord({weight_key: metrics[weight_key]})
    return _with_content(reply, RecordDict({**reply.content.array_records, key: weight}))


def _with_content(message: Message, content: RecordDict) -> Message:
    message = copy.copy(message)
    message.content = content
    return message
