"""Compile the kernels for a GPU that is not there, and print what they use.

    python -m tests.kernels.ahead_of_time 90 [--json] [--more] [--once] [CASE ...]

The back end makes its real launches through Triton's real dispatch. Only the driver is a stand-in, which runs nothing.
"""

import argparse
import contextlib
import functools
import json
import re
import subprocess
import tempfile
from types import SimpleNamespace
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

from qlayers.backends import Call
from qlayers.backends import triton as backend
from qlayers.kernels.common import launch, range_check
from qlayers.runtime.precision import ROUNDING
from qlayers.runtime.record import OPERATIONS

# Every card but Hopper gets the same tiles, so sm_80 is held to the least shared memory that any of them has.
SHARED_BYTES = {80: 101_376, 86: 101_376, 89: 101_376, 90: 232_448, 120: 101_376}
PROCESSORS = 132
MATRIX_KERNELS = ("measure_kets_fwd", "measure_kets_bwd", "mixture_matrix_fwd", "hermitian_matvec")
MATRIX_KERNELS += ("projectors_fwd", "projectors_matrices_bwd", "projectors_vectors_bwd")


class Case(NamedTuple):
    name: str
    batch: int
    tokens: int
    dim: int
    rows: int = 0  # operators, or rows of the tables
    weighting: str = "trace"
    precision: str = "float32"
    dtype: torch.dtype | None = None  # of the first operand, and of those like it
    padding: int = 0
    shortest: float = 1e-3
    bounded: bool = True
    without: tuple[str, ...] = ()  # optional operands
    score: str = "overlap"
    causal: bool = False
    log: bool = True
    scaled: bool = False
    real: bool = False  # all the operands
    gates: str = ""
    paulis: str = "xyz"
    options: tuple = ()  # all of them, where the fields above do not name them
    second: torch.dtype | None = None  # the dtype of the second operand


