"""The PyTorch contestant: trains a job on random tokens until it is killed, logging each step as Keel does."""

import argparse
import contextlib
import json
import math
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, distributed
from torch.nn.parallel import DistributedDataParallel

from benchmark.job import OUT_OF_MEMORY, Job
from benchmark.torch_model import Gpt


class Trainer:
    def __init__(self, job: Job, model: Gpt, compiled: bool = False) -> None:
        if model.parameter_count() != job.parameters:
            sys.exit(f"the PyTorch model has {model.parameter_count():,} parameters, and Keel's {job.parameters:,}")
        self.job = job
        self.parameters = list(model.parameters())
        self.forward: Callable[[Tensor, Tensor], Tensor] = torch.compile(model) if compiled else model
        self.without_reduction: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
        if distributed.is_initialized():
            self.forward = parallel = DistributedDataParallel(model, gradient_as_bucket_view=True)
            self.without_reduction = parallel.no_sync
        groups: list[dict[str, object]] = [
            {"params": [each for each in self.parameters if each.dim() > 1]},
            {"params": [each for each in self.parameters if each.dim() == 1], "weight_decay": 0},
        ]
        self.optimizer = torch.optim.AdamW(
            groups,
            lr=job.number("optimizer.lr"),
            betas=tuple(json.loads(job.values["optimizer.betas"])),
            eps=job.number("optimizer.eps"),
            weight_decay=job.number("optimizer.weight_decay"),
            fused=True,
        )

    def step(self, samples: Tensor) -> float:
        """Returns the loss, which is the step's one wait for a GPU."""
        micro_batches = torch.split(samples, self.job.micro_batch_size)
        total = torch.zeros((), device=samples.device)
        for batch in micro_batches:
            with contextlib.nullcontext() if batch is micro_batches[-1] else self.without_reduction():
                with torch.autocast(samples.device.type, torch.bfloat16, enabled=self.job.precision == "bf16"):
                    loss = self.forward(batch[:, :-1], batch[:, 1:]) / len(micro_batches)
                torch.autograd.backward(loss)
            total += loss.detach()
        if limit := self.job.number("optimizer.clip_grad"):
            torch.nn.utils.clip_grad_norm_(self.parameters, limit, foreach=True)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return total.item()


def train(job: Job, folder: Path, compiled: bool) -> None:
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.set_num_threads(job.threads)
    torch.manual_seed(rank)
    if ranks > 1:
        distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=ranks)
    device = torch.device("cuda" if job.on_gpu else "cpu")
    with device:
        model = Gpt(job)
    trainer = Trainer(job, model, compiled)

    batch, length = job.integer("train.global_batch_size"), job.integer("data.seq_length")
    with (folder / "metrics.jsonl").open("a") as metrics:
        while True:
            samples = torch.randint(job.integer("model.vocab_size"), (batch, length + 1), device=device)
            start = time.perf_counter()
            loss = trainer.step(samples)
            line = {
                "tokens_per_s": ranks * batch * length / (time.perf_counter() - start),
                "skipped": not math.isfinite(loss),
                "arena_bytes": torch.cuda.max_memory_reserved() if job.on_gpu else 0,
            }
            if rank == 0:
                print(json.dumps(line), file=metrics, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", type=json.loads)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--compile", action="store_true")
    arguments = parser.parse_args()
    try:
        train(Job(**arguments.job), arguments.folder, arguments.compile)
    except RuntimeError as error:
        # The CPU's allocator has no exception of its own.
        if not isinstance(error, torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        print(error, file=sys.stderr)
        sys.exit(OUT_OF_MEMORY)


if __name__ == "__main__":
    main()
