"""Gives a convolution to cuDNN or else to the built-in kernels, and warns of a slow outcome."""

import functools
import operator
from dataclasses import replace

from caffe_facade.backends.cuda import convolution, cublas, cudnn_trial, cudnn_tuning, options
from caffe_facade.backends.cuda.cudnn_choice import Call, Choice, Chooser
from caffe_facade.backends.cuda.cudnn_engines import ALIGNMENT
from caffe_facade.backends.cuda.driver import OutOfMemory
from caffe_facade.backends.cuda.passes import EpilogueArguments, Operands, Task
from caffe_facade.backends.cuda.program import Libraries, ProgramBuilder, Resources
from caffe_facade.errors import DeviceError
from caffe_facade.util import glog

_outcomes: dict[tuple[Task, str], str] = {}


def record(
    task: Task, addresses: Operands, epilogue: EpilogueArguments, program: ProgramBuilder
) -> None:
    """For the present precision and free memory. The context must be current."""
    choice = _choice_or_reason(program.resources, task, addresses)
    if isinstance(choice, Choice):
        _add_calls(program, task, choice, addresses)
        convolution.apply_epilogue(program, task.shape, addresses.y, epilogue)
    else:
        _outcomes[task, cublas.precision()] = f"the built-in kernels. {choice}"
        convolution.record(program, task, addresses, epilogue)


def record_with_bias(task: Task, addresses: Operands, bias: int, program: ProgramBuilder) -> bool:
    """For a task that `adds_bias`. False if no engine does that as well as it does without."""
    resources = program.resources
    if bias % ALIGNMENT or _why_excluded(resources, task, addresses):
        return False
    try:
        choice = _tuned(resources, task) or _chooser(resources).choose(task)
    except DeviceError as error:
        if cudnn_trial.MISMATCH in str(error):
            glog.warn_once("bias", f"cuDNN is dropped for the bias of the {task}. {error}")
        return False
    if isinstance(choice, str):
        return False
    is_slower = choice.why_off_tensor_cores or len(choice.calls) > 1
    if not is_slower:
        _add_calls(program, task, choice, addresses, bias)
    return not is_slower


def _add_calls(
    program: ProgramBuilder, task: Task, choice: Choice, addresses: Operands, bias: int = 0
) -> None:
    _outcomes[task, cublas.precision()] = str(choice)
    for engine, offsets in choice.calls:
        program.add_cudnn(engine, Operands(*map(operator.add, addresses, offsets)), bias)


def describe_choices() -> list[str]:
    """A line for each pass that this process has recorded, which says what runs it."""
    return [
        f"{task}, in {precision}: {outcome}"
        for (task, precision), outcome in list(_outcomes.items())
    ]


def _why_excluded(resources: Resources, task: Task, addresses: Operands) -> str:
    if task.shape.direct:
        return "The layer asks for direct sums."
    if not options.is_on(options.CUDNN):
        return f"{options.CUDNN} is 0."
    if not 1 <= len(task.shape.kernel) <= 3:
        return "cuDNN takes one to three spatial axes."
    if any(address % ALIGNMENT for address in addresses):
        return f"An operand is not aligned to {ALIGNMENT} bytes."
    return _why_unusable(resources.libraries)


def _choice_or_reason(resources: Resources, task: Task, addresses: Operands) -> Choice | str:
    try:
        return (
            _why_excluded(resources, task, addresses)
            or _tuned(resources, task)
            or _choose(resources, task)
        )
    except DeviceError as error:
        glog.warn_once(
            (task.kind, isinstance(error, OutOfMemory)),
            f"cuDNN is dropped for the {task}. {error} The built-in kernels do that, and the same "
            "for any other shape that fails, with no more warnings.",
        )
        return str(error)


def _why_unusable(libraries: Libraries) -> str:
    """The next net tries afresh, as cuDNN does not always say when the cause is lack of memory."""
    if not libraries.why_no_dnn:
        try:
            libraries.dnn  # noqa: B018 (It is made on first use.)
        except DeviceError as error:
            libraries.why_no_dnn = str(error)
            glog.warn_once(
                options.CUDNN,
                f"Convolutions use the built-in kernels, and not cuDNN: {error} "
                f"{options.CUDNN}=0 chooses that, without this warning.",
            )
    return libraries.why_no_dnn


def _tuned(resources: Resources, task: Task) -> Choice | str:
    """Empty unless the user has asked for timings, and there is room for them."""
    if not options.is_on(options.AUTOTUNE, default=False):
        return ""
    chooser = _chooser(resources)
    try:
        if not any(chooser.candidates(task, lambda engine: True)):
            return ""  # The usual way may yet split the batch, and else says what is wrong.
        engine = cudnn_tuning.fastest(resources.libraries, chooser, task)
    except OutOfMemory:
        return ""
    return Choice([Call(engine, Operands(0, 0, 0))]) if engine else "They were timed as faster."


def _chooser(resources: Resources) -> Chooser:
    libraries, limit = resources.libraries, resources.dnn_workspace.limit_bytes()
    tf32 = resources.context.has_tf32 and cublas.allows_tf32()
    return Chooser(
        libraries.dnn_rankings, tf32, limit, functools.partial(cudnn_trial.check, libraries)
    )


def _choose(resources: Resources, task: Task) -> Choice:
    chooser = _chooser(resources)
    choice, limit = chooser.choose(task), chooser.workspace_limit
    # A layer that meets many sizes of input is mentioned once.
    layer = task.kind, replace(task.shape, images=0, in_size=())
    if choice.why_off_tensor_cores:
        glog.warn_once(
            (layer, "tensor cores"),
            f"The {task} misses the tensor cores. {choice.why_off_tensor_cores}",
        )
    if len(choice.calls) > 1:
        glog.warn_once(
            (layer, "split"),
            f"cuDNN runs the {task} in {len(choice.calls)} parts, for lack of memory. Its "
            f"workspace may take {limit / 2**20:.0f} MiB: see {options.CUDNN_WORKSPACE}.",
        )
    return choice