# Between them these launch every kernel, at the sizes of the benchmarks.
CASES = {
    "polar": Case("polar", 64, 128, 768, weighting="given"),
    "superpose": Case("superpose", 512, 128, 768, weighting="given"),
    "embedding_bag": Case("embedding_bag", 64, 128, 768, 30522, "given"),
    "mixture_matrix": Case("mixture_matrix", 64, 128, 768),
    "measure_kets": Case("measure_kets", 64, 128, 768, 1400),
    "measure_matrix_projectors": Case("measure_matrix_projectors", 64, 1, 768, 1400),
    "measure_product": Case("measure_product", 6400, 1, 32, 256),
    "damp_short_rows": Case("damp_short_rows", 1400, 1, 1536),
    "norms": Case("norms", 64, 128, 768),
    "pool": Case("pool", 64, 128, 1400, 8192),
    "measure_max": Case("measure_max", 128, 50, 32, 256),
    "pack": Case("convert_hermitian", 64, 1, 768, options=("float32",)),
    "attention": Case("attention", 32, 256, 32, causal=True),
    "unique_ids": Case("unique_ids", 1, 8192, 1),
    "hmm_filter": Case("hmm_filter", 32, 64, 16),
    "ket_filter": Case("ket_filter", 32, 64, 16),
    "delay": Case("delay", 32, 20, 1, 100),
    "guard": Case("guard", 64, 128, 1, 30522),
    "mixture_overlap": Case("mixture_overlap", 1024, 5, 17, weighting="length", dtype=torch.float32),
    "mixture_product_diagonal": Case("mixture_product_diagonal", 64, 20, 300),
    "apply_local_gate": Case("apply_local_gate", 1, 512, 2),
    "measure_sites": Case("measure_sites", 128, 1, 2, 10),
    "waves": Case("embedding", 64, 128, 300, 30522),
    "circuit": Case("circuit", 64, 1, 2**13),
    "pauli_expectations": Case("pauli_expectations", 64, 1, 2**13),
    "normalize": Case("normalize", 64, 128, 768),
    "mixture_weights": Case("mixture_weights", 64, 128, 1, weighting="length"),
    "reduced_matrix": Case("reduced_matrix", 512, 8, 16),
    "matrix_product_diagonal": Case("matrix_product_diagonal", 64, 1, 50),
    "orthonormalize": Case("orthonormalize", 1, 1, 16, 64),
    "einsum": Case("einsum", 64, 128, 50, options=("abc,ac*->ab", None, 0.5, "complex64")),
    "matmul": Case("matmul", 64, 64, 64, options=("adb*,dc->abc", None, "complex64")),
    "concat": Case("concat", 64, 1, 50),
    "constant": Case("constant", 1, 1, 1, options=("identities", 64, 16, "complex64")),
    "elementwise": Case("elementwise", 64, 1, 50),
    "reciprocal": Case("reciprocal", 64, 1, 50),
    "clamp_probabilities": Case("clamp_probabilities", 64, 1, 50, 200, options=("any", True, 1.0)),
    "window_picks": Case("window_picks", 64, 60, 1),
    "picked_rows": Case("picked_rows", 1, 8192, 1, 30522),
    "cut_segments": Case("cut_segments", 128, 2000, 1),
}
# The other branches, tiles and alignments.
MORE = {
    "embedding": Case("embedding", 64, 128, 300, 1000, dtype=torch.bfloat16, without=("frequency", "positions")),
    "softmax": Case("superpose", 64, 128, 50, weighting="norm", dtype=torch.float16),
    "narrow-bag": Case("embedding_bag", 64, 128, 40, 1000, "norm"),
    "wide-bag": Case("embedding_bag", 4, 16, 4096, 100, "norm"),
    "unit": Case("superpose", 4, 1, 4097, weighting="given", dtype=torch.complex64),
    "measure_kets_via_matrix": Case("measure_kets_via_matrix", 256, 64, 50, 200, "norm"),
    "measure_matrix_matvec": Case("measure_matrix_matvec", 2, 1, 19, 35),
    "factored-odd": Case("measure_kets", 3, 5, 51, 67),
    "factored-fast": Case("measure_kets", 64, 128, 768, 1400, precision="tf32"),
    "packed-fast": Case("measure_kets_via_matrix", 64, 512, 768, 1400, precision="tf32"),
    "packed-one": Case("measure_kets_via_matrix", 1, 1, 1, 1, "length"),
    "factored-one": Case("measure_kets", 1, 1, 1, 1, "length"),
    "pair-one": Case("measure_product", 1, 1, 1, 1),
    "factored-real": Case("measure_kets", 64, 128, 768, 1400, "norm", dtype=torch.float32),
    "factored-real-odd": Case("measure_kets", 3, 5, 51, 67, dtype=torch.float32),
    "density-real": Case("mixture_matrix", 64, 128, 768, dtype=torch.float32),
    "packed-real": Case("measure_kets_via_matrix", 256, 64, 50, 200, dtype=torch.float32),
    "kets-all-real": Case("measure_kets", 64, 128, 768, 1400, "given", real=True),
    "kets-all-real-odd": Case("measure_kets", 3, 5, 51, 67, real=True),
    "matrix-all-real": Case("measure_kets_via_matrix", 256, 64, 50, 200, real=True),
    "matrix-all-real-wide": Case("measure_kets_via_matrix", 64, 512, 768, 1400, real=True),
    "product-real": Case("measure_product", 6400, 1, 32, 256, real=True),
    "max-real": Case("measure_max", 128, 50, 32, 256, real=True),
    "sites-real": Case("measure_sites", 128, 1, 2, 500, real=True, log=False, scaled=True),
    "sites-wide": Case("measure_sites", 128, 1, 16, 500),
    "sites-one": Case("measure_sites", 1, 1, 1, 1, scaled=True),
    "ket-real": Case("ket_filter", 100, 64, 50, real=True, without=("mask",)),
    "ket-wide": Case("ket_filter", 100, 64, 131),
    "ket-one": Case("ket_filter", 1, 1, 1),
    "gate-real": Case("apply_local_gate", 1, 512, 2, real=True),
    "scan-real": Case("channel_scan", 32, 20, 100, real=True),
    "filter-real": Case("hmm_filter", 32, 64, 50, real=True),
    "packed-matrix": Case("mixture_matrix", 256, 48, 50, options=("trace", "float32")),
    "hermitian": Case("convert_hermitian", 64, 1, 19),
    "take": Case("pool", 8192, 1, 1536, 30522, "given", bounded=False, without=("sizes", "weights")),
    "segments": Case("pool_segments", 1024, 16384, 256, 16384, "norm"),
    "windows": Case("pool_max", 64, 4, 200, 4096, "norm"),
    "windows-wide": Case("pool_max", 64, 4, 256, 4096),
    "peak-plain": Case("measure_max", 64, 128, 50, 200, without=("second", "gate")),
    "peak-odd": Case("measure_max", 3, 5, 7, 9),
    "channel_scan": Case("channel_scan", 32, 100, 16),
    "scan-odd": Case("channel_scan", 32, 20, 100, without=("mask",)),
    "scan-one": Case("channel_scan", 1, 1, 1),
    "observe-wide": Case("hmm_filter", 32, 64, 64, without=("mask",)),
    "observe-odd": Case("hmm_filter", 3, 5, 19),
    "observe-one": Case("hmm_filter", 1, 1, 1),
    "delay-one": Case("delay", 1, 1, 1, 1),
    "overlaps-complex": Case("mixture_overlap", 128, 16, 128),
    "diagonal-real": Case("mixture_product_diagonal", 64, 20, 300, dtype=torch.float32),
    "gate-wide": Case("apply_local_gate", 1, 512, 4),
    "waves-half": Case("embedding", 64, 128, 64, 1000, dtype=torch.bfloat16, shortest=0.0),
    "attention-plain": Case("attention", 32, 256, 32, without=("bias", "mask")),
    "attention-odd": Case("attention", 3, 5, 7),
    "attention-one": Case("attention", 1, 1, 1),
    "attention-wide": Case("attention", 8, 512, 64),
    "attention-wide-odd": Case("attention", 8, 512, 75, causal=True),
    "attention-fast": Case("attention", 8, 512, 32, precision="bfloat16"),
    "attention-dot": Case("attention", 8, 512, 256, score="dot"),
    "circuit-one": Case("circuit", 1, 1, 2, without=("shared", "start")),
    "circuit-small": Case("circuit", 12544, 1, 16, without=("start",)),
    "circuit-shared": Case("circuit", 256, 1, 256, without=("angles",)),
    "pauli-small": Case("pauli_expectations", 12544, 1, 16),
    "pauli-real": Case("pauli_expectations", 256, 1, 256, dtype=torch.float32),
    "packed-matrix-real": Case("mixture_matrix", 64, 128, 768, real=True, options=("trace", "float32")),
    "packed-matrix-wide": Case("mixture_matrix", 64, 128, 768, options=("trace", "float32")),
    "normalize-real": Case("normalize", 3, 5, 4097, real=True, without=("mask",)),
    "segment_weights": Case("segment_weights", 128, 2000, 1, weighting="norm"),
    "einsum-any": Case(
        "einsum", 64, 128, 1, dtype=torch.bool, without=("second",), options=("ab->a", None, 1.0, "bool")
    ),
    "einsum-picks": Case(
        "einsum", 4, 8, 5, dtype=torch.int64, without=("second",), options=("ac->abc", None, 1.0, "int64")
    ),
    "einsum-diagonal": Case("einsum", 4, 8, 5, second=torch.float32, options=("abcbd*,dc->caa", None, 2.0, "float32")),
    "einsum-transposed": Case(
        "einsum", 64, 128, 50, without=("second",), options=("abc*->cba", None, 1.0, "complex64")
    ),
    "matmul-mixed": Case("matmul", 64, 64, 64, second=torch.float32, options=("bd,acd->abc", None, "complex64")),
    "matmul-batch-second": Case("matmul", 64, 64, 64, options=("bad,acd*->bac", None, "complex64")),
    "matmul-real-part": Case("matmul", 64, 64, 64, options=("abd,acd*->abc", None, "float32")),
    "select-mask": Case("select", 64, 1, 128, dtype=torch.bool),
    "select-picks": Case("select", 64, 1, 128, dtype=torch.int64),
    "cast": Case("cast", 64, 128, 1, options=("bfloat16",)),
    "range": Case("constant", 1, 1, 1, options=("range", 64, 16, "int64")),
    "root": Case("elementwise", 64, 1, 50, options=("sqrt",)),
    "clamp-flat": Case("clamp_probabilities", 64, 1, 50, 200, options=("positive", False, 3.0)),
    "pool-one": Case("pool", 1, 1, 1, 1),
    "bag-one": Case("embedding_bag", 1, 1, 1, 1, "given", shortest=0.0),
}


