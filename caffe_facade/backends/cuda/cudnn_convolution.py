"""Gives a convolution to cuDNN or else to the built-in kernels, and warns of a slow outcome."""

import functools
import operator
from dataclasses import replace

from caffe_facade.backends.cuda import convolution, cublas, cudnn_trial, options
from caffe_facade.backends.cuda.cudnn_choice import Choice, Chooser
from caffe_facade.backends.cuda.cudnn_engines import ALIGNMENT
from caffe_facade.backends.cuda.driver import OutOfMemory
from caffe_facade.backends.cuda.passes import EpilogueArguments, Operands, Task
from caffe_facade.backends.cuda.program import Libraries, ProgramBuilder, Resources
from caffe_facade.errors import DeviceError

_FIRST_TF32_ARCHITECTURE = 8  # Ampere's major compute capability.

_outcomes: dict[tuple[Task, bool], str] = {}


def record(
    task: Task, addresses: Operands, epilogue: EpilogueArguments, program: ProgramBuilder
) -> None:
    """For the present precision and free memory. The context must be current."""
    choice = _choice_or_reason(program.resources, task, addresses)
    outcome = choice if isinstance(choice, Choice) else f"the built-in kernels. {choice}"
    _outcomes[task, cublas.allows_tf32()] = str(outcome)
    if isinstance(choice, Choice):
        for engine, offsets in choice.calls:
            program.add_cudnn(engine, Operands(*map(operator.add, addresses, offsets)))
        convolution.apply_epilogue(program, task.shape, addresses.y, epilogue)
    else:
        convolution.record(program, task, addresses, epilogue)


def describe_choices() -> list[str]:
    """A line for each pass that this process has recorded, which says what runs it."""
    return [
        f"{task}, in {'tf32' if tf32 else 'float32'}: {outcome}"
        for (task, tf32), outcome in list(_outcomes.items())
    ]


def _choice_or_reason(resources: Resources, task: Task, addresses: Operands) -> Choice | str:
    if task.shape.direct:
        return "The layer asks for direct sums."
    if not options.is_on(options.CUDNN):
        return f"{options.CUDNN} is 0."
    if not 1 <= len(task.shape.kernel) <= 3:
        return "cuDNN takes one to three spatial axes."
    if any(address % ALIGNMENT for address in addresses):
        return f"An operand is not aligned to {ALIGNMENT} bytes."
    try:
        return _why_unusable(resources.libraries) or _choose(resources, task)
    except DeviceError as error:
        options.warn_once(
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
            options.warn_once(
                options.CUDNN,
                f"Convolutions use the built-in kernels, and not cuDNN: {error} "
                f"{options.CUDNN}=0 chooses that, without this warning.",
            )
    return libraries.why_no_dnn


def _choose(resources: Resources, task: Task) -> Choice:
    libraries, limit = resources.libraries, resources.dnn_workspace.limit_bytes()
    has_tf32 = resources.context.attribute("COMPUTE_CAPABILITY_MAJOR") >= _FIRST_TF32_ARCHITECTURE
    check = functools.partial(cudnn_trial.check, libraries)
    chooser = Chooser(libraries.dnn_rankings, has_tf32 and cublas.allows_tf32(), limit, check)
    choice = chooser.choose(task)
    # A layer that meets many sizes of input is mentioned once.
    layer = task.kind, replace(task.shape, images=0, in_size=())
    if choice.why_off_tensor_cores:
        options.warn_once(
            (layer, "tensor cores"),
            f"The {task} misses the tensor cores. {choice.why_off_tensor_cores}",
        )
    if len(choice.calls) > 1:
        options.warn_once(
            (layer, "split"),
            f"cuDNN runs the {task} in {len(choice.calls)} parts, for lack of memory. Its "
            f"workspace may take {limit / 2**20:.0f} MiB: see {options.CUDNN_WORKSPACE}.",
        )
    return choice
