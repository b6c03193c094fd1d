import torch

import qlayers as ql
from tests.dropin.inputs import D

CASES = {"attention": (ql.OverlapAttention, (D, 2), lambda *sizes: tuple(torch.randn(*sizes, D) for _ in range(3)))}
HEADLESS = (ql.OverlapAttention,)  # types whose output is not a state
