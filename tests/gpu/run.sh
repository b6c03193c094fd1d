#!/usr/bin/env bash
# Runs every test that needs a GPU and then the benchmarks, the most telling first, within SECONDS_IN_ALL (540).
# Usage: bash tests/gpu/run.sh OUT_DIR [STAGE ...]
# Stages that are named have all the time to themselves. QLAYERS_REHEARSE=1 runs without a GPU, at small sizes.
set -u
if [ $# -lt 1 ]; then
    echo "usage: bash tests/gpu/run.sh OUT_DIR [first | kernels | limits | benchmarks | fit ...]" >&2
    exit 2
fi
mkdir -p "$1" && out=$(cd "$1" && pwd) && cd "$(dirname "$0")/../.." || exit 2
shift
unset TRITON_INTERPRET
python=${PYTHON:-python}
summary=$out/summary.txt
budget=${SECONDS_IN_ALL:-540}
rehearse=${QLAYERS_REHEARSE:-}

"$python" - > "$summary" <<'PYTHON' || exit 2
import os, torch, triton
if not (torch.cuda.is_available() or os.environ.get("QLAYERS_REHEARSE")):
    raise SystemExit("torch finds no GPU")
name = torch.cuda.get_device_name() if torch.cuda.is_available() else "Rehearsal without a GPU"
print(f"{name}, torch {torch.__version__}, Triton {triton.__version__}")
PYTHON

# step NAME COMMAND...: it may run until $deadline. SIGINT lets pytest print its failures and write its timings.
step() {
    local name=$1 left=$((deadline - SECONDS)) started=$SECONDS status last
    shift
    timeout --signal=INT --kill-after=10 $((left > 1 ? left : 1)) "$@" > "$out/$name.log" 2>&1
    status=$?
    last=$(tail -n 1 "$out/$name.log")
    case $status:$last in
        0:*passed*skipped*) status="passed, with skips," ;;
        0:*skipped*) status=SKIPPED ;;
        0:*) status=passed ;;
        124:* | 137:*) status="FAILED (out of time)" ;;
        *) status="FAILED (status $status)" ;;
    esac
    echo "$name: $status after $((SECONDS - started)) s: $last" | tee -a "$summary"
}

# Most of the tests' time goes into compiling kernels, so they share the GPU among several processes.
pytest=("$python" -m pytest -q --tb=short -rfEs -p no:cacheprovider --continue-on-collection-errors)
shared=(env OMP_NUM_THREADS=1 "${pytest[@]}")
if "$python" -c "import xdist" 2> /dev/null; then
    shared+=(-n "$(($(nproc) > 14 ? 14 : $(nproc)))")
fi

build() {
    "$python" -c "from qlayers.backends import native; exit(native.extension is None)" ||
        step build "$python" setup.py build_ext --inplace
}

# Every kernel against its formula. That needs no extension, which is built meanwhile.
first() {
    build &
    step first "${shared[@]}" tests/contract/test_records.py -k triton
    wait
}

kernels() {
    build
    step kernels "${shared[@]}" -k "not native" tests/gpu tests/kernels tests/contract \
        --ignore={tests/gpu/test_limits.py,tests/kernels/test_compiled.py,tests/contract/test_records.py}
    step jacobi "${pytest[@]}" tests/spectra/test_jacobi.py -k cuda
    step circuits "${shared[@]}" tests/circuits/test_circuit.py -k triton
}

# Each of these takes half of a large GPU's memory, so nothing runs beside them.
limits() {
    step limits "${pytest[@]}" tests/gpu/test_limits.py
}

# The benchmarks keep their own deadline, and write each result as it comes.
benchmarks() {
    build
    step benchmarks "$python" -m tests.benchmarks "$out/speed.jsonl" --seconds $((deadline - SECONDS - 15)) ${rehearse:+--tiny}
    deadline=$((SECONDS + 15))
    step report "$python" -m tests.benchmarks.report "$out/speed.jsonl"
}

# Prints the planner's rates for this card. It runs only when it is named.
fit() {
    build
    step fit "$python" -m tests.benchmarks.fit_costs --seconds 50
}

# A stage ends by its percentage of the time, so what it saves goes to later ones.
[ $# -gt 0 ] || set -- first:25 kernels:50 limits:62 benchmarks:100
for stage in "$@"; do
    case $stage in *:*) ;; *) stage=$stage:100 ;; esac
    deadline=$((budget * ${stage#*:} / 100))
    case ${stage%:*} in
        first | kernels | limits | benchmarks | fit) "${stage%:*}" ;;
        *) echo "${stage%:*}: FAILED (no such stage)" | tee -a "$summary" ;;
    esac
done
! grep -q FAILED "$summary"
