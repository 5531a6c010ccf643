import re
from pathlib import Path


def test_the_examples_run():
    page = (Path(__file__).parents[2] / "docs" / "model.md").read_text()
    names = {}
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert len(names["history"]) == 2
