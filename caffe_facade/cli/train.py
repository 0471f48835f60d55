"""Train or fine-tune a net."""

from argparse import ArgumentParser, Namespace

from caffe_facade.cli.flags import add_flag, add_gpu_flag, add_state_flags, chosen_gpus
from caffe_facade.solvers.signals import Effect
from caffe_facade.solvers.training import Overrides, train


def add_flags(parser: ArgumentParser) -> None:
    add_flag(parser, "solver", "the solver's prototxt", required=True)
    add_flag(parser, "snapshot", "a solver state to resume from", default="")
    add_flag(parser, "weights", "caffemodels to start from, separated by commas", default="")
    add_gpu_flag(parser, "as the solver's solver_mode and device_id say, or else none")
    add_state_flags(parser)
    effects = [effect.value for effect in Effect]
    for name, default in ("sigint", "stop"), ("sighup", "snapshot"):
        help = f"what {name.upper()} does (default: {default})"
        add_flag(parser, f"{name}_effect", help, choices=effects, default=default)


def run(flags: Namespace) -> None:
    overrides = Overrides(
        gpus=chosen_gpus(flags),
        snapshot=flags.snapshot,
        weights=flags.weights,
        level=flags.level,
        stages=flags.stage,
        signals={"SIGINT": Effect(flags.sigint_effect), "SIGHUP": Effect(flags.sighup_effect)},
    )
    train(flags.solver, overrides)
