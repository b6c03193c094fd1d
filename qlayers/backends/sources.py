"""Lists and hashes the files of `csrc/` for the build. Run as a script, it prints `index.h`.

It must not import torch, since `setup.py` runs it.
"""

import hashlib
import re
from pathlib import Path

FOLDER = Path(__file__).parents[2] / "csrc"
SHIPPED = Path(__file__).parents[1] / "csrc"  # where a wheel has the CUDA kernel's sources


def digest() -> str | None:
    """A hash of the C++ sources, which detects a stale build. It is None in a wheel, whose build cannot be stale."""
    if not (FOLDER / "binding").exists():
        return None
    files = sorted(path for pattern in ("*.h", "*.cpp") for path in FOLDER.rglob(pattern))
    return hashlib.sha256(b"".join(path.name.encode() + path.read_bytes() for path in files)).hexdigest()


def _includes(text: str) -> list[str]:
    return re.findall(r'^#include "(.+?)"', text, re.MULTILINE)


def cuda_files() -> dict[str, str]:
    """The source of the CUDA kernel and of every file that it includes, by path under `csrc/`."""
    folder, files, waiting = SHIPPED if SHIPPED.exists() else FOLDER, dict[str, str](), ["eigen/jacobi.cu"]
    while waiting:
        if (name := waiting.pop()) not in files:
            files[name] = (folder / name).read_text(encoding="utf-8")
            waiting += _includes(files[name])
    return files


def index() -> str:
    """The text of `index.h`, which gives each file of `csrc/ops/` a namespace and a row in the table of kernels."""
    paths = sorted(FOLDER.glob("ops/*/*.h"))
    # The shared headers come first, or each would land in the namespace of the first operation that includes it.
    shared = sorted({name for path in paths for name in _includes(path.read_text(encoding="utf-8"))})
    lines = ["#ifdef QLAYERS_LEVEL", *(f'#include "{name}"' for name in shared)]
    for path in paths:
        lines += [f"namespace op_{path.stem} {{", f'#include "{path.relative_to(FOLDER).as_posix()}"']
        lines += [f'constexpr Kernel kernel{{"{path.stem}", forward, backward}};', "}"]
    lines.append(f"constexpr Kernel table[] = {{{''.join(f'op_{path.stem}::kernel, ' for path in paths)}{{}}}};")
    return "\n".join([*lines, "#else", f'#define QLAYERS_SOURCE "{digest()}"', "#endif\n"])


if __name__ == "__main__":
    print(index())
