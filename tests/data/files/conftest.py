import pandas as pd
import pytest

from carnet.data import read_series


@pytest.fixture
def read(tmp_path):
    """Read bytes, text or a frame (saved as CSV without its index) as a file."""

    def read(content, name="data.csv", **options):
        if isinstance(content, pd.DataFrame):
            content = content.to_csv(index=False)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_series(tmp_path / name, **options)

    return read
