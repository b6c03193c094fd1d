"""Kets from amplitudes and phases."""

from qlayers.backends import Call
from qlayers.kernels.kets.normalize_bwd import normalize_backward
from qlayers.kernels.kets.polar import polar
from qlayers.kernels.kets.table_rows import NO_TABLE


def forward(call: Call) -> None:
    polar(call, NO_TABLE)


def backward(call: Call) -> None:
    source = call.amplitude, None, call.result_gradient, call.batch, call.dim
    normalize_backward(
        *source, call.amplitude_gradient, phase=call.phase, out_phase=call.phase_gradient, mask=call.mask
    )
