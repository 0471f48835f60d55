"""Recurrent layers that, unlike PyTorch's, can begin a new sequence at any step."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


def lstm_unit(c: Tensor, gates: Tensor, cont: Tensor) -> tuple[Tensor, Tensor]:
    """The next c and h. The gates are in Caffe's order: input, forget, output, candidate."""
    i, f, o, g = gates.chunk(4, dim=-1)
    c = cont[..., None] * f.sigmoid() * c + i.sigmoid() * g.tanh()
    return c, o.sigmoid() * c.tanh()


class _Recurrent(nn.Module):
    """Takes x as (steps, streams, inputs), and cont, which is 0 where a sequence begins.

    Then come a static input if it has one, and perhaps the first states. Given those, it also
    returns the last ones. Otherwise it goes on from where the last call ended, until `forget`.
    """

    gate_count: int
    state_count: int

    def __init__(self, inputs: int, size: int, static_inputs: int = 0) -> None:
        super().__init__()
        width = self.gate_count * size
        self.size = size
        self.input = nn.Linear(inputs, width)
        self.static = nn.Linear(static_inputs, width, bias=False) if static_inputs else None
        self.hidden = nn.Linear(size, width, bias=False)
        self.carried: list[Tensor] = []

    def forget(self) -> None:
        """Start the next call from states of zeros."""
        self.carried = []

    def forward(self, x: Tensor, cont: Tensor, *others: Tensor) -> Tensor | tuple[Tensor, ...]:
        gates = self.input(x)
        if self.static is not None:
            gates, others = gates + self.static(others[0].flatten(1)), others[1:]
        if others:
            states = [state[0] for state in others]
        elif self.carried and len(self.carried[0]) == x.shape[1]:
            states = [state.to(x) for state in self.carried]
        else:
            states = [x.new_zeros(x.shape[1], self.size)] * self.state_count
        history = []
        for own_gates, goes_on in zip(gates, cont.to(x.dtype), strict=True):
            fed_back = self.hidden(states[0] * goes_on[:, None])
            states = self.step(own_gates + fed_back, goes_on, states)
            history.append(states[0])
        y = self.emit(torch.stack(history))
        if others:
            return y, *(state[None] for state in states)
        self.carried = [state.detach() for state in states]
        return y


class LSTM(_Recurrent):
    """The states are h and c."""

    gate_count, state_count = 4, 2

    def step(self, gates: Tensor, cont: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        c, h = lstm_unit(states[1], gates, cont)
        return [h, c]

    def emit(self, h: Tensor) -> Tensor:
        return h


class RNN(_Recurrent):
    """The state h and the output both go through tanh."""

    gate_count, state_count = 1, 1

    def __init__(self, inputs: int, size: int, static_inputs: int = 0) -> None:
        super().__init__(inputs, size, static_inputs)
        self.output = nn.Linear(size, size)

    def step(self, gates: Tensor, cont: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        return [gates.tanh()]

    def emit(self, h: Tensor) -> Tensor:
        return self.output(h).tanh()


def whole_sequences(x: Tensor) -> Tensor:
    """The cont under which each stream of x, (steps, streams, ...), is one whole sequence."""
    cont = x.new_ones(x.shape[:2])
    cont[0] = 0
    return cont


class CTCGreedyDecoder(nn.Module):
    """From scores (steps, streams, classes) to labels (streams, steps, 1, 1), filled up with -1."""

    def __init__(self, blank: int, merge_repeated: bool = True) -> None:
        super().__init__()
        self.blank, self.merge_repeated = blank, merge_repeated

    def forward(self, scores: Tensor) -> Tensor:
        paths = scores.flatten(2).argmax(2).T
        dropped = paths == self.blank
        if self.merge_repeated:
            dropped[:, 1:] |= paths[:, 1:] == paths[:, :-1]
        order = dropped.byte().argsort(dim=1, stable=True)
        return paths.masked_fill(dropped, -1).gather(1, order).float()[..., None, None]
