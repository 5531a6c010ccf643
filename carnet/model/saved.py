"""What the fused forward pass keeps for the backward pass, by name."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self

from torch import Tensor

Named = dict[str, Tensor]

# A name with "_before" is the input of the GELU that gave the name without it.
ENDS = ("normed", "statistics", "z", "tokens")
STAGES = ("cycle", "condition", "mix", "heads")
# The aggregation branch. Where the backward pass is sparse, these have the drawn rows alone.
BRANCH = ("active", *STAGES, *(f"{stage}_before" for stage in STAGES))
_POOLING = ("core", "picks", "theta", "score", "share")
_SPARSE = ("drawn_x", "drawn_z", "places", "rows", "slots")
_HALF = ("x", "hidden", "hidden_before", "summed", "statistics")
_HALVES = tuple(f"{half}_{name}" for half in ("update", "contract") for name in _HALF)
LAYER = ("folded", *BRANCH, *_POOLING, *_SPARSE, *_HALVES)


@dataclass
class Saved:
    """The tensors of the network's two ends and of each layer. Not every pass has every name."""

    ends: Named = field(default_factory=dict)
    layers: list[Named] = field(default_factory=list)

    @staticmethod
    def names(layers: int) -> list[str]:
        """The name at each place of `flat`."""
        return [*ENDS, *LAYER * layers]

    def flat(self) -> list[Tensor | None]:
        """The tensors in a fixed order, as autograd and operators take them."""
        groups = [(self.ends, ENDS), *((layer, LAYER) for layer in self.layers)]
        assert all(named.keys() <= set(names) for named, names in groups)
        return [named.get(name) for named, names in groups for name in names]

    @classmethod
    def of(cls, flat: Sequence[Tensor | None]) -> Self:
        rest: Iterator[Tensor | None] = iter(flat)

        def take(names: Sequence[str]) -> Named:
            pairs = zip(names, rest, strict=False)
            return {name: tensor.contiguous() for name, tensor in pairs if tensor is not None}

        return cls(take(ENDS), [take(LAYER) for _ in range(len(flat) // len(LAYER))])


def present(**tensors: Tensor | None) -> Named:
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}
