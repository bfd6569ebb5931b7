"""Starts each contestant on a job, and gathers the results."""

import dataclasses
import json
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from benchmark.job import BenchError, Job
from benchmark.timing import Launch, Limits, OutOfMemoryError, Timing, time_together


class Contestant(Protocol):
    @property
    def name(self) -> str: ...

    def launch(self, job: Job, folder: Path, ranks: int) -> Launch:
        """One of `ranks` processes, each of which takes the job's batch."""


@dataclass(frozen=True)
class Keel:
    executable: Path
    name: str = "Keel"

    def launch(self, job: Job, folder: Path, ranks: int) -> Launch:
        fixed = [
            f"run.dir={folder}",
            f"run.threads={job.threads}",
            "run.stop_at_step=null",
            "train.steps=10M",
            f"train.global_batch_size={job.integer('train.global_batch_size') * ranks}",
            f"train.micro_batch_size={job.micro_batch_size}",
            "eval.every=0",
            "checkpoint.every=never",
        ]
        return Launch([str(self.executable), "train", job.recipe, *job.overrides, *fixed], {}, folder)


@dataclass(frozen=True)
class PyTorch:
    python: Path
    name: str
    compiled: bool = False

    def launch(self, job: Job, folder: Path, ranks: int) -> Launch:
        command = [str(self.python), "-m", "benchmark.torch_train", json.dumps(dataclasses.asdict(job)), str(folder)]
        variables = {
            "PYTHONPATH": str(Path(__file__).resolve().parent.parent),
            "OMP_NUM_THREADS": str(job.threads),
            "GLOO_SOCKET_IFNAME": "lo",
        }
        return Launch(command + ["--compile"] * self.compiled, variables, folder)


@dataclass(frozen=True)
class Result:
    name: str
    micro_batch_size: int
    timing: Timing | None = None
    independent: Timing | None = None  # with --ranks: as many separate runs, started together
    error: str | None = None


def time_runs(contestant: Contestant, job: Job, limits: Limits, runs: int = 1, ranks: int = 1) -> Timing:
    print(f"timing {contestant.name} on {job.recipe}: {runs} run(s) of {ranks} rank(s)", file=sys.stderr)
    with tempfile.TemporaryDirectory(prefix="keel-bench-") as folder:
        launches = []
        for run in range(runs):
            launch = contestant.launch(job, Path(folder) / str(run), ranks)
            for rank in range(ranks):
                place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
                variables = launch.variables | {name: str(value) for name, value in place.items()}
                launches.append(dataclasses.replace(launch, variables=variables))
        return time_together(launches, limits, job.on_gpu)


def smaller_micro_batch(job: Job) -> Job:
    batch = job.integer("train.global_batch_size")
    size = max(size for size in range(1, job.micro_batch_size // 2 + 1) if batch % size == 0)
    print(f"out of memory with micro-batches of {job.micro_batch_size}; trying {size}", file=sys.stderr)
    return dataclasses.replace(job, micro_batch_size=size)


def compare_speed(contestants: list[Contestant], job: Job, limits: Limits) -> list[Result]:
    """A micro-batch that proved too large is not tried again, since each try of torch.compile takes minutes."""
    results = []
    for contestant in contestants:
        while True:
            try:
                results.append(Result(contestant.name, job.micro_batch_size, time_runs(contestant, job, limits)))
            except BenchError as error:
                if isinstance(error, OutOfMemoryError) and job.micro_batch_size > 1:
                    job = smaller_micro_batch(job)
                    continue
                results.append(Result(contestant.name, job.micro_batch_size, error=str(error)))
            break
    return results


def compare_scaling(contestants: list[Contestant], job: Job, limits: Limits, ranks: int) -> list[Result]:
    if job.on_gpu:
        raise BenchError("--ranks times CPU ranks; set run.device=cpu")
    results = []
    for contestant in contestants:
        try:
            independent = time_runs(contestant, job, limits, runs=ranks)
            joined = time_runs(contestant, job, limits, ranks=ranks)
            results.append(Result(contestant.name, job.micro_batch_size, joined, independent))
        except BenchError as error:
            results.append(Result(contestant.name, job.micro_batch_size, error=str(error)))
    return results
