"""Compiles the CPU kernel when a wheel is built or the project is installed. Without a compiler it is left out."""

import os
import shlex
import subprocess
import sysconfig
import zlib
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

FLAGS = "-O3 -shared -fPIC -pthread -fopenmp-simd -ffp-contract=off -fno-math-errno -fno-trapping-math".split()


class CompileKernel(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        source = Path(self.root, "kernels", "zero_kernels", "adam.c")
        library = source.with_name(f"adam-{zlib.crc32(source.read_bytes()):08x}.so")  # as _native.py looks for it
        for stale in source.parent.glob("adam-*.so"):
            stale.unlink()
        try:
            compiler = shlex.split(os.environ.get("CC") or "cc")
            subprocess.run([*compiler, *FLAGS, source, "-o", library, "-lm"], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(
                f"plain-zero: torch's AdamW will serve on the CPU: the kernel did not compile: {error}"
            )
            return
        if version != "editable":
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data.update(pure_python=False, tag=f"py3-none-{platform}")
            build_data["force_include"][str(library)] = f"zero_kernels/{library.name}"
