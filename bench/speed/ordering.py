"""What the streams and events of a trace put in order, and what they leave to chance."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
from numpy.lib.stride_tricks import as_strided

from bench.speed.trace import MAIN, Allocate, Entry, Free, Launch, Record, View, Wait

_ORIGIN = np.empty(1, np.uint8)


def overlap(a: View, b: View) -> bool:
    """Whether the views share a byte. Interleaved columns of one matrix do not."""
    if a.buffer != b.buffer:
        return False
    # These arrays stand over no memory. NumPy looks only at their addresses and strides.
    starts = (as_strided(_ORIGIN, (2, 1), (view.offset, 1))[1] for view in (a, b))
    first, second = map(as_strided, starts, (a.shape, b.shape), (a.strides, b.strides))
    return np.shares_memory(first, second)


class Ordering:
    """`before[launch]` holds all that is sure to have ended when `launch` starts."""

    def __init__(self, log: Sequence[Entry]) -> None:
        self.launches = [entry for entry in log if isinstance(entry, Launch)]
        self.before: dict[Launch, frozenset[Launch]] = {}
        self._earlier = Launch("the work before", MAIN, [], [])
        # The caching allocator hands freed memory straight back to the stream that took it. So a
        # new buffer may take the place of any that its stream has freed, whatever their sizes.
        self._former_users: dict[int, frozenset[Launch]] = {}
        users: defaultdict[int, set[Launch]] = defaultdict(set)
        of_freed: defaultdict[int, frozenset[Launch]] = defaultdict(frozenset)
        ended = defaultdict(frozenset, {MAIN: frozenset([self._earlier])})
        events, homes = {}, {}
        for entry in log:
            match entry:
                case Launch(stream=stream):
                    self.before[entry] = ended[stream]
                    ended[stream] |= {entry}
                    for view in entry.reads + entry.writes:
                        users[view.buffer].add(entry)
                case Record(stream, event):
                    events[event] = ended[stream]
                case Wait(stream, event):
                    ended[stream] |= events[event]
                case Allocate(stream, buffer):
                    homes[buffer], self._former_users[buffer] = stream, of_freed[stream]
                case Free(buffer):
                    of_freed[homes.get(buffer, MAIN)] |= users[buffer]
        self._joined = ended[MAIN]

    def chain(self) -> int:
        """The most launches that must run one after another."""
        depths = {self._earlier: 0}
        for launch, before in self.before.items():
            depths[launch] = 1 + max(map(depths.__getitem__, before), default=0)
        return max(depths.values())

    def races(self) -> list[str]:
        """Each dependency that neither a stream nor an event orders."""
        found = []
        for index, launch in enumerate(self.launches):
            faults = [*self._data_faults(launch, index), *self._memory_faults(launch)]
            if self._earlier not in self.before[launch]:
                faults.append("does not wait for the work before")
            if launch not in self._joined:
                faults.append("is never waited for")
            found += [f"{self._name(launch)} {fault}" for fault in dict.fromkeys(faults)]
        return found

    def _name(self, launch: Launch) -> str:
        return f"{launch.kernel} (launch {self.launches.index(launch)}, stream {launch.stream})"

    def _data_faults(self, launch: Launch, index: int) -> Iterator[str]:
        for other in self.launches[:index]:
            if other in self.before[launch]:
                continue
            for kind, ours, theirs in (
                ("reads after a write", launch.reads, other.writes),
                ("writes after a read", launch.writes, other.reads),
                ("writes after a write", launch.writes, other.writes),
            ):
                if any(overlap(*pair) for pair in product(ours, theirs)):
                    yield f"{kind} by {self._name(other)}"

    def _memory_faults(self, launch: Launch) -> Iterator[str]:
        for view in launch.reads + launch.writes:
            former = self._former_users.get(view.buffer, frozenset())
            for other in sorted(former - self.before[launch], key=self.launches.index):
                yield f"may be given memory that is still in use by {self._name(other)}"
