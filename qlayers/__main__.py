"""Print which back end is active and why, check each of its kernels, and time it against naive torch."""

import argparse
import importlib.util
import sys
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.benchmark import Timer

import qlayers
from qlayers import backends
from qlayers.backends import native
from qlayers.functional import measure, mix, polar
from qlayers.runtime import self_check
from qlayers.runtime.record import OPERATIONS

TOLERANCE = 1e-5


def chain(amplitude: Tensor, phase: Tensor, weights: Tensor, vectors: Tensor) -> Tensor:
    return measure(mix(polar(amplitude, phase), weights), vectors)


def naive_chain(amplitude: Tensor, phase: Tensor, weights: Tensor, vectors: Tensor) -> Tensor:
    """The same numbers as a paper writes them, with every outer product stored."""
    kets = torch.nn.functional.normalize(amplitude, dim=-1) * torch.exp(1j * phase)
    shares = weights / weights.sum(-1, keepdim=True)
    rho = (shares[..., None, None] * kets[..., :, None] * kets.conj()[..., None, :]).sum(-3)
    vectors = vectors / torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
    return (rho.flatten(-2) @ (vectors.conj()[:, :, None] * vectors[:, None, :]).flatten(-2).T).real


def sample(device: torch.device) -> list[Tensor]:
    """Amplitudes, phases, weights and vectors of a small text model: B = 32, L = 32, D = 50, G = 100."""
    generator = torch.Generator().manual_seed(0)
    amplitude, phase = torch.randn(2, 32, 32, 50, generator=generator)
    weights = torch.rand(32, 32, generator=generator) + 0.1
    vectors = torch.randn(100, 50, dtype=torch.complex64, generator=generator)
    return [tensor.to(device).requires_grad_() for tensor in (amplitude, phase, weights, vectors)]


def milliseconds(model: Callable[..., Tensor], inputs: list[Tensor]) -> float:
    def step() -> None:
        torch.autograd.grad(model(*inputs).square().sum(), inputs)

    return 1e3 * Timer("step()", globals={"step": step}, num_threads=torch.get_num_threads()).timeit(7).median


def describe(device: torch.device, backend: str) -> str:
    if backend == "native":
        return f"C++ with {native.LEVELS[0]}, threads: {torch.get_num_threads()}"
    if backend == "triton":
        return torch.cuda.get_device_name(device)
    obstacle = backends.load("native" if device.type == "cpu" else "triton").obstacle(device)
    return f"plain torch, because {obstacle or 'it was asked for'}"


def report(device: torch.device) -> tuple[bool, bool]:
    """Return whether a fused back end serves the device, and whether its numbers are right."""
    backend = qlayers.active_backend(device)
    print(f"\n{device}: the {backend} back end is active ({describe(device, backend)})")
    right = True
    for name, operation in OPERATIONS.items():
        try:
            server, error = self_check.examine(operation, device)
        except backends.KernelFailure as failure:
            right = False
            print(f"  {name:27} FAILED: its kernel {failure}")
            continue
        right = right and error <= TOLERANCE
        verdict = f"error {error:.1e}  {'ok' if error <= TOLERANCE else 'WRONG'}"
        print(f"  {name:27} {server.backend:10}{verdict if server.kernel else server.refusals[-1]}")
    ours, naive = (milliseconds(model, sample(device)) for model in (chain, naive_chain))
    print(f"  mix and measure, forward plus backward: {ours:.2f} ms; naive torch {naive:.2f} ms ({naive / ours:.1f}x)")
    return backend != "reference", right


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m qlayers", description=__doc__)
    parser.add_argument("--check", action="store_true", help="also fail if a device is left to the reference")
    check = parser.parse_args(arguments).check
    print(f"qlayers {qlayers.__version__}, torch {torch.__version__}")
    kernels = importlib.util.find_spec("qlayers.kernels.measure.split_fp16_gemm")
    print(f"Triton kernels: {'found' if kernels else 'missing; reinstall qlayers'}")
    results = [report(torch.device("cpu"))]
    if torch.cuda.is_available():
        results.append(report(torch.device("cuda", torch.cuda.current_device())))
    else:
        print("\ncuda: the triton back end is idle, because torch sees no GPU")
    return 0 if all(right and (fused or not check) for fused, right in results) else 1


if __name__ == "__main__":
    sys.exit(main())
