"""Keep probabilities in [0, 1]."""

from qlayers.backends import Call
from qlayers.kernels.measure.clamp import confine


def forward(call: Call) -> None:
    confine(call, call.values, call.traces)
