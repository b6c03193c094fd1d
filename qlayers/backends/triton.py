import torch


def obstacle(device: torch.device) -> str | None:
    return "the Triton kernels are not written"
