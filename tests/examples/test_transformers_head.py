import shutil

import pytest

from examples import transformers_head
from examples.common.cli import InputError
from examples.datasets.dialogues import Dialogue


@pytest.fixture(autouse=True)
def four_rows(monkeypatch):
    rows = [Dialogue(label, label) for label in 2 * transformers_head.LABELS]
    monkeypatch.setattr(transformers_head, "read_mustard", lambda folder: (rows, [([0, 1], [2, 3])]))


def test_the_folder_is_saved_through_a_dangling_link(tiny_encoder, tmp_path):
    (tmp_path / "link").symlink_to("disk/model")
    transformers_head.main(["--model", tiny_encoder, "--save", str(tmp_path / "link"), "--epochs", "1"])
    assert (tmp_path / "link").is_symlink() and [path.name for path in (tmp_path / "disk").iterdir()] == ["model"]
    transformers_head.BertWithMeasurement.from_pretrained(tmp_path / "disk/model")


def test_a_damaged_model_is_named(tiny_encoder, tmp_path):
    folder = shutil.copytree(tiny_encoder, tmp_path / "copy")
    (folder / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(InputError, match="copy"):
        transformers_head.main(["--model", str(folder)])