def _options(case, record):
    if record.shapes is None:
        named = case._asdict() | {"dtype": "complex64"}
        return case.options or tuple(named.get(name, samples[0]) for name, samples in record.options.items())
    sizes = case.batch, case.tokens, case.dim, case.dim
    return case.options[0], sizes, *case.options[2:]


def arguments_of(case):
    """The record, operands that are never read and so take no memory, and the options."""
    record, dim = OPERATIONS[case.name], case.dim
    options = _options(case, record)
    sizes = case._asdict() | {"first_dim": dim, "second_dim": dim, "operators": case.rows, "features": dim}
    sizes |= {"other_tokens": case.tokens, "sites": 196, "inner": 4, "columns": dim, "entries": case.batch * dim}
    sizes |= {"positions": min(case.batch, 6) if case.name == "mixture_overlap" else case.batch}
    sizes |= {"windows": case.tokens % 5 + 1} | ({"second_dim": 1} if "second" in case.without else {})
    sizes |= {"start_dim": dim, "slots": "angles" not in case.without, "shared_slots": "shared" not in case.without}
    sizes, options = record.fit(sizes, options)
    dtypes = [dtype and (dtype.to_real() if case.real else dtype) for dtype in record.sample_dtypes(options)]
    for position, (name, operand) in enumerate(record.operands.items()):
        if name in case.without:
            dtypes[position] = None
        elif case.dtype and (position == 0 or operand.like):
            dtypes[position] = None if operand.like and case.dtype.is_complex else case.dtype
        elif case.second and position == 1:
            dtypes[position] = case.second
    if not any("tokens" in x.axes for x in record.operands.values()):
        sizes["batch"] *= case.tokens
    pairs = zip(record.sample_shapes(sizes, options), dtypes, strict=True)
    return record, [dtype and torch.empty(shape, dtype=dtype) for shape, dtype in pairs], options


