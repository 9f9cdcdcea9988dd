"""Fine-tune a pretrained text classifier with LoRA over the air. Only the adapters and the head are sent.

pip install peft transformers
python examples/lora.py texts.csv                # with the columns `text` and `label`
python examples/lora.py texts.csv --scheme ideal  # the error-free link, to compare with
"""

import argparse
from functools import partial

import pandas as pd
import peft
import torch
import transformers

import otafl_hw as ota

PRETRAINED = "distilbert/distilbert-base-uncased"


def read(path):
    """(train, test), each a list of {"text": ..., "label": ...}, and the number of classes."""
    table = pd.read_csv(path, dtype=str, keep_default_na=False).rename(
        columns=lambda name: name.strip().lower()
    )
    if missing := {"text", "label"} - set(table.columns):
        raise ota.InputError(f"{path} has no column {missing.pop()!r}")
    table = table[table["text"].str.strip() != ""].sample(frac=1, random_state=0)
    rows, held_out = table[["text", "label"]].to_dict("records"), len(table) // 5
    return (rows[held_out:], rows[:held_out]), table["label"].nunique()


def tokenised(tokenizer, tokens, rows):
    """A batch, padded to its longest text. The labels stay text: the run numbers them."""
    texts = [row["text"] for row in rows]
    batch = tokenizer(texts, padding=True, truncation=True, max_length=tokens, return_tensors="pt")
    return {**batch, "labels": [row["label"] for row in rows]}


def adapted(pretrained, classes):
    """The pretrained weights are frozen. Rank-4 adapters in the attention, and the head, are trainable."""
    model = transformers.AutoModelForSequenceClassification.from_pretrained(pretrained, num_labels=classes)
    adapters = peft.LoraConfig(task_type="SEQ_CLS", r=4, target_modules=["q_lin", "v_lin"])
    return peft.get_peft_model(model, adapters).train()  # the pretrained layers come with their dropout off


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("csv")
    parser.add_argument("--pretrained", default=PRETRAINED, help="a DistilBERT's name, or its folder")
    parser.add_argument("--scheme", default="mrc")
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=32, help="a longer text is cut")
    parser.add_argument("--out", help="a run in this folder is continued")
    options = parser.parse_args(arguments)

    training = {"rounds": options.rounds, "local_steps": 4, "batch_size": 8, "evaluate_every": 4}
    training |= {"optimizer": "adamw", "learning_rate": 1e-3}
    config = ota.load_config(
        "demo", {"network.clients": 4, "uplink.scheme": options.scheme, "training": training}
    )
    data, classes = read(options.csv)
    torch.manual_seed(0)
    run = ota.run(
        config,
        options.out,
        model=adapted(options.pretrained, classes),
        data=data,
        collate=partial(
            tokenised, transformers.AutoTokenizer.from_pretrained(options.pretrained), options.tokens
        ),
        resume=bool(options.out),
        progress=True,
    )
    task = run.manifest["task"]
    print(
        f"{run.outcome()}\nSent {task['payload_size']:,} of {task['parameters']:,} parameters; see {run.report}"
    )
    return run


if __name__ == "__main__":
    main()
