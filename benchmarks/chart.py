"""Draws each workload's rates as bars, relative to the best peer's."""

from html import escape
from statistics import median

from benchmarks.report import Results, series

OURS, PEERS = ("#d9480f", "#ffa94d"), ("#495057", "#868e96", "#ced4da")
WIDTH, LEFT, RIGHT, BAR, GAP = 760, 150, 130, 15, 14


def draw(results: Results, units: dict[str, str], peers: list[str], title: str) -> str:
    ours = [name for name in results if name not in peers]
    colours = dict(zip(ours, OURS * len(ours), strict=False)) | dict(zip(peers, PEERS * len(peers), strict=False))
    groups = {}
    for workload in units:
        rates = {name: median(found) for name in results if (found := series(results[name].get(workload, []), "rate"))}
        if best := max((rates[name] for name in peers if name in rates), default=0):
            groups[workload] = {name: (rate, rate / best) for name, rate in rates.items()}
    scale = (WIDTH - LEFT - RIGHT) / max((ratio for bars in groups.values() for _, ratio in bars.values()), default=1)

    parts, x, y = [_text(12, 24, title, 'font-weight="bold"')], 12, 66
    for name, colour in colours.items():
        parts += [f'<rect x="{x}" y="37" width="11" height="11" fill="{colour}"/>', _text(x + 16, 47, name)]
        x += 36 + 7 * len(name)
    for workload, bars in groups.items():
        parts += [_text(12, y + 12, workload, 'font-weight="bold"'), _text(12, y + 28, f"{units[workload]}/s")]
        for name, (rate, ratio) in bars.items():
            label = f"{rate:.{0 if rate >= 20 else 2}f}" + ("" if name in peers else f" ({ratio:.1f}\u00d7)")
            parts.append(
                f'<rect x="{LEFT}" y="{y}" width="{ratio * scale:.0f}" height="{BAR - 2}" fill="{colours[name]}"/>'
            )
            parts.append(_text(round(LEFT + ratio * scale + 6), y + 11, label))
            y += BAR
        y += GAP
    frame = f'xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y}" font-family="sans-serif" font-size="12"'
    return "\n".join([f"<svg {frame}>", '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])


def _text(x: int, y: int, words: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y}" fill="#212529" {style}>{escape(words)}</text>'
