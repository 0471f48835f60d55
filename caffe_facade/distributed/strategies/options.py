"""How ranks combine their work."""

import math
from dataclasses import dataclass

from caffe_facade.errors import UsageError

# The options that each strategy takes.
STRATEGIES = {
    "allreduce": ("fp16", "sync_batch_norm"),
    "average": (
        "sync_every", "sync_hosts_every", "servers", "outer_lr", "outer_momentum",
        "sync_batch_norm",
    ),
    "server": ("servers", "staleness", "sync_batch_norm"),
    "async": ("servers", "staleness"),
    "elastic": ("sync_every", "servers", "moving_rate"),
}  # fmt: skip
# Values that ask for nothing, and so suit any strategy.
_NEUTRAL = {
    "fp16": False, "sync_batch_norm": False, "sync_every": 1, "staleness": 0, "outer_lr": 1,
    "outer_momentum": 0,
}  # fmt: skip
_LEAST = {"sync_every": 1, "sync_hosts_every": 1, "staleness": 0}


@dataclass(frozen=True)
class StrategyOptions:
    name: str = "allreduce"
    fp16: bool = False
    sync_every: int = 1
    sync_hosts_every: int | None = None
    servers: int | None = None
    staleness: int | None = None  # None is 0 under server, and no bound under async.
    moving_rate: float | None = None
    outer_lr: float = 1.0
    outer_momentum: float = 0.0
    sync_batch_norm: bool = False

    def __post_init__(self) -> None:
        if self.name not in STRATEGIES:
            raise UsageError(f"The strategy is one of {', '.join(STRATEGIES)}, not {self.name!r}.")
        for option, value in vars(self).items():
            takers = [name for name, options in STRATEGIES.items() if option in options]
            if takers and self.name not in takers and value not in (None, _NEUTRAL.get(option)):
                raise UsageError(f"{option} is for {' or '.join(takers)}, not for {self.name}.")
        for option, least in (_LEAST | {"servers": int(self._needs_servers)}).items():
            value = getattr(self, option)
            if value is not None and not (isinstance(value, int) and value >= least):
                raise UsageError(f"{option} is a whole number from {least} up, not {value!r}.")
        if (self.sync_hosts_every or 0) % self.sync_every:
            raise UsageError(
                f"sync_hosts_every is {self.sync_hosts_every}, but must be a multiple of "
                f"sync_every, {self.sync_every}."
            )
        if self.moving_rate is not None and not 0 < self.moving_rate < 1:
            raise UsageError(f"moving_rate is between 0 and 1, not {self.moving_rate}.")
        if not 0 < self.outer_lr < math.inf:
            raise UsageError(f"outer_lr is a positive number, not {self.outer_lr}.")
        if not 0 <= self.outer_momentum < 1:
            raise UsageError(f"outer_momentum is from 0 to below 1, not {self.outer_momentum}.")

    @property
    def server_count(self) -> int:
        return self.servers or int(self._needs_servers)

    @property
    def _needs_servers(self) -> bool:
        return self.name in ("server", "async", "elastic")
