"""A training step of each net beside PyTorch's, and the time of each of its kernels."""

import csv
import json
import statistics
from collections import Counter
from typing import Any

from tests.gpu.check.environment import joined
from tests.gpu.check.jobs import Job
from tests.gpu.check.packages import ROOT
from tests.gpu.check.report import fenced, table
from tests.gpu.check.stage import Stage, program

NETS = ("lenet", "cifar10_quick", "alexnet", "nin", "googlenet", "vgg16", "resnet50", "mobilenet")
_COMPILING_SHARE = 0.15  # Of the stage's time.
_LISTED_KERNELS = 20
_REHEARSAL = (
    "These are the simulator's times on narrow nets, and PyTorch's on the CPU. They show that the "
    "stage works, and say nothing about a GPU."
)
Results = dict[str, dict[str, Any]]  # What programs/time_net.py has emitted for each net.


def run(stage: Stage) -> None:
    nets = stage.options.nets
    results: Results = {net: {} for net in nets}
    show(stage, results)
    if len(nets) > 1:
        compile_kernels(stage)
    # Timings need the card to themselves. Ours go first, as a cut-off should not take those.
    tasks = [("ours", net) for net in nets]
    if reason := why_no_pytorch(stage):
        stage.section.note("PyTorch", f"left out, as {reason}")
    else:
        stage.section.note("PyTorch", f"{stage.host['torch']}, eager, in both layouts")
        tasks += [("pytorch", net) for net in nets]
    for done, (task, net) in enumerate(tasks):
        if stage.seconds_left <= 0:
            stage.section.fail(f"{net}, {task}", "The time limit came before it began.")
            continue
        # A few shares of the time are enough for a large net, and leave the rest some if it hangs.
        seconds = stage.seconds_left * 4 / (3 + len(tasks) - done)
        losses = results[net].get("losses")
        flags = [f"--losses={json.dumps(losses)}"] if losses else []
        job = stage.wait(start(stage, task, net, seconds, *flags))
        stage.require(job)
        results[net] |= job.results
        show(stage, results)


def start(stage: Stage, task: str, net: str, seconds: float, *flags: str) -> Job:
    command = program("time_net", task, net, *flags, *["--tiny"] * stage.options.rehearsal)
    settings = {"PYTHONPATH": joined(ROOT / "benchmarks", stage.environment["PYTHONPATH"])}
    return stage.start(f"{net}, {task}", command, seconds=seconds, settings=settings)


def compile_kernels(stage: Stage) -> None:
    """Fill the caches on all cores at once, with a small batch. What is left is compiled later."""
    reserved = stage.seconds_left * (1 - _COMPILING_SHARE)
    jobs = (
        start(stage, "compile", net, stage.seconds_left - reserved)
        for net in stage.options.nets
        if stage.seconds_left > reserved
    )
    for job in stage.finished(jobs):
        if not job.cut_off:
            stage.require(job)


def why_no_pytorch(stage: Stage) -> str | None:
    if not stage.host["torch"]:
        return "it is not installed"
    if stage.options.rehearsal:
        return (
            "a CUDA build cannot run on the simulator" if stage.host["torch_is_for_cuda"] else None
        )
    return None if stage.host["torch_is_for_cuda"] else "this build has no CUDA"


def show(stage: Stage, results: Results) -> None:
    section, simulated = stage.section, stage.options.rehearsal
    unit = "SIMULATED ms" if simulated else "ms"
    section.show("A training step in TF32", step_table(results, unit, simulated))
    with section.file("kernels.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["net", "launch", "kernel", unit])
        for net, found in results.items():
            writer.writerows([net, n, *kernel] for n, kernel in enumerate(found.get("kernels", ())))
    for net, found in results.items():
        if found.get("kernels"):
            section.show(f"{net}: kernels", kernel_table(found["kernels"], unit))
        if found.get("engines"):
            section.show(f"{net}: engines", fenced("\n".join(found["engines"])))


def step_table(results: Results, unit: str, simulated: bool) -> str:
    rows, speeds = [], []
    for net, found in results.items():
        ours, *theirs = times = [
            found.get(key) for key in ("milliseconds", "nchw", "channels_last")
        ]
        in_kernels = sum(milliseconds for _, milliseconds in found.get("kernels", ()))
        cells = [f"{time:.2f}" if time else "-" for time in (*times, in_kernels)]
        speed = "-"
        if ours and all(theirs) and not simulated:
            speeds.append(min(theirs) / ours)
            speed = f"{speeds[-1]:.2f}"
        rows.append([net, found.get("batch", "-"), *cells, speed])
    timed = ["caffe_facade", "PyTorch NCHW", "PyTorch channels-last", "Our kernels"]
    text = table(["Net", "Batch", *(f"{name}, {unit}" for name in timed), "Speed"], rows)
    if speeds:
        mean = statistics.geometric_mean(speeds)
        text += f"\n\nSpeed is PyTorch's better time over ours. Its geometric mean is {mean:.2f}."
    return f"{_REHEARSAL}\n\n{text}" if simulated else text


def kernel_table(kernels: list[tuple[str, float]], unit: str) -> str:
    launches, totals = Counter(name for name, _ in kernels), Counter[str]()
    for name, milliseconds in kernels:
        totals[name] += milliseconds
    ranked = [(f"`{name}`", launches[name], total) for name, total in totals.most_common()]
    rows, others = ranked[:_LISTED_KERNELS], ranked[_LISTED_KERNELS:]
    if others:
        _, counts, times = zip(*others, strict=True)
        rows.append((f"{len(others)} others, in gpu-kernels.csv", sum(counts), sum(times)))
    whole = totals.total() or 1
    cells = [(name, count, f"{time:.3f}", f"{time / whole:.1%}") for name, count, time in rows]
    return table(["Kernel", "Launches", unit, "Share"], cells)
