import shutil

import pytest
from transformers import AutoTokenizer

from examples import transformers_head
from examples.common.cli import InputError
from examples.datasets.dialogues import Dialogue


@pytest.fixture(autouse=True)
def planted_rows(monkeypatch):
    """The utterance is the label."""
    rows = [Dialogue(label, label) for label in 10 * transformers_head.LABELS]
    monkeypatch.setattr(transformers_head, "read_mustard", lambda folder: (rows, [(range(16), range(16, 20))]))


def test_learns_and_is_saved_through_a_dangling_link(tiny_encoder, tmp_path):
    (tmp_path / "link").symlink_to("disk/model")
    report = transformers_head.main(["--model", tiny_encoder, "--save", str(tmp_path / "link"), "--epochs", "50"])
    assert report["metrics"]["accuracy"] == 1 and report["majority"]["accuracy"] == 0.5
    assert (tmp_path / "link").is_symlink() and [path.name for path in (tmp_path / "disk").iterdir()] == ["model"]
    model = transformers_head.BertWithMeasurement.from_pretrained(tmp_path / "disk/model")
    batch = AutoTokenizer.from_pretrained(tmp_path / "link")(
        transformers_head.LABELS, padding=True, return_tensors="pt"
    )
    assert model(batch["input_ids"], batch["attention_mask"]).logits.argmax(1).tolist() == [0, 1]


def test_a_damaged_model_is_named(tiny_encoder, tmp_path):
    folder = shutil.copytree(tiny_encoder, tmp_path / "copy")
    (folder / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(InputError, match="copy"):
        transformers_head.main(["--model", str(folder)])
