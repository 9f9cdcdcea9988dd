"""An ordinary Flower server, but for the line with `OverTheAir`."""

from pathlib import Path

from flwr.app import ArrayRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from digits.task import TEST_SAMPLES, network, samples
from otafl_hw.flower import OverTheAir

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    strategy = FedAvg(fraction_evaluate=0.0)
    strategy = OverTheAir(strategy, Path(__file__).with_name("experiment.yaml"))
    strategy.start(
        grid=grid,
        initial_arrays=ArrayRecord(network().state_dict()),
        num_rounds=context.run_config["num-server-rounds"],
        evaluate_fn=evaluate,
    )


def evaluate(server_round: int, arrays: ArrayRecord) -> MetricRecord:
    model, (images, labels) = network().eval(), samples(slice(TEST_SAMPLES))
    model.load_state_dict(arrays.to_torch_state_dict())
    return MetricRecord({"accuracy": (model(images).argmax(1) == labels).float().mean().item()})
