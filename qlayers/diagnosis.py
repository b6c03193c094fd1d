"""Check the active back end against the reference, and time it against naive torch."""

import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

from qlayers.backends import use_backend
from qlayers.functional import measure, mix, polar, superpose, tensor_product
from qlayers.states import DensityMatrix

TOLERANCE = 1e-5

Model = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def chain(amplitude: Tensor, phase: Tensor, weights: Tensor, vectors: Tensor) -> Tensor:
    return measure(mix(polar(amplitude, phase), weights), vectors)


def naive_chain(amplitude: Tensor, phase: Tensor, weights: Tensor, vectors: Tensor) -> Tensor:
    """The same numbers as a paper writes them, with every outer product stored."""
    kets = torch.nn.functional.normalize(amplitude, dim=-1) * torch.exp(1j * phase)
    shares = weights / weights.sum(-1, keepdim=True)
    rho = (shares[..., None, None] * kets[..., :, None] * kets.conj()[..., None, :]).sum(-3)
    vectors = vectors / torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
    return (rho.flatten(-2) @ (vectors.conj()[:, :, None] * vectors[:, None, :]).flatten(-2).T).real


def _through_dense(amplitude: Tensor, phase: Tensor, weights: Tensor, vectors: Tensor) -> Tensor:
    return measure(DensityMatrix.from_dense(mix(polar(amplitude, phase), weights).to_dense()), vectors)


def _superposed(amplitude: Tensor, phase: Tensor, weights: Tensor, vectors: Tensor) -> Tensor:
    return measure(superpose(amplitude, phase, weights), vectors)


def _paired(amplitude: Tensor, phase: Tensor, weights: Tensor, vectors: Tensor) -> Tensor:
    kets = superpose(amplitude, phase, weights)
    return measure(tensor_product(kets[:, :5], kets[:, -10:]), vectors)


MODELS: dict[str, Model] = {
    "superpose, measure": _superposed,
    "mix, measure": chain,
    "mix, to_dense, measure": _through_dense,
    "tensor_product, measure": _paired,
}


def sample(device: torch.device) -> list[Tensor]:
    """Amplitudes, phases, weights and vectors of a small text model: B = 32, L = 32, D = 50, G = 100."""
    generator = torch.Generator().manual_seed(0)
    amplitude, phase = torch.randn(2, 32, 32, 50, generator=generator)
    weights = torch.rand(32, 32, generator=generator) + 0.1
    vectors = torch.randn(100, 50, dtype=torch.complex64, generator=generator)
    return [tensor.to(device) for tensor in (amplitude, phase, weights, vectors)]


def step(model: Model, inputs: list[Tensor]) -> list[Tensor]:
    """The output and all gradients."""
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    output = model(*inputs)
    upstream = torch.arange(output.numel(), device=output.device).view(output.shape) % 7 - 3
    return [output.detach(), *torch.autograd.grad(output, inputs, upstream.to(output.dtype))]


def worst_error(model: Model, inputs: list[Tensor]) -> float:
    """The largest relative error of any row of the output or of a gradient, against double precision."""
    with use_backend("reference"):
        exact = step(model, [x.to("cpu", torch.promote_types(x.dtype, torch.float64)) for x in inputs])
    pairs = zip(step(model, inputs), exact, strict=True)
    errors = [(found.cpu() - want).flatten(1).norm(dim=1) / want.flatten(1).norm(dim=1) for found, want in pairs]
    return float(torch.cat(errors).max())


def milliseconds(model: Model, inputs: list[Tensor]) -> float:
    """The median time of forward plus backward."""
    times = []
    for _ in range(9):
        start = time.perf_counter()
        step(model, inputs)[-1][0, 0].item()  # reading a value waits for the device
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[2:])
