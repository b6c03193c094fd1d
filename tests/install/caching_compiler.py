"""`python caching_compiler.py CACHE COMPILER ARGUMENTS...` compiles each distinct preprocessed source once.

Every install must still bring all of its headers, but only the first pays for the optimiser.
"""

import hashlib
import shutil
import subprocess
import sys
from pathlib import Path


def main(cache, compiler, *arguments):
    if "-c" not in arguments:
        return subprocess.call([compiler, *arguments])
    position = arguments.index("-o")
    target, options = arguments[position + 1], [*arguments[:position], *arguments[position + 2 :]]
    source = subprocess.run([compiler, "-E", "-P", *options], stdout=subprocess.PIPE, check=True).stdout
    flags = " ".join(option for option in options if not option.startswith("-I"))
    stored = Path(cache, hashlib.sha256(flags.encode() + source).hexdigest())
    if not stored.exists():
        subprocess.run([compiler, *options, "-o", stored], check=True)
    shutil.copy(stored, target)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
