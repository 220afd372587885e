"""How to build a shared library that runs its OpenMP loops on torch's threads."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

_FLAGS = ("-O3", "-fno-math-errno", "-fwrapv", "-shared", "-fPIC")


def compile_command(torch_libraries: Path) -> list[str]:
    """To be followed by the sources and the output."""
    command = [*shlex.split(os.environ.get("CC", "cc")), *_FLAGS]
    # Every arm64 processor has NEON, and compilers disagree there on whether `native` is an -march or an -mcpu.
    if platform.machine() == "x86_64":
        command.append("-march=native")
    if sys.platform == "darwin":
        # Apple's Clang compiles OpenMP, but refuses -fopenmp for want of a runtime. Any but the one that torch has
        # loaded would abort the process.
        return [*command, "-Xpreprocessor", "-fopenmp", str(torch_libraries / "libomp.dylib")]
    return [*command, "-fopenmp"]


def lacks_developer_tools(compiler: str) -> bool:
    """Without them, macOS has a compiler in /usr/bin that only opens a dialog to install them."""
    if sys.platform == "darwin" and (shutil.which(compiler) or "").startswith("/usr/bin/"):
        return subprocess.run(["xcode-select", "--print-path"], capture_output=True).returncode != 0
    return False


def install_advice() -> str:
    if sys.platform == "darwin":
        return "Install Apple's tools with `xcode-select --install`, and torch with pip"
    return "Install a C compiler with OpenMP, such as gcc"
