"""Draws docs/tree.svg from a running tree. Run: python docs/draw_tree.py [OUTPUT]"""

import io
import logging
import sys
from datetime import UTC, datetime
from pathlib import Path

from rich.console import Console
from rich.terminal_theme import MONOKAI

import tasc
from supervisors import Actor, Child
from tasc.admin.commands import AdminRequest, answer
from tasc.console.render import draw
from tasc.testing import ManualClock

WIDTH = 80
# Rich's own template loads its font from the web.
TEMPLATE = """\
<svg xmlns="http://www.w3.org/2000/svg" width="{width}" viewBox="0 0 {width} {height}">
<style>
.{unique_id}-matrix {{
    font-family: Menlo, Consolas, "DejaVu Sans Mono", monospace;
    font-size: {char_height}px;
}}
.{unique_id}-title {{ font-family: Helvetica, "DejaVu Sans", sans-serif; font-size: 18px; }}
{styles}
</style>
<defs>{lines}</defs>
{chrome}
<g transform="translate({terminal_x}, {terminal_y})">
{backgrounds}
<g class="{unique_id}-matrix">{matrix}</g>
</g>
</svg>
"""


class Alerts(Actor):
    pass


def read_prices(exchange: str) -> float:
    if exchange == "tokyo":
        raise ConnectionError("the feed refused the connection")
    return 101.5


def ping(device: int) -> None:
    pass


def fill(rt: tasc.Runtime, clock: ManualClock) -> None:
    """Give the runtime something to do, and let half a minute pass."""
    prices = tasc.periodic(read_prices)
    rt.start_scheduler(prices, name="prices", interval="5s", timeout="2s", evict_after=3)
    for exchange in ("london", "new york", "sydney", "tokyo"):
        rt.schedule("prices", exchange, [exchange], detached=True)
    rt.start_scheduler(tasc.periodic(ping), name="report", cron="0 6 * * *", timeout="1h")
    rt.schedule("report", "sales", [0], detached=True)
    rt.subscribe("prices", subscriber=rt.start_child(Child("alerts", Alerts)))
    mail = rt.start_pool("mail", size=5)
    for number in range(15):
        mail.queue(ping, args=[number], delay="1s" if number < 12 else "1h")
    clock.advance("32s")
    rt.pause("prices", "sydney")
    clock.advance("1s")


def main(output: Path) -> None:
    logging.disable()
    console = Console(record=True, width=WIDTH, file=io.StringIO())
    # On a manual clock, so that each run draws the same picture.
    clock = ManualClock(datetime(2030, 1, 1, 3, tzinfo=UTC))
    with tasc.Runtime(clock=clock) as rt:
        fill(rt, clock)
        [reply] = answer(rt._started_engine, AdminRequest("tree"))
    for line in draw(reply, WIDTH):
        console.print(line)
    picture = console.export_svg(title="tasc tree", theme=MONOKAI, code_format=TEMPLATE)
    output.write_text(picture, encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name("tree.svg"))
