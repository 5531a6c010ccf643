"""How one job is divided among ranks: by the windows of each batch, or by channels."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from carnet.errors import CarnetError
from carnet.model.config import CARNetConfig
from carnet.model.forward import Exchange
from carnet.model.module import CARNet
from carnet.training import ranks

WIDE = 10_000  # channels from which "auto" always splits them


class _Star:
    """The `Exchange` among ranks. All that it sends is [B, k] in fp32."""

    def pool(self, core: Tensor, score: Tensor, sampled: bool) -> tuple[Tensor, Tensor]:
        cores, scores = ranks.stack(torch.stack([core.float(), score])).unbind(1)
        if sampled:  # ties go to the lowest rank, and so to the lowest channel
            winner = scores.argmax(0, keepdim=True)
            merged, share = cores.gather(0, winner)[0], (winner[0] == ranks.rank()).float()
        else:
            shares = scores.softmax(0)
            merged, share = (shares * cores).sum(0), shares[ranks.rank()]
        return merged.to(core.dtype), share

    def total(self, part: Tensor) -> Tensor:
        return ranks.add(part.to(torch.float32, copy=True))


@dataclass(frozen=True)
class Parallel:
    """A split among the ranks of the current group, for use inside `ranks.together`.

    The default is one process, and so is any split outside a group. Then nothing is exchanged.
    """

    mode: str = "off"  # or "batch" or "channel"
    channels: int = 0  # of the whole job
    device: torch.device | None = None  # this rank's

    @classmethod
    def choose(
        cls, mode: str, channels: int, batch_size: int | None, backend: str, device: torch.device
    ) -> "Parallel":
        """Settle "auto" and refuse what cannot be split. `batch_size` is None for predicting."""
        count = ranks.count()
        if mode == "off" or count == 1:
            return cls()
        if mode == "auto":
            idle = batch_size is not None and batch_size < count <= channels
            mode = "channel" if idle or channels >= WIDE else "batch"
        if mode == "channel" and channels < count:
            raise CarnetError(
                f"{count} ranks cannot each take one of the data's channels, which number "
                f"{channels}. Use fewer ranks, or set parallel to batch."
            )
        if mode == "batch" and batch_size is None:
            return cls()
        if backend == "reference" or device.type not in ("cpu", "cuda"):
            raise CarnetError(
                "Only the fused backend on CPUs or CUDA GPUs runs on several ranks. Leave backend "
                "and device at auto, or use one process."
            )
        return cls(mode, channels, device)

    @property
    def count(self) -> int:
        return 1 if self.mode == "off" else ranks.count()

    @property
    def leads(self) -> bool:
        """Whether this is the rank that writes and reports."""
        return self.mode == "off" or ranks.rank() == 0

    @property
    def by_batch(self) -> bool:
        return self.mode == "batch" and ranks.count() > 1

    @property
    def by_channel(self) -> bool:
        return self.mode == "channel" and ranks.count() > 1

    @property
    def exchange(self) -> Exchange | None:
        return _Star() if self.by_channel else None

    @property
    def columns(self) -> slice:
        """This rank's channels."""
        return _share(self.channels) if self.by_channel else slice(0, None)

    def samples(self, count: int) -> slice:
        """This rank's part of `count` windows, which may be empty."""
        return _share(count) if self.by_batch else slice(0, count)

    def widest(self, own: int) -> int:
        """The most channels that any rank has, for a rank that has `own`."""
        return -(-self.channels // self.count) if self.by_channel else own

    def total(self, part: Tensor) -> Tensor:
        """`part`, summed over the ranks in place."""
        return ranks.add(part) if self.count > 1 else part

    def over_channels(self, part: Tensor) -> Tensor:
        """The same, for a sum that is whole already unless the channels are split."""
        return ranks.add(part) if self.by_channel else part

    def collect(self, value: Any) -> list[Any]:
        return ranks.collect(value) if self.count > 1 else [value]

    def agree(self, **given: object) -> None:
        if self.count > 1:
            ranks.agree(**given)

    def whole(self, part: Tensor) -> Tensor:
        """All channels on the host, from each rank's own along the last axis of `part`."""
        if not self.by_channel:
            return part.cpu()
        joined = torch.zeros(*part.shape[:-1], self.channels, dtype=part.dtype)
        joined[..., self.columns] = part.cpu()
        return ranks.add(joined)

    def narrow(self, config: CARNetConfig) -> CARNetConfig:
        """The sizes of this rank's model."""
        return replace(config, channels=len(range(config.channels)[self.columns]))

    def shard(self, model: CARNet) -> CARNet:
        """This rank's part of the whole `model`, on its device."""
        if self.mode != "channel":
            return model
        return _with_cycle(model, model.cycle.detach()[:, self.columns], self.device)

    def unshard(self, model: CARNet) -> CARNet:
        """The whole model on the host, from each rank's part."""
        if not self.by_channel:
            return model
        return _with_cycle(model, self.whole(model.cycle.detach()), torch.device("cpu"))


def _share(count: int) -> slice:
    rank, parts = ranks.rank(), ranks.count()
    return slice(-(-count * rank // parts), -(-count * (rank + 1) // parts))


def _with_cycle(model: CARNet, cycle: Tensor, device: torch.device | None) -> CARNet:
    with torch.device("meta"):
        other = CARNet(replace(model.config, channels=cycle.shape[1]), model.backend)
    weights = model.state_dict() | {"cycle": cycle}
    copies = {name: t.to(device, copy=True).contiguous() for name, t in weights.items()}
    other.load_state_dict(copies, assign=True)
    return other.eval()
