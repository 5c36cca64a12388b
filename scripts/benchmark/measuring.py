"""Time and peak memory of a call or a command, on Linux."""

import gc
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from slipwarp.batching.memory import release_freed_memory

Row = dict[str, Any]
# A child's peak starts at its parent's size, so a small process stands between us and the command.
_LAUNCHER = """
import json, resource, subprocess, sys, time
began = time.perf_counter()
status = subprocess.call(sys.argv[2:])
seconds, used = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
figures = {"seconds": seconds, "cpu_seconds": used.ru_utime + used.ru_stime, "peak_gib": used.ru_maxrss / 2**20}
with open(sys.argv[1], "w") as stream:
    json.dump(figures, stream)
sys.exit(status)
"""


def measure_call(call: Callable[[], Any], pid: int | None = None) -> tuple[Row, Any]:
    """The figures, and what the call returns. They are of this process, or of a server of ours that does the work."""
    process = Path("/proc", str(pid or "self"))
    gc.collect()
    release_freed_memory()
    (process / "clear_refs").write_text("5")  # Sets the peak back to the present size.
    before_gib, cpu_before, began = _peak_gib(process), _cpu_seconds(process), time.perf_counter()
    value = call()
    figures = {"seconds": time.perf_counter() - began, "cpu_seconds": _cpu_seconds(process) - cpu_before}
    return figures | {"peak_gib": _peak_gib(process), "before_gib": before_gib}, value


def measure_command(words: Sequence[object]) -> tuple[Row, str]:
    """The figures of a whole command, with its imports, and what it prints."""
    with tempfile.NamedTemporaryFile() as figures:
        command = [sys.executable, "-S", "-c", _LAUNCHER, figures.name, *map(str, words)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise RuntimeError((done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1])
        return json.load(figures), done.stdout


def attempted(measure: Callable[[], Row]) -> Row:
    """One tool's failure on one input is a finding, and the others still run."""
    try:
        return measure()
    except Exception as error:
        return {"failure": " ".join(f"{type(error).__name__}: {error}".split())}


def _peak_gib(process: Path) -> float:
    (kib,) = re.findall(r"VmHWM:\s*(\d+)", (process / "status").read_text())
    return int(kib) / 2**20


def _cpu_seconds(process: Path) -> float:
    user, system = (process / "stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
