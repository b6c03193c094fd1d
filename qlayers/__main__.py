"""Print which back end is active and why, check it against the reference, and time it against naive torch."""

import argparse
import importlib.util
import sys

import torch

import qlayers
from qlayers import backends, diagnosis
from qlayers.backends import native


def describe(device: torch.device, backend: str) -> str:
    if backend == "native":
        return f"C++ with {native.LEVELS[0]}, threads: {torch.get_num_threads()}"
    if backend == "triton":
        return torch.cuda.get_device_name(device)
    return f"plain torch, because {backends.obstacle('native' if device.type == 'cpu' else 'triton', device)}"


def report(device: torch.device) -> tuple[bool, bool]:
    """Return whether a fused back end serves the device, and whether its numbers are right."""
    backend = qlayers.active_backend(device)
    print(f"\n{device}: the {backend} back end is active ({describe(device, backend)})")
    inputs, right = diagnosis.sample(device), True
    for name, model in diagnosis.MODELS.items():
        error = diagnosis.worst_error(model, inputs)
        right = right and error <= diagnosis.TOLERANCE
        print(f"  {name:26} error {error:.1e}  {'ok' if error <= diagnosis.TOLERANCE else 'WRONG'}")
    ours, naive = (diagnosis.milliseconds(model, inputs) for model in (diagnosis.chain, diagnosis.naive_chain))
    print(f"  mix and measure, forward plus backward: {ours:.2f} ms; naive torch {naive:.2f} ms ({naive / ours:.1f}x)")
    return backend != "reference", right


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m qlayers", description=__doc__)
    parser.add_argument("--check", action="store_true", help="also fail if a device is left to the reference")
    check = parser.parse_args(arguments).check
    print(f"qlayers {qlayers.__version__}, torch {torch.__version__}")
    kernels = importlib.util.find_spec("qlayers.kernels.matmul")
    print(f"Triton kernels: {'found' if kernels else 'missing; reinstall qlayers'}")
    results = [report(torch.device("cpu"))]
    if torch.cuda.is_available():
        results.append(report(torch.device("cuda", torch.cuda.current_device())))
    else:
        print("\ncuda: the triton back end is idle, because torch sees no GPU")
    return 0 if all(right and (fused or not check) for fused, right in results) else 1


if __name__ == "__main__":
    sys.exit(main())
