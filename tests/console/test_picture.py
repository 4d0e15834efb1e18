import re
import sys
from pathlib import Path
from xml.etree import ElementTree

from tests.cli.programs import run

DOCS = Path(__file__).parents[2] / "docs"


def words_in(picture):
    texts = ElementTree.parse(picture).iter("{http://www.w3.org/2000/svg}text")
    return " ".join(each.text for each in texts).split()


def test_the_picture_shows_what_the_script_draws_today_and_loads_nothing(folder):
    assert run(sys.executable, DOCS / "draw_tree.py", folder / "tree.svg").returncode == 0
    assert "evicted" in words_in(folder / "tree.svg")
    assert words_in(DOCS / "tree.svg") == words_in(folder / "tree.svg"), "run docs/draw_tree.py"
    addresses = re.findall(r"//[\w.]+", (DOCS / "tree.svg").read_text("utf-8"))
    assert addresses == ["//www.w3.org"], "only the name of SVG's namespace may be there"
