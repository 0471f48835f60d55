"""The net as Python scripts see it."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, cast

from numpy.typing import ArrayLike

from caffe_facade import runtime
from caffe_facade.blob import Blob
from caffe_facade.blob.lists import ByName
from caffe_facade.blob.transfer import copy_into, host_copy
from caffe_facade.engine.plan_cache import DeviceContext
from caffe_facade.errors import DefinitionError, ShapeError, UsageError, located
from caffe_facade.formats.definitions import given_net
from caffe_facade.formats.files import AnyPath
from caffe_facade.formats.names import suggestion
from caffe_facade.net.batching import Batches, Results
from caffe_facade.net.calls import Callers, in_turn
from caffe_facade.net.executor import Executor
from caffe_facade.net.fork_choice import choose_forks, fork_stated
from caffe_facade.net.graph import Graph
from caffe_facade.net.node import in_layer
from caffe_facade.net.pickling import NetContents
from caffe_facade.net.saving import save_weights
from caffe_facade.net.weights import load_weights, share_weights
from caffe_facade.ops.protocol import HostArray
from caffe_facade.proto.caffe_pb2 import TEST, TRAIN, NetParameter

# The members that `Net._build` makes. Any others are a subclass's or a script's own.
_BUILT = {"_graph", "_executor", "_callers", "_layer_names", "_blob_names", "layers", "layer_dict"}
_BUILT |= {"blobs", "params", "blob_loss_weights", "top_names", "bottom_names"}


class Movable:
    """Moves a net, or a solver with its nets, to a device of its own."""

    _executor: Executor

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    @property
    def device(self) -> str:
        """Where the next pass will run: "cpu" or "cuda:N"."""
        return cast(str, vars(self).get("device", str(self._executor.context.choice.mode)))

    @device.setter
    def device(self, value: Any) -> None:
        # pycaffe has no such member, so scripts keep their own under this name. It moves nothing.
        vars(self)["device"] = value

    @in_turn
    def to(self, device: object) -> Self:
        """Run on "cpu", "cuda", "cuda:N" or GPU number N from now on, whatever the mode.

        A solver and its nets always move together, with all their values.
        """
        self._executor.context.move(runtime.parse_device(device))
        return self

    def cuda(self, index: int | None = None) -> Self:
        """Move to a GPU: by default the one of `set_device`."""
        return self.to("cuda" if index is None else f"cuda:{index}")

    def cpu(self) -> Self:
        """Move to the CPU."""
        return self.to("cpu")


class Net(Movable):
    """`Net(file, phase, level=0, stages=None, weights=None)`, or `Net(file, weights, phase)`.

    `blobs` maps names to blobs, and `params` the names of layers to their parameter blobs.
    `inputs` and `outputs` list blob names. `strict` is `copy_from`'s, for `weights`.
    `fork` names the fork of Caffe that the file is for, where its types' names do not tell.
    A `NetParameter` can stand for the file. Calls from several threads are served in turn.
    """

    def __init__(
        self,
        network_file: AnyPath | NetParameter,
        phase: Any = None,
        level: int | None = None,
        stages: Iterable[str] | None = None,
        weights: AnyPath | None = None,
        *,
        strict: bool = False,
        fork: str | None = None,
    ) -> None:
        if isinstance(phase, str | bytes | os.PathLike) and not _is_phase_name(phase):
            if weights is not None:
                raise UsageError("The weights are given twice. Give the phase in second place.")
            weights, phase, level = phase, level, None
        if isinstance(level, str | bytes | os.PathLike):
            raise UsageError(
                f"The level is a number, not {level!r}. Are the arguments swapped? Write "
                "Net(file, weights, phase), or Net(file, phase, weights=...)."
            )
        if phase is None:
            raise UsageError("A net needs a phase: Net(file, TEST, weights=...), or TRAIN.")
        if phase not in (TRAIN, TEST):
            raise UsageError(f"The phase is the constant TRAIN or TEST, not {phase!r}.")
        definition, source = given_net(network_file)
        definition.state.phase, definition.state.level = phase, level or 0
        definition.state.stage.extend([stages] if isinstance(stages, str) else stages or ())
        with fork_stated(fork):
            choose_forks(definition, [] if weights is None else [weights])
        self._build(definition, source, DeviceContext())
        if weights is not None:
            load_weights(self._graph, weights, strict)

    def _build(self, definition: NetParameter, source: str, context: DeviceContext) -> None:
        if not definition.layer:
            raise DefinitionError(f"{source}: it defines no layers.")
        self._graph = graph = Graph(definition, source)
        self._executor = Executor(graph, context)
        nodes = graph.nodes
        for blob in (blob for node in nodes for blob in (*node.tops, *node.layer.blobs)):
            blob.values.choice, blob.values.segments = context.choice, context.segments
        self._callers = Callers()
        self._layer_names, self._blob_names = [node.name for node in nodes], list(graph.blobs)
        self._executor.logs_debug_info = definition.debug_info
        self.layers: list[Any] = [node.layer.public for node in nodes]
        self.layer_dict = ByName(zip(self._layer_names, self.layers, strict=True))
        self.blobs = ByName(graph.blobs)
        self.params = ByName((n.name, n.layer.blobs) for n in nodes if n.layer.blobs)
        self.blob_loss_weights = ByName(graph.loss_weights)
        self.top_names = ByName((node.name, list(node.top_names)) for node in nodes)
        self.bottom_names = ByName((node.name, list(node.spec.bottom)) for node in nodes)
        self.inputs, self.outputs = list(graph.inputs), list(graph.outputs)

    @in_turn
    def __getstate__(self) -> tuple[Any, ...]:
        """For `pickle` and `copy.deepcopy`, which build the net again and then fill it."""
        own = {name: value for name, value in vars(self).items() if name not in _BUILT}
        return self._graph.definition, self._graph.source, NetContents.of(self._executor), own

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        definition, source, contents, own = state
        self._build(NetParameter.FromString(definition), source, DeviceContext())
        contents.restore(self._executor)
        vars(self).update(own)

    @in_turn
    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """The blobs are read after `__getstate__` has returned, so the turn must last longer."""
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    # pycaffe's accessors by number, which scripts use to walk a net.

    @property
    def _blobs(self) -> list[Blob]:
        return list(self._graph.blobs.values())

    @property
    def _blob_loss_weights(self) -> list[float]:
        return list(self._graph.loss_weights.values())

    @property
    def _inputs(self) -> list[int]:
        return self._blob_ids(self._graph.inputs)

    @property
    def _outputs(self) -> list[int]:
        return self._blob_ids(self._graph.outputs)

    def _bottom_ids(self, layer: int) -> list[int]:
        self._check_range(layer, layer)
        return self._blob_ids(self._graph.nodes[layer].spec.bottom)

    def _top_ids(self, layer: int) -> list[int]:
        self._check_range(layer, layer)
        return self._blob_ids(self._graph.nodes[layer].top_names)

    def _blob_ids(self, names: Iterable[str]) -> list[int]:
        return [self._blob_names.index(name) for name in names]

    def _batch(self, blobs: Mapping[str, ArrayLike]) -> Iterator[dict[str, HostArray]]:
        return iter(self._batches(blobs))

    def forward(
        self,
        blobs: Iterable[str] | None = None,
        start: str | None = None,
        end: str | None = None,
        **inputs: ArrayLike,
    ) -> dict[str, HostArray]:
        """Run the layers from `start` to `end`, after copying in all of the inputs or none.

        Returns views of the outputs (or of `end`'s tops) and of the further `blobs`. They are
        copies if other threads run this net too.
        """
        first, last = self._index(start, 0), self._index(end, len(self.layers) - 1)
        results = self._named(
            [*(self.outputs if end is None else self.top_names[end]), *(blobs or ())]
        )
        self._callers.arrive()
        with self._executor.context.calls:
            self._copy_in("values", inputs, "inputs", self.inputs)
            self._run_forward(first, last)
            return self._for_caller({name: blob.data for name, blob in results.items()})

    def backward(
        self,
        diffs: Iterable[str] | None = None,
        start: str | None = None,
        end: str | None = None,
        **outputs: ArrayLike,
    ) -> dict[str, HostArray]:
        """Run the layers from `start` back to `end`, after copying in all output diffs or none.

        Returns views of the diffs of the inputs (or of `end`'s bottoms) and of the further `diffs`.
        """
        last, first = self._index(start, len(self.layers) - 1), self._index(end, 0)
        results = self._named(
            [*(self.inputs if end is None else self.bottom_names[end]), *(diffs or ())]
        )
        self._callers.arrive()
        with self._executor.context.calls:
            self._copy_in("grads", outputs, "outputs", self.outputs)
            self._run_backward(first, last)
            return self._for_caller({name: blob.diff for name, blob in results.items()})

    def _for_caller(self, views: dict[str, HostArray]) -> dict[str, HostArray]:
        if self._callers.are_several():
            return {name: view.copy() for name, view in views.items()}
        return views

    @in_turn
    def forward_all(
        self, blobs: Iterable[str] | None = None, **inputs: ArrayLike
    ) -> dict[str, HostArray]:
        """As `forward`, for any number of items. Returns copies."""
        batches, blobs = self._batches(inputs), list(blobs or ())
        outputs = Results(batches)
        for batch in batches:
            outputs.add(self.forward(blobs, None, None, **batch))
        return outputs.joined()

    @in_turn
    def forward_backward_all(
        self,
        blobs: Iterable[str] | None = None,
        diffs: Iterable[str] | None = None,
        **arrays: ArrayLike,
    ) -> tuple[dict[str, HostArray], dict[str, HostArray]]:
        """As `forward_all`, with `backward` after each batch. Keywords for outputs give diffs."""
        if unknown := set(arrays) - {*self.inputs, *self.outputs}:
            raise UsageError(f"{self._graph.source} has no input or output {unknown.pop()!r}.")
        batches, blobs, diffs = self._batches(arrays), list(blobs or ()), list(diffs or ())
        outputs, gradients = Results(batches), Results(batches)
        for batch in batches:
            ins, outs = (
                {n: batch[n] for n in side if n in batch} for side in (self.inputs, self.outputs)
            )
            outputs.add(self.forward(blobs, None, None, **ins))
            gradients.add(self.backward(diffs, None, None, **outs))
        return outputs.joined(), gradients.joined()

    @in_turn
    def _forward(self, start: int, end: int) -> float:
        """pycaffe's pass by layer numbers, which returns the loss."""
        self._check_range(start, end)
        self._run_forward(start, end)
        return self._executor.read_loss()

    @in_turn
    def _backward(self, start: int, end: int) -> None:
        self._check_range(end, start)
        self._run_backward(end, start)

    def _run_forward(self, first: int, last: int) -> None:
        if self._executor.reuse:
            self._executor.reuse.check_forward_from(first)
        self._executor.forward(first, last + 1)
        self._graph.faults.check()

    def _run_backward(self, first: int, last: int) -> None:
        if self._executor.reuse and self._executor.reuse.for_training:
            self._executor.reuse.check_backward_from(last)
        self._executor.backward(first, last + 1)
        self._graph.faults.check_backward()

    def before_forward(self, callback: Callable[[int], object]) -> None:
        """Call this with each layer's index, before the layer runs forward."""
        self._executor.forward_callbacks.before.append(callback)

    def after_forward(self, callback: Callable[[int], object]) -> None:
        """Call this with each layer's index, after the layer has run forward."""
        self._executor.forward_callbacks.after.append(callback)

    def before_backward(self, callback: Callable[[int], object]) -> None:
        """As `before_forward`, also for the layers that need no backward pass."""
        self._executor.backward_callbacks.before.append(callback)

    def after_backward(self, callback: Callable[[int], object]) -> None:
        """As `after_forward`, also for the layers that need no backward pass."""
        self._executor.backward_callbacks.after.append(callback)

    @in_turn
    def reshape(self) -> None:
        """Carry changed input shapes through the net now. `forward` does so by itself."""
        with located(self._graph.source):
            for node in self._graph.nodes:
                node.shape_tops()

    @in_turn
    def reuse_memory(self, keep: Iterable[str] = ()) -> Self:
        """Have blobs take turns with the same memory from now on, for inference. Returns the net.

        Only inputs, outputs and the blobs in `keep` stay readable, and there is no `backward`.
        """
        names = [*self.inputs, *self.outputs, *([keep] if isinstance(keep, str) else keep)]
        self._executor.reuse_memory(self._named(names).values())
        return self

    @in_turn
    def clear_param_diffs(self) -> None:
        """Zero the parameters' diffs, to which `backward` adds."""
        self._executor.run([self._executor.clear_step()])

    @in_turn
    def copy_from(self, weights: AnyPath, *, strict: bool = False) -> None:
        """Load a caffemodel into the layers of the same names. A failed load changes nothing.

        Layers that get no weights, and weights that find no layer, are named in a warning, or with
        `strict` in a `WeightsError`. A file that has weights for no layer is always an error.
        """
        load_weights(self._graph, weights, strict)

    @in_turn
    def share_with(self, other: "Net") -> None:
        """Use the very weights of `other` in the layers of the same names."""
        if not isinstance(other, Net):
            raise UsageError(f"share_with takes a Net, not {other!r}. copy_from takes a file.")
        share_weights(self._graph, executor_of(other).graph)

    @in_turn
    def save(self, path: AnyPath) -> None:
        """Write the weights as a caffemodel."""
        save_weights(self._graph, path)

    @in_turn
    def save_hdf5(self, path: AnyPath) -> None:
        """Write the weights as an HDF5 file."""
        save_weights(self._graph, path, as_hdf5=True)

    @in_turn
    def load_hdf5(self, path: AnyPath, *, strict: bool = False) -> None:
        """As `copy_from`, which also recognises an HDF5 file."""
        load_weights(self._graph, path, strict)

    @in_turn
    def set_input_arrays(self, data: Any, labels: Any) -> None:
        """Give the net's MemoryData layer its float32 items, which it reads without copying."""
        node = next((n for n in self._graph.nodes if n.layer.takes_arrays), None)
        if node is None:
            raise UsageError(f"{self._graph.source} has no MemoryData layer to take arrays.")
        with located(self._graph.source), in_layer(node.spec):
            cast(Any, node.layer).set_arrays(data, labels)

    _set_input_arrays = set_input_arrays

    @property
    def params_data(self) -> list[HostArray]:
        """Writable views of all parameters, padded to four axes. Assigning copies values in."""
        return self._param_views("data")

    @params_data.setter
    def params_data(self, arrays: Iterable[ArrayLike]) -> None:
        self._assign_params("data", arrays)

    @property
    def params_diff(self) -> list[HostArray]:
        """As `params_data`, for the gradients."""
        return self._param_views("diff")

    @params_diff.setter
    def params_diff(self, arrays: Iterable[ArrayLike]) -> None:
        self._assign_params("diff", arrays)

    def _param_views(self, side: str) -> list[HostArray]:
        blobs = (blob for layer in self.layers for blob in layer.blobs)
        return [_with_four_axes(getattr(blob, side)) for blob in blobs]

    @in_turn
    def _assign_params(self, side: str, arrays: Iterable[ArrayLike]) -> None:
        # Copied first, as they may be views of these same blobs that fetching would refresh.
        given = [host_copy(array) for array in arrays]
        views = self._param_views(side)
        if len(given) != len(views):
            raise ShapeError(f"params_{side} takes {len(views)} arrays, not {len(given)}.")
        for index, (view, values) in enumerate(zip(views, given, strict=True)):
            if _with_four_axes(values).shape != view.shape:
                raise ShapeError(f"params_{side}[{index}] is {view.shape}, not {values.shape}.")
        for view, values in zip(views, given, strict=True):
            view[...] = _with_four_axes(values)

    def _batches(self, arrays: Mapping[str, ArrayLike]) -> Batches:
        blobs = self._named(list(arrays)).values()
        return Batches(arrays, next((blob.shape[0] for blob in blobs if blob.shape), 0))

    def _check_range(self, first: int, last: int) -> None:
        if first < 0 or last >= len(self.layers):
            raise UsageError(
                f"{self._graph.source} has {len(self.layers)} layers, not {first} to {last}."
            )

    def _index(self, layer: str | None, default: int) -> int:
        if layer is None:
            return default
        if layer not in self._layer_names:
            raise self._no_such("layer", layer, self._layer_names)
        return self._layer_names.index(layer)

    def _named(self, names: Sequence[str]) -> dict[str, Blob]:
        if unknown := [name for name in names if name not in self.blobs]:
            raise self._no_such("blob", unknown[0], self.blobs)
        return {name: self.blobs[name] for name in names}

    def _no_such(self, kind: str, name: object, known: Iterable[str]) -> UsageError:
        hint = suggestion(str(name), known)
        return UsageError(f"{self._graph.source} has no {kind} {name!r}. {hint}".rstrip())

    def _copy_in(
        self, side: str, arrays: Mapping[str, ArrayLike], role: str, names: Sequence[str]
    ) -> None:
        source = self._graph.source
        if arrays and set(arrays) != set(names):
            raise UsageError(f"{source}: its {role} are {list(names)}, not {list(arrays)}.")
        for name, array in arrays.items():
            blob = self.blobs[name]
            given = array.data_view if isinstance(array, Blob) else array
            with located(f"{source}: blob {name!r}"):
                # As in pycaffe, the batch is never broadcast.
                copy_into(getattr(blob, side), self._executor.device, given, exact_axes=1)


def net_from(definition: NetParameter, source: str, context: DeviceContext | None = None) -> Net:
    """`source` says where the definition came from. Nets with one `context` move together."""
    net = Net.__new__(Net)
    net._build(definition, source, context or DeviceContext())  # noqa: SLF001 (A constructor.)
    return net


def executor_of(net: Net) -> Executor:
    """For the rest of the package. A net's own members are those that scripts may use."""
    return net._executor  # noqa: SLF001


def _is_phase_name(argument: object) -> bool:
    return isinstance(argument, str) and argument.upper() in ("TRAIN", "TEST")


def _with_four_axes(array: HostArray) -> HostArray:
    return array.reshape(array.shape + (1,) * (4 - array.ndim))
