#!/usr/bin/env bash
# Builds the extension, runs every test that needs a GPU and then the benchmarks, within nine minutes.
# Usage: bash tests/gpu/run.sh OUT_DIR
set -u
if [ $# -ne 1 ]; then
    echo "usage: bash tests/gpu/run.sh OUT_DIR" >&2
    exit 2
fi
mkdir -p "$1" && out=$(cd "$1" && pwd) && cd "$(dirname "$0")/../.." || exit 2
unset TRITON_INTERPRET
python=${PYTHON:-python}
summary=$out/summary.txt

"$python" - > "$summary" <<'PYTHON' || exit 2
import torch, triton
if not torch.cuda.is_available():
    raise SystemExit("torch finds no GPU")
print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
PYTHON

# stage NAME DEADLINE COMMAND...: the deadline counts seconds from the start, so time saved goes to later stages.
# SIGINT lets pytest print its failures.
stage() {
    local name=$1 left=$(($2 - SECONDS)) started=$SECONDS status
    shift 2
    timeout --signal=INT --kill-after=5 $((left > 1 ? left : 1)) "$@" > "$out/$name.log" 2>&1
    status=$?
    case $status in
        0) status=passed ;;
        124 | 137) status="FAILED (out of time)" ;;
        *) status="FAILED (status $status)" ;;
    esac
    echo "$name: $status after $((SECONDS - started)) s: $(tail -n 1 "$out/$name.log")" >> "$summary"
}

# Most of the tests' time goes into compiling kernels, so they share the GPU among several processes.
pytest=("$python" -m pytest -q --tb=short -rfE -p no:cacheprovider)
workers=()
if "$python" -c "import xdist" 2> /dev/null; then
    workers=(-n "$(($(nproc) > 14 ? 14 : $(nproc)))")
fi

# Three lines of work run side by side. Only the first needs the extension. The tests of limits take half of a large
# GPU's memory each, and so run one at a time.
(
    export OMP_NUM_THREADS=1
    {
        stage build 150 "$python" setup.py build_ext --inplace
        stage others 220 "${pytest[@]}" tests/spectra/test_jacobi.py tests/contract -k "cuda or reference"
    } &
    stage limits 220 "${pytest[@]}" tests/gpu/test_limits.py &
    stage kernels 220 "${pytest[@]}" "${workers[@]}" -k "not native and not reference" \
        --ignore=tests/gpu/test_limits.py tests/gpu tests/kernels/test_tiling.py tests/contract
    wait
)
stage benchmarks 515 "$python" -m pytest tests/benchmarks -q --benchmark-quiet \
    --benchmark-json="$out/speed.json" --stop-after $((470 - SECONDS))

# The charts are left behind: the same command makes them again from speed.json.
page=$(mktemp -d)
timeout 15 "$python" -m tests.benchmarks.report "$out/speed.json" --page "$page/performance.md" >> "$summary" 2>&1 &&
    cp "$page/performance.md" "$out" || echo "report: FAILED" >> "$summary"
rm -r "$page"

cat "$summary"
! grep -q FAILED "$summary"
