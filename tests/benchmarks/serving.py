"""The latency of the README's net under each way of serving it: `python -m tests.benchmarks.serving`."""

import statistics
import tempfile
import time
from pathlib import Path

import onnxruntime
import torch
from torch import nn
from torch.export import Dim

import qlayers as ql
from qlayers.serving import export

BATCHES, LENGTH = (1, 64), 32
SIZES, TINY = (30522, 768, 1400), (23, 6, 5)  # words, dimensions and outcomes


def runners(net, words, folder):
    """For each way, a function of ids `[B, L]`."""
    frozen, example, shapes = ql.freeze(net), (words,), [{0: Dim("batch"), 1: Dim("length")}]
    torch.onnx.export(frozen, example, folder / "net.onnx", input_names=["ids"], dynamic_shapes=shapes, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(folder / "net.onnx", options)
    program = export(frozen, example, dynamic_shapes=shapes)
    package = torch._inductor.aoti_compile_and_package(program, package_path=str(folder / "net.pt2"))
    return {
        "eager": net,
        "frozen": frozen,
        "onnxruntime": lambda ids: torch.from_numpy(session.run(None, {"ids": ids.numpy()})[0]),
        "AOTInductor": torch._inductor.aoti_load_package(package),
    }


def milliseconds(run, batches, seconds):
    """The median of a call. The batches take turns, so that their rows are not all in the cache."""
    times, end = [], time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        run(batches[len(times) % len(batches)])
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def latencies(sizes, seconds):
    """For each way, the milliseconds at each batch size. Each must first give the eager net's numbers."""
    torch.manual_seed(0)
    words, dim, outcomes = sizes
    layers = ql.ComplexEmbeddingMixture(words, dim, padding_idx=0), ql.Measurement(dim, outcomes, scaled=True)
    net = nn.Sequential(*layers, nn.BatchNorm1d(outcomes), nn.Linear(outcomes, 2)).eval()
    nn.init.normal_(net[0].phase)
    inputs = [torch.randint(words, (256, batch, LENGTH)).unbind() for batch in BATCHES]
    with tempfile.TemporaryDirectory() as folder:
        ways = runners(net, torch.randint(words, (8, 20)), Path(folder))
        with torch.inference_mode():
            for run in ways.values():
                torch.testing.assert_close([run(x[0]) for x in inputs], [net(x[0]) for x in inputs])
            return {name: [milliseconds(run, x, seconds) for x in inputs] for name, run in ways.items()}


def table(found):
    rows = [["Milliseconds", *[f"Batch of {batch}" for batch in BATCHES]], ["---", *["--:"] * len(BATCHES)]]
    rows += [[name, *[f"{x:.3g}" for x in times]] for name, times in found.items()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    print(table(latencies(SIZES, 2.0)))
    print(f"\n{LENGTH} words each; threads: {torch.get_num_threads()}; torch {torch.__version__}", end="")
    print(f", onnxruntime {onnxruntime.__version__}")
