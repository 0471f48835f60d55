"""The main job: LeNet trained with `-gpu 0`, and the bridge."""

import re
import tempfile
from pathlib import Path

from tests.gpu.check.jobs import Job
from tests.gpu.check.report import fenced
from tests.gpu.check.stage import Stage, program

ACCURACY = 0.8
# The simulator is too slow for the demo's 2,000 iterations. Guessing would score 0.1.
REHEARSAL_ITERATIONS, REHEARSAL_ACCURACY = 30, 0.4
_STEP_SECONDS = 240


def run(stage: Stage) -> None:
    length = [f"--iterations={REHEARSAL_ITERATIONS}"] if stage.options.rehearsal else []
    steps = {
        "LeNet in float32": ["train", "--precision=float32", *length],
        "LeNet in TF32": ["train", "--precision=tf32", *length],
        "The README's bridge example": ["readme"],
        "Averaging two solvers": ["average"],
        "cuDNN's description of the card": ["describe_card"],
    }

    def start(name: str) -> Job:
        folder = Path(tempfile.mkdtemp(dir=stage.scratch))
        command = program("main_job", *steps[name])
        return stage.start(name, command, seconds=_STEP_SECONDS, cwd=folder)

    for job in stage.finished(map(start, steps)):
        results = job.results
        if "engines" in results:
            engines = "\n".join(results["engines"]) or "cuDNN was offered no convolution."
            stage.section.show(f"{job.name}: engines", fenced(engines))
        if "description" in results:
            stage.section.show(job.name, fenced(results["description"]))
        if "outcome" in results:
            stage.section.note(job.name, results["outcome"])
        if stage.require(job) and steps[job.name][0] == "train":
            judge_training(stage, job)


def judge_training(stage: Stage, job: Job) -> None:
    log, needed = job.output(), REHEARSAL_ACCURACY if stage.options.rehearsal else ACCURACY
    scores = re.findall(r"Test net output #\d+: accuracy = (\S+)", log)
    iterations = re.findall(r"Iteration (\d+), Testing net", log)
    if not scores or "Using GPUs 0" not in log:
        stage.section.fail(job.name, "Its log shows no test on GPU 0.", log)
        return
    outcome = f"accuracy {float(scores[-1]):.3f} after {iterations[-1]} iterations"
    stage.section.note(job.name, f"{outcome}, where {needed:.2f} is needed")
    if not float(scores[-1]) >= needed:
        losses = "\n".join(re.findall(r"Iteration \d+.* loss = \S+", log))
        stage.section.fail(job.name, f"It reached only {outcome}.\n{losses}", log)