def run(case):
    if case.name == "guard":
        ids = torch.empty(case.batch, case.tokens, dtype=torch.int64)
        range_check.forbid_bad_offsets(ids[:, 0].contiguous(), case.tokens, "no offsets")
        range_check.forbid_density_matrices(torch.empty(case.batch, 4, 4, dtype=torch.complex64), 0.1, 0.1, "no kets")
        return backend.forbid_outside(ids, ids.bool(), case.rows, "out of range")
    return both_passes(*arguments_of(case), case.precision)


def both_passes(record, tensors, options, precision):
    batch, sizes = record.sizes(tensors, options)
    names = sizes | dict(zip((*record.operands, *record.options), (*tensors, *options), strict=True))
    names |= record.derived(sizes, options) | {"precision": precision, "rounding": ROUNDING[precision]}
    for name, (shape, dtype) in record.buffers(batch, sizes, tensors[0].dtype, options).items():
        names[name] = torch.empty(shape, dtype=dtype)
    kernel = backend.kernel(record.name, {})
    kernel.forward(Call(**names))
    if kernel.backward is not None:
        for name in (*record.operands, *record.results):
            wanted = names[name] is not None and (names[name].is_floating_point() or names[name].is_complex())
            names[f"{name}_gradient"] = torch.empty_like(names[name]) if wanted else None
        kernel.backward(Call(**names))


class Driver:
    """What Triton asks of a driver. It keeps each kernel that is loaded, and the arguments of each launch."""

    def __init__(self, capability):
        self.capability, self.loaded, self.launches, self.recording = capability, [], [], True
        self.utils = SimpleNamespace(
            unload_module=lambda module: None,
            get_device_properties=lambda device: {"max_shared_mem": 2**20},
            load_binary=lambda name, binary, shared, device: (
                self.loaded.append((name, binary, shared)) or (1, 1, 0, 0, 1024)
            ),
        )

    @contextlib.contextmanager
    def idle(self):
        self.recording = False
        yield
        self.recording = True

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def launcher_cls(self, source, metadata):
        def record(programs, y, z, stream, function, packed, described, on_entry, on_exit, *arguments):
            if not self.recording:
                return
            assert len(arguments) == len(source.signature)
            # Addresses differ from call to call.
            kinds = zip(source.signature.values(), arguments, strict=True)
            values = [kind if kind.startswith("*") else value for kind, value in kinds]
            if programs:
                self.launches.append((metadata.hash, programs, values))

        return record


