"""What the build reads off `csrc/`. It imports no torch, since `setup.py` runs it. As a script it prints the index."""

import hashlib
import re
from pathlib import Path

FOLDER = Path(__file__).parents[2] / "csrc"
SHIPPED = Path(__file__).parents[1] / "csrc"  # where a wheel has the CUDA kernel's sources


def digest() -> str | None:
    """The stamp of a build. Only a checkout has the source; a wheel's two halves were built together."""
    if not (FOLDER / "binding").exists():
        return None
    files = sorted(path for pattern in ("*.h", "*.cpp") for path in FOLDER.rglob(pattern))
    return hashlib.sha256(b"".join(path.name.encode() + path.read_bytes() for path in files)).hexdigest()


def cuda_files() -> dict[str, str]:
    """The texts of the CUDA kernel and of all that it includes, by their paths under `csrc/`."""
    folder, files, waiting = SHIPPED if SHIPPED.exists() else FOLDER, dict[str, str](), ["eigen/jacobi.cu"]
    while waiting:
        if (name := waiting.pop()) not in files:
            files[name] = (folder / name).read_text(encoding="utf-8")
            waiting += re.findall(r'^#include "(.+?)"', files[name], re.MULTILINE)
    return files


def index() -> str:
    """The text of `index.h`, which gives each file of `csrc/ops/` a namespace and a row in the table of kernels."""
    names = {path.stem: path.relative_to(FOLDER).as_posix() for path in sorted(FOLDER.glob("ops/*/*.h"))}
    spaces = [
        f'namespace op_{name} {{\n#include "{path}"\nconstexpr Kernel kernel{{"{name}", forward, backward}};\n}}'
        for name, path in names.items()
    ]
    table = f"constexpr Kernel table[] = {{{''.join(f'op_{name}::kernel, ' for name in names)}{{}}}};"
    return "\n".join(
        ["#ifdef QLAYERS_LEVEL", *spaces, table, "#else", f'#define QLAYERS_SOURCE "{digest()}"', "#endif\n"]
    )


if __name__ == "__main__":
    print(index())
