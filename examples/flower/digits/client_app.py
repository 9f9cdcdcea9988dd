"""An ordinary Flower client. It knows nothing of the air."""

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from digits.task import TEST_SAMPLES, network, samples

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    index, count = context.node_config["partition-id"], context.node_config["num-partitions"]
    images, labels = samples(slice(TEST_SAMPLES + index, None, count))
    model = network()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    optimizer = torch.optim.SGD(model.parameters(), lr=context.run_config["learning-rate"])
    for batch in torch.arange(len(labels)).tensor_split(12):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
    metrics = MetricRecord({"num-examples": len(labels)})
    return Message(
        RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics}), reply_to=message
    )
