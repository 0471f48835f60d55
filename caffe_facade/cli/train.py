"""Train or fine-tune a net."""

from argparse import ArgumentParser, Namespace

from caffe_facade.cli.flags import (
    add_flag,
    add_gpu_flag,
    add_precision_flag,
    add_state_flags,
    add_switch,
    add_trace_flag,
    chosen_gpus,
    positive,
    whole,
)
from caffe_facade.distributed.comm.communicator import KINDS
from caffe_facade.distributed.job import Job, run_job
from caffe_facade.distributed.options import STRATEGIES, StrategyOptions
from caffe_facade.distributed.watchdog import DEFAULT_TIMEOUT
from caffe_facade.runtime import set_precision
from caffe_facade.solvers.run import Overrides
from caffe_facade.solvers.signals import Effect

_SIGNALS = {"SIGINT": "stop", "SIGHUP": "snapshot", "SIGTERM": "stop"}


def add_flags(parser: ArgumentParser) -> None:
    add_flag(parser, "solver", "the solver's prototxt", required=True)
    help = "a solver state to resume from, a folder of them, or `latest`"
    add_flag(parser, "snapshot", help, default="")
    add_flag(parser, "weights", "caffemodels to start from, separated by commas", default="")
    add_gpu_flag(parser, "as the solver's solver_mode and device_id say, or else none")
    add_precision_flag(parser)
    add_state_flags(parser)
    effects = [effect.value for effect in Effect]
    for name, default in _SIGNALS.items():
        help = f"what {name} does (default: {default})"
        add_flag(parser, f"{name.lower()}_effect", help, choices=effects, default=default)
    add_switch(parser, "allow_nan", "go on when the loss is NaN or infinite")
    add_trace_flag(parser)
    _add_distributed_flags(parser)


def _add_distributed_flags(parser: ArgumentParser) -> None:
    add_flag(parser, "workers", "training ranks to start (default: one a GPU)", type=positive)
    help = "how ranks combine their work (default: allreduce)"
    add_flag(parser, "strategy", help, choices=STRATEGIES, default="allreduce")
    add_switch(parser, "fp16", "allreduce: send gradients in half precision")
    help = "average, elastic: steps between exchanges (default: 1)"
    add_flag(parser, "sync_every", help, type=positive, default=1)
    help = "average: a longer interval between hosts than within one"
    add_flag(parser, "sync_hosts_every", help, type=positive)
    help = "further ranks that serve parameters (default: 1 for server and elastic, else 0)"
    add_flag(parser, "servers", help, type=whole)
    help = "server: how many steps apart workers may be (default: 0)"
    add_flag(parser, "staleness", help, type=whole, default=0)
    help = "elastic: the share of their distance that a worker and the centre each move"
    add_flag(parser, "moving_rate", f"{help} (default: 0.9 / workers)", type=float)
    add_flag(parser, "communicator", "default: the best for the machines", choices=KINDS)
    help = f"seconds after which a stalled rank ends the job (default: {DEFAULT_TIMEOUT:g})"
    add_flag(parser, "timeout", help, type=positive, default=DEFAULT_TIMEOUT)
    help = "how often to resume a failed job from its newest snapshot (default: 0)"
    add_flag(parser, "restarts", help, type=whole, default=0)


def run(flags: Namespace) -> int:
    set_precision(flags.precision)
    overrides = Overrides(
        gpus=chosen_gpus(flags),
        snapshot=flags.snapshot,
        weights=flags.weights,
        level=flags.level,
        stages=flags.stage,
        signals={name: Effect(getattr(flags, f"{name.lower()}_effect")) for name in _SIGNALS},
        allow_nan=flags.allow_nan,
        trace=flags.trace,
    )
    options = {name: getattr(flags, name) for names in STRATEGIES.values() for name in names}
    strategy = StrategyOptions(flags.strategy, **options)
    job = Job(flags.solver, overrides, strategy, flags.communicator, flags.timeout)
    return run_job(job, flags.command_line, flags.workers, flags.restarts)
