import torch


def obstacle(device: torch.device) -> str | None:
    return "the C++ extension is not built"
