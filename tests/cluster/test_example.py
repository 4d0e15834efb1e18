import itertools
import os
import re
import sys

import pytest

from tests.cli.programs import EXAMPLES, run


@pytest.mark.slow
def test_the_example_counts_on_through_two_kills_and_leaves_nothing_behind(tmp_path):
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    result = run(sys.executable, EXAMPLES / "three_nodes.py", cwd=tmp_path, env=environment)
    assert result.returncode == 0
    assert "Traceback" not in result.stderr
    counts, owners = zip(*re.findall(r"(\d+)  counted by (\w+)", result.stdout), strict=True)
    assert list(map(int, counts)) == list(range(int(counts[0]), int(counts[-1]) + 1))
    assert [owner for owner, _ in itertools.groupby(owners)] == ["ash", "birch", "cedar"]
    assert re.findall(r"kill -9 (\w+)", result.stdout) == ["ash", "birch"]
    assert list(tmp_path.iterdir()) == []
