"""Whether a table should look each distinct id up once, or every token by itself."""

from torch import Tensor

from qlayers import _torch

# Of measuring every token in a basis, in multiply-adds: what the calls that find the distinct ids cost the host.
_ON_A_CPU, _ON_A_GPU = 2**18, 2**32
_OF_A_ROW = 32  # a ket costs as much to look up and scale as if it had so many more entries


def distinct_ids_pay(ids: Tensor, dim: int) -> bool:
    """The reader is not known yet, so this supposes a measurement in a basis. A traced size is never looked at."""
    return _torch.is_watched() or ids.numel() * (dim + _OF_A_ROW) ** 2 > (_ON_A_CPU if ids.is_cpu else _ON_A_GPU)
