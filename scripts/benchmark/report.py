"""Results as a table, or as JSON. The first result is Keel's."""

import dataclasses

from benchmark.contest import Result
from benchmark.job import Job


def against_pytorch(results: list[Result]) -> tuple[str, float, float] | None:
    """The faster PyTorch's name, and Keel's speed and memory as multiples of its."""
    keel = results[0].timing
    rivals = [(result.name, result.timing) for result in results[1:] if result.timing]
    if not keel or not rivals:
        return None
    name, best = max(rivals, key=lambda rival: rival[1].tokens_per_s)
    return name, keel.tokens_per_s / best.tokens_per_s, keel.peak_bytes / best.peak_bytes


def share_of(result: Result) -> float | None:
    if not result.timing or not result.independent:
        return None
    return result.timing.tokens_per_s / result.independent.tokens_per_s


def cells_of(result: Result) -> list[str]:
    timing = result.timing
    if not timing:
        return [result.name, "failed"]
    speed = f"{timing.tokens_per_s:,.0f}"
    if result.independent:
        return [result.name, speed, f"{result.independent.tokens_per_s:,.0f}", f"{share_of(result):.1%}"]
    return [
        result.name,
        speed,
        f"{timing.peak_bytes / 2**20:,.0f} MiB",
        str(result.micro_batch_size),
        str(timing.steps),
    ]


def as_table(job: Job, results: list[Result], ranks: int) -> str:
    if ranks > 1:
        header = ["", f"{ranks} ranks, tokens/s", f"{ranks} runs, tokens/s", "share"]
    else:
        header = ["", "tokens/s", "peak on GPU" if job.on_gpu else "peak RSS", "micro-batch", "steps timed"]
    rows = [header, *map(cells_of, results)]
    widths = [max(len(row[column]) for row in rows if column < len(row)) for column in range(len(header))]

    batch = f"{job.values['train.global_batch_size']} x {job.values['data.seq_length']} tokens"
    device = job.device if job.on_gpu else f"{job.device}, threads: {job.threads}"
    lines = [f"{job.recipe}: {job.parameters:,} parameters, {batch} a step and rank, {job.precision}, {device}"]
    for name, *cells in rows:
        lines.append("  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]))
    if ranks == 1 and (ratios := against_pytorch(results)):
        lines.append("Keel against {}: {:.2f}x the speed, {:.2f}x the memory".format(*ratios))
    for result in results:
        if result.micro_batch_size < job.micro_batch_size:
            lines.append(f"{result.name}: a smaller micro-batch, since memory ran out at {job.micro_batch_size}")
        if result.error:
            lines.append(f"{result.name} failed: {result.error}")
    return "\n".join(lines)


def as_json(job: Job, results: list[Result], ranks: int) -> dict[str, object]:
    record: dict[str, object] = {
        "recipe": job.recipe,
        "parameters": job.parameters,
        "device": job.device,
        "threads": job.threads,
        "precision": job.precision,
        "ranks": ranks,
        "results": [dataclasses.asdict(result) | {"share": share_of(result)} for result in results],
    }
    if ranks == 1 and (ratios := against_pytorch(results)):
        record.update(zip(["against", "speed_ratio", "memory_ratio"], ratios, strict=True))
    return record
