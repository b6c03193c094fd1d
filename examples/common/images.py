"""Features of images from a frozen ResNet, cached like those of texts."""

import hashlib
import io
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from tqdm.auto import tqdm

from examples.common.cli import refusing
from examples.common.features import cached, fast_dtype

IMAGES_PER_BATCH = 32


def pixels(file: bytes, size: int) -> Tensor:
    """An image file as `[3, size, size]`, scaled by ImageNet's mean and deviation."""
    with refusing(f"an image of {len(file)} bytes is damaged, or not an image"):
        image = Image.open(io.BytesIO(file)).convert("RGB").resize((size, size))
    colours = torch.from_numpy(np.array(image)) / 255
    return ((colours - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])).permute(2, 0, 1)


def image_regions(
    files: Sequence[bytes], device: torch.device, name: str = "microsoft/resnet-50", size: int = 128
) -> Tensor:
    """The last feature map of the ResNet `name` for each image file: float16 `[N, (size / 32)², D]`, on the CPU."""
    import transformers  # imported late, so that `--help` and errors in the input do not wait for it

    transformers.logging.disable_progress_bar()
    with refusing(f"cannot load the image encoder {name!r}"):
        # Loaded with its head, so that no weight is reported as unused.
        model = transformers.ResNetForImageClassification.from_pretrained(name).resnet
    dtype = fast_dtype(device)

    @torch.no_grad()
    def encode() -> dict[str, Tensor]:
        model.to(device, dtype).eval()
        maps = []
        for start in tqdm(range(0, len(files), IMAGES_PER_BATCH), desc="encoding images", leave=False, disable=None):
            batch = torch.stack([pixels(file, size) for file in files[start : start + IMAGES_PER_BATCH]])
            batch = batch.to(device, dtype, memory_format=torch.channels_last)
            maps.append(model(batch).last_hidden_state.flatten(2).mT.cpu().half())
        return {"regions": torch.cat(maps).contiguous()}

    key = ["regions", model, str(dtype), size, [hashlib.sha256(file).hexdigest() for file in files]]
    return cached(key, encode)["regions"]
