"""How many times better than its peer tasc did, for each row that has a peer."""

from __future__ import annotations

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.table import PEERS, Row


def draw(ratios: list[tuple[Row, float | None]], path: Path) -> None:
    bars, subject = {}, ""
    for row, ratio in ratios:
        subject = subject if row.work.startswith("…") else row.work.partition(":")[0]
        if ratio and row.beside in PEERS:
            label = f"{row.work.replace('…', f'{subject}:').replace('`', '')} ({row.beside})"
            bars[label] = ratio if row.unit.endswith("/s") else 1 / ratio
    figure = Figure(figsize=(13, 0.8 + 0.3 * len(bars)), layout="constrained")
    axes = figure.subplots()
    colours = ["#2a7f62" if times >= 1 else "#b5533c" for times in bars.values()]
    drawn = axes.barh(list(bars), [times - 1 for times in bars.values()], left=1, color=colours)
    axes.bar_label(drawn, [f"{times:.3g}" for times in bars.values()], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="times better than the peer (log scale)")
    axes.set_xlim(min(bars.values()) / 4, max(bars.values()) * 3)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110, metadata={"Software": None})
