"""The sizes of a CARNet."""

from dataclasses import dataclass
from numbers import Integral, Real

from carnet.errors import CarnetError

VARIANTS = ("full", "no_mhca", "no_ccca", "no_cccr")
MAX_WIDTH = 4096  # LayerNorm holds a whole row in registers

_WIDTHS = ("d_model", "d_core", "d_ff")
_SIZES = ("channels", "lookback", "horizon", "cycle", *_WIDTHS, "heads", "layers")


@dataclass(frozen=True)
class CARNetConfig:
    """Sizes and switches of the network. The defaults are the authors' for ETTh1.

    `cycle` is the length of the learned periodic pattern, in steps. `embedding_dropout` follows
    the embedding, and `dropout` acts three times in each layer. `variant` is the full model or
    one of the paper's ablations.
    """

    channels: int
    lookback: int = 96
    horizon: int = 96
    cycle: int = 24
    d_model: int = 256
    d_core: int = 256
    d_ff: int = 512
    heads: int = 8
    layers: int = 1
    instance_norm: bool = True
    embedding_dropout: float = 0.1
    dropout: float = 0.0
    variant: str = "full"

    def __post_init__(self) -> None:
        for name in _SIZES:
            size = getattr(self, name)
            if isinstance(size, bool) or not isinstance(size, Integral) or int(size) < 1:
                raise CarnetError(f"{name} must be a whole number of at least 1, not {size!r}.")
            object.__setattr__(self, name, int(size))
            if name in _WIDTHS and int(size) > MAX_WIDTH:
                raise CarnetError(f"{name} is {size}, and the limit is {MAX_WIDTH}.")
        for name in ("d_model", "d_core"):
            if getattr(self, name) % self.heads:
                raise CarnetError(
                    f"{name} ({getattr(self, name)}) must be a multiple of heads ({self.heads})."
                )
        for name in ("embedding_dropout", "dropout"):
            rate = getattr(self, name)
            if not isinstance(rate, Real) or not 0 <= float(rate) < 1:
                raise CarnetError(f"{name} must be at least 0 and below 1, not {rate!r}.")
            object.__setattr__(self, name, float(rate))
        if self.instance_norm not in (True, False):
            raise CarnetError(f"instance_norm must be True or False, not {self.instance_norm!r}.")
        object.__setattr__(self, "instance_norm", bool(self.instance_norm))
        if self.variant not in VARIANTS:
            raise CarnetError(
                f"variant must be one of {', '.join(VARIANTS)}, not {self.variant!r}."
            )
