"""The claims of the sizing table, by the benchmark's own measures."""

import sys

import pytest

from bench.distributed import PEAK, SENT, on_device, traffic
from bench.launch import launch


@pytest.mark.skipif(sys.platform != "linux", reason="the bytes written come from /proc")
def test_memory_follows_a_ranks_own_channels_and_traffic_follows_none():
    def measure(count, task, channels):
        return launch(count, on_device, task, "channel", channels, 1)[0]

    step = measure(2, "step", 2000)
    assert step[PEAK] == pytest.approx(measure(1, "step", 1000)[PEAK], rel=0.02)
    assert step[SENT] == pytest.approx(traffic(2), rel=0.02)
    narrow, wide = (measure(2, "predict", channels) for channels in (20, 2000))
    assert 0 < narrow[SENT] == pytest.approx(wide[SENT], abs=0.2)
