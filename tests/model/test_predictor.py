import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import torch

from carnet import CARNetConfig
from carnet.model import predictor
from carnet.model.parity import random_batch, random_model


def test_concurrent_calls_get_their_own_forecasts(monkeypatch):
    both_inside, replays = threading.Barrier(2), []

    def graph(work, device):
        """Like a graph, it has one result. It holds a call until another joins it, if one can."""
        result = torch.empty(2, 4, 3)

        def replay():
            with suppress(threading.BrokenBarrierError):
                both_inside.wait(timeout=0.5)
            replays.append(result.copy_(work()))
            return result

        return replay

    monkeypatch.setattr(predictor, "Replayed", graph)
    monkeypatch.setattr(predictor, "_GRAPH_DEVICES", ("cpu",))
    model = random_model(CARNetConfig(3, 8, 4, 4, 16, 8, 16, 2)).eval()
    shared, batches = (
        predictor.Predictor(model),
        [random_batch(model.config, 2, s) for s in range(6)],
    )
    with ThreadPoolExecutor(2) as threads:
        answers = list(threads.map(lambda batch: shared(*batch), batches))
    assert len(replays) == len(batches)
    torch.testing.assert_close(answers, [model(*batch) for batch in batches])
