"""Times training processes from outside, in one way for all contestants.

Each process trains without end and adds a line to a metrics.jsonl after every step. Once all are warmed up, their
steps are counted for a while, and then they are killed. Processes that run together thus share one interval.
"""

import contextlib
import json
import os
import re
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmark.job import OUT_OF_MEMORY, BenchError

WARM_UP_STEPS = 3
FEWEST_STEPS = 3


class OutOfMemoryError(BenchError):
    pass


@dataclass(frozen=True)
class Limits:
    seconds: float  # of steady steps
    deadline: float  # on the clock of time.monotonic


@dataclass(frozen=True)
class Launch:
    command: list[str]
    variables: dict[str, str]
    folder: Path  # of its metrics.jsonl, which the ranks of one run share


@dataclass(frozen=True)
class Timing:
    tokens_per_s: float  # summed over the runs
    steps: int
    peak_bytes: int  # of one process


@dataclass(frozen=True)
class Running:
    process: subprocess.Popen[bytes]
    log: Path

    def check(self) -> None:
        code = self.process.poll()
        if code is not None:
            last_lines = "\n".join(self.log.read_text(errors="replace").splitlines()[-5:])
            raise (OutOfMemoryError if code == OUT_OF_MEMORY else BenchError)(f"exit code {code}:\n{last_lines}")

    def peak_resident_bytes(self) -> int:
        found = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{self.process.pid}/status").read_text())
        if not found:
            raise BenchError("the process ended while it was being measured")
        return int(found[1]) * 1024


@contextlib.contextmanager
def running(launch: Launch, index: int) -> Iterator[Running]:
    launch.folder.mkdir(exist_ok=True)
    log = launch.folder / f"output-{index}.txt"
    with log.open("wb") as output:
        # In a group of its own, so that torch.compile's workers end with it.
        process = subprocess.Popen(
            launch.command, env=os.environ | launch.variables, stdout=output, stderr=output, start_new_session=True
        )
    try:
        yield Running(process, log)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def whole_lines(metrics: Path) -> list[bytes]:
    return metrics.read_bytes().split(b"\n")[:-1] if metrics.exists() else []


def time_together(launches: list[Launch], limits: Limits, on_gpu: bool) -> Timing:
    files = sorted({launch.folder / "metrics.jsonl" for launch in launches})
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(running(launch, index)) for index, launch in enumerate(launches)]

        def wait_until(done: Callable[[], bool]) -> None:
            while not done():
                if time.monotonic() > limits.deadline:
                    raise BenchError("it ran past --time-limit")
                time.sleep(0.1)
                for each in processes:
                    each.check()

        wait_until(lambda: all(len(whole_lines(file)) >= WARM_UP_STEPS for file in files))
        starts = {file: len(whole_lines(file)) for file in files}
        end = time.monotonic() + limits.seconds
        wait_until(lambda: time.monotonic() > end)
        wait_until(lambda: all(len(whole_lines(file)) >= start + FEWEST_STEPS for file, start in starts.items()))
        runs = [[json.loads(line) for line in whole_lines(file)[start:]] for file, start in starts.items()]
        resident_bytes = max(each.peak_resident_bytes() for each in processes)

    if any(step["skipped"] for steps in runs for step in steps):
        raise BenchError("its loss is not finite, so its speed means nothing; lower optimizer.lr")
    return Timing(
        # Steps hold equal counts of tokens, so this is each run's tokens over its time.
        tokens_per_s=sum(len(steps) / sum(1 / step["tokens_per_s"] for step in steps) for steps in runs),
        steps=min(map(len, runs)),
        peak_bytes=max(steps[-1]["arena_bytes"] for steps in runs) if on_gpu else resident_bytes,
    )
