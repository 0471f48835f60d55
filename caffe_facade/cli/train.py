"""Train or fine-tune a net."""

from argparse import Action, ArgumentParser, Namespace
from typing import Any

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
from caffe_facade.distributed.strategies.options import STRATEGIES, StrategyOptions
from caffe_facade.distributed.watchdog import DEFAULT_TIMEOUT
from caffe_facade.runtime import set_precision
from caffe_facade.solvers.run import Overrides
from caffe_facade.solvers.signals import Effect

_SIGNALS = {"SIGINT": "stop", "SIGHUP": "snapshot", "SIGTERM": "stop"}


class _NoteStaleness(Action):
    """Under async, a bound of 0 is not the same as none."""

    def __call__(
        self, parser: ArgumentParser, namespace: Namespace, values: Any, option_string: Any = None
    ) -> None:
        namespace.staleness, namespace.has_staleness = values, True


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
    add_flag(parser, "tensorboard", "write the curves to this folder, for TensorBoard to show")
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
    help = "average: the rate of a Nesterov step on the workers' mean change (default: 1)"
    add_flag(parser, "outer_lr", help, type=float, default=1.0)
    help = "average: the momentum of that step (default: 0)"
    add_flag(parser, "outer_momentum", help, type=float, default=0.0)
    add_switch(parser, "sync_batch_norm", "take BatchNorm's statistics over all workers' batches")
    help = "further ranks that serve parameters (default: 1 for server, async and elastic, else 0)"
    add_flag(parser, "servers", help, type=whole)
    help = "server, async: how many steps apart workers may be (default: 0, or any under async)"
    add_flag(parser, "staleness", help, type=whole, default=0, action=_NoteStaleness)
    parser.set_defaults(has_staleness=False)
    help = "elastic: the share of their distance that a worker and the centre each move"
    add_flag(parser, "moving_rate", f"{help} (default: 0.9 / workers)", type=float)
    add_flag(parser, "communicator", "default: the best for the machines", choices=KINDS)
    help = f"seconds after which a stalled rank ends the job (default: {DEFAULT_TIMEOUT:g})"
    add_flag(parser, "timeout", help, type=positive, default=DEFAULT_TIMEOUT)
    help = "how often to resume a failed job from its newest snapshot (default: 0)"
    add_flag(parser, "restarts", help, type=whole, default=0)
    help = "go on when workers die, while so many are left (default: any death ends the job)"
    add_flag(parser, "min_workers", help, type=positive)
    add_switch(parser, "independent", "train alone, although a launcher has started others too")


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
        tensorboard=flags.tensorboard,
    )
    options = {name: getattr(flags, name) for names in STRATEGIES.values() for name in names}
    if not flags.has_staleness:
        del options["staleness"]
    strategy = StrategyOptions(flags.strategy, **options)
    job = Job(
        flags.solver,
        overrides,
        strategy,
        flags.communicator,
        flags.timeout,
        flags.independent,
        flags.min_workers,
    )
    return run_job(job, flags.command_line, flags.workers, flags.restarts)
