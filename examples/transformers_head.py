"""Fine-tune a BERT with a qlayers head for sarcasm, using transformers' own Trainer, beside BERT's usual head.

Each token becomes a ket, the utterance their mixture, and measurements of that the features. The figures are on the
utterances of one of MUStARD's official folds.
"""

import tempfile
from argparse import Namespace
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import transformers
from torch import Tensor, nn
from transformers import BertForSequenceClassification, BertModel, BertPreTrainedModel
from transformers.modeling_outputs import SequenceClassifierOutput

import qlayers as ql
from examples.common.cli import InputError, launch, make_parser, new_folder, positive, refusing
from examples.common.files import replacing
from examples.common.report import classification_metrics, majority_metrics, publish
from examples.common.training import Trainer
from examples.datasets.mustard import read_mustard

LABELS = ["not sarcastic", "sarcastic"]


class BertWithMeasurement(BertPreTrainedModel):
    """`from_pretrained` on a plain BERT initialises a new head. qlayers' layers need no `_init_weights`."""

    def __init__(self, config: Any, dim: int = 32, num_operators: int = 128) -> None:
        super().__init__(config)
        self.bert = BertModel(config, add_pooling_layer=False)
        self.waves = nn.Linear(config.hidden_size, 2 * dim)
        self.mixture = ql.Mixture()
        self.measurement = ql.Measurement(dim, num_operators)
        self.classifier = nn.Sequential(nn.BatchNorm1d(num_operators), nn.Linear(num_operators, config.num_labels))
        self.post_init()

    def forward(self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor | None = None) -> Any:
        tokens = self.bert(input_ids, attention_mask).last_hidden_state
        kets = ql.functional.polar(*self.waves(tokens).chunk(2, -1))
        logits = self.classifier(self.measurement(self.mixture(kets, mask=attention_mask)))
        loss: Any = None if labels is None else nn.functional.cross_entropy(logits, labels)
        return SequenceClassifierOutput(loss, logits)


def fine_tune(model_type: Any, args: Namespace, on_cpu: bool, train: list[Any], folder: str) -> Any:
    transformers.set_seed(args.seed)
    settings = transformers.TrainingArguments(
        folder,
        num_train_epochs=args.epochs,
        per_device_train_batch_size=16,
        learning_rate=1e-4,
        save_strategy="no",
        report_to="none",
        seed=args.seed,
        use_cpu=on_cpu,
    )
    with refusing(f"cannot load the model {args.model!r}"):
        model = model_type.from_pretrained(args.model, id2label=dict(enumerate(LABELS)))
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tuner = transformers.Trainer(model, settings, train_dataset=train, processing_class=tokenizer)
    tuner.train()
    return tuner


def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    parser = make_parser("transformers_head", __doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a BERT (%(default)s)")
    parser.add_argument("--fold", type=int, choices=range(5), default=0, help="the fold to test on (default: 0)")
    parser.add_argument("--epochs", type=positive, default=3, metavar="N", help="(default: 3)")
    parser.add_argument("--save", type=new_folder, metavar="DIR", help="a new folder for from_pretrained")
    args = parser.parse_args(argv)
    dialogues, folds = read_mustard(args.data)
    with refusing(f"cannot load the model {args.model!r}"):
        kind = transformers.AutoConfig.from_pretrained(args.model).model_type
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    if kind != "bert":
        raise InputError(f"{args.model} is of the type {kind!r}; this example subclasses BERT")
    rows = [
        {**tokenizer(row.utterance, truncation=True, max_length=64), "labels": LABELS.index(row.label)}
        for row in dialogues
    ]
    train, test = ([rows[row] for row in part[:: 12 if args.quick else 1]] for part in folds[args.fold])
    train_labels, test_labels = ([row["labels"] for row in part] for part in (train, test))

    trainer, metrics = Trainer(args.device, args.seed), []
    with tempfile.TemporaryDirectory() as scratch:
        for model_type in (BertForSequenceClassification, BertWithMeasurement):
            tuner = fine_tune(model_type, args, trainer.device.type == "cpu", train, scratch)
            metrics.append(classification_metrics(test_labels, tuner.predict(test).predictions.argmax(-1)))
        if args.save is not None:
            with replacing(args.save) if trainer.is_main else nullcontext(scratch) as folder:
                tuner.save_model(folder)
    return publish(
        args,
        trainer,
        model=("qlayers head", metrics[1]),
        baseline=("BERT's own head", metrics[0]),
        majority=majority_metrics(train_labels, test_labels),
    )


if __name__ == "__main__":
    launch(main)
