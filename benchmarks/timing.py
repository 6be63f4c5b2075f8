"""Time whole processes, taking turns so that a busy moment hits all of them alike."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass

# A child's peak memory starts at its parent's, so a small process of its own starts and measures each command.
_MEASURE = """
import os, subprocess, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
print(time.perf_counter() - start, usage.ru_maxrss, os.waitstatus_to_exitcode(status))
"""


@dataclass(frozen=True)
class Command:
    words: tuple[object, ...]
    exits_with: int = 0
    environment: Callable[[str], dict[str, str]] = lambda scratch: {}  # given a new, empty folder


@dataclass(frozen=True)
class Timing:
    seconds: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.megabytes:,.0f} MB"


def time_commands(commands: list[Command], runs: int) -> list[Timing]:
    """The median of each. With more than one run, a first one warms the disk cache and is not counted."""
    rounds = [[_time(command) for command in commands] for _ in range(runs + (runs > 1))][-runs:]
    return [
        Timing(statistics.median(t.seconds for t in timings), max(t.megabytes for t in timings))
        for timings in zip(*rounds, strict=True)
    ]


def _time(command: Command) -> Timing:
    with tempfile.TemporaryDirectory() as scratch:
        environment = os.environ | command.environment(scratch)
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
        words = [sys.executable, "-S", "-c", _MEASURE, *map(str, command.words)]
        result = subprocess.run(words, env=environment, capture_output=True, text=True, check=True)
    seconds, peak, code = result.stdout.split()
    if int(code) != command.exits_with:
        raise RuntimeError(f"{' '.join(words[4:])} exited with {code}:\n{result.stderr}")
    return Timing(float(seconds), int(peak) / (1e6 if sys.platform == "darwin" else 1e6 / 1024))


def time_call(call: Callable[[], object], runs: int) -> float:
    """The median within this process, after a first call that pays for the imports."""
    seconds = []
    for _ in range(runs + 1):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])
