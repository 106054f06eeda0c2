import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("page", ["client", "entities", "schedules"])
def test_the_examples_print_what_their_comments_say(page, tmp_path):
    text = (Path(__file__).parents[2] / "docs" / f"{page}.md").read_text()
    code = "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    expected = re.findall(r"print\(.*\)  # (.*)", code)
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.stdout.splitlines(), done.stderr) == (expected, "")
    assert expected