def stand_in(capability):
    driver = Driver(capability)
    triton.runtime.driver.set_active(driver)
    launch.WITHOUT_GPU = launch.Limits(PROCESSORS, capability == 90)
    return driver


def _inspected(tool, flag, binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary)
        file.flush()
        return subprocess.run([tool.path, flag, file.name], capture_output=True, text=True, check=True).stdout


def figures(name, binary, shared):
    """Disassembling is slow, so only the kernels of large matrix products have their instructions counted."""
    name, usage = name.removesuffix("_kernel"), _inspected(triton.knobs.nvidia.cuobjdump, "-res-usage", binary)
    code = _inspected(triton.knobs.nvidia.nvdisasm, "-c", binary) if name in MATRIX_KERNELS else ""
    instructions = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\d\s+)?([A-Z0-9_]+)", code)
    counted = {"wgmma": "HGMMA", "mma": "HMMA", "cp.async": "LDGSTS"}
    return {
        "kernel": name,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "shared": shared,
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        **{label: instructions.count(x) if code else "" for label, x in counted.items()},
    }


def compile_each_once(capability, names):
    """Return the figures of each kernel in the first case that launches it. Its other variants are skipped."""
    driver, first_case, kernels = stand_in(capability), {}, []

    def on_launch(name, function, *arguments):
        return first_case.setdefault(function, name) != name or launch.launch_now(function, *arguments)[1]

    for name in names:
        driver.loaded.clear()
        launch.listener.on_launch = functools.partial(on_launch, name)
        run((CASES | MORE)[name])
        kernels += [{"case": name, **figures(*loaded)} for loaded in driver.loaded]
    launch.listener.on_launch = None
    return {"kernels": kernels, "cases": {}}


def compile_cases(capability, names):
    """Return the figures of each kernel, and for each case what happens when it is repeated or its length changes."""
    driver, kernels, cases = stand_in(capability), [], {}
    for name in names:
        case = (CASES | MORE)[name]
        driver.loaded.clear()
        driver.launches.clear()
        run(case)
        kernels += [{"case": name, **figures(*loaded)} for loaded in driver.loaded]
        first = driver.launches.copy()
        driver.loaded.clear()
        driver.launches.clear()
        run(case)
        repeats = driver.launches == first
        for batch, tokens in [(1, 1), (3, 5), (16, 16), (5, 131), (1, 5000)]:
            run(case._replace(batch=batch, tokens=tokens if case.tokens > 1 else 1))
        cases[name] = {"launches": len(first), "repeats": repeats, "recompiled": [x[0] for x in driver.loaded]}
    return {"kernels": kernels, "cases": cases}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("capability", type=int, choices=SHARED_BYTES)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES | MORE))
    parser.add_argument("--more", action="store_true", help="also compile the less common variants")
    parser.add_argument("--once", action="store_true", help="compile each kernel for one case, and fail on a spill")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_intermixed_args()
    if launch.INTERPRETED:
        parser.error("unset TRITON_INTERPRET")
    compile_them = compile_each_once if arguments.once else compile_cases
    report = compile_them(arguments.capability, arguments.cases or (CASES | MORE if arguments.more else CASES))
    if arguments.json:
        print(json.dumps(report))
        return
    columns = list(report["kernels"][0])
    for row in [columns, ["---"] * len(columns), *(kernel.values() for kernel in report["kernels"])]:
        print("|", " | ".join(map(str, row)), "|")
    for name, case in report["cases"].items():
        print(
            f"{name}: {case['launches']} launches; a new length compiles {', '.join(case['recompiled']) or 'nothing'}"
        )
    if arguments.once and (spilling := [kernel["kernel"] for kernel in report["kernels"] if kernel["spilled"]]):
        raise SystemExit(f"Under Triton {triton.__version__} these kernels spill: {', '.join(spilling)}")


if __name__ == "__main__":
    main()
