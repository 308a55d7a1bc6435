"""Turns rounds of figures into Markdown tables."""

from statistics import geometric_mean, median

from benchmarks.client import Figures

# Server, then workload or "start", then one entry a round: its figures, or why there are none.
Results = dict[str, dict[str, list[Figures | str]]]

START_COLUMNS = {"ready": "Ready, s", "resident": "Resident, GB", "idle": "Idle, % of a core"}
LOAD_COLUMNS = {
    "rate": "Rate",
    "limit": "Limit",
    "first p50": "First token p50, ms",
    "first p99": "p99",
    "gap p50": "Gap p50, ms",
    "gap p99": "p99",
    "tokens a chunk": "Tokens a chunk",
}


def series(rounds: list[Figures | str], figure: str) -> list[float]:
    """A figure in every round; empty if any round lacks it, so that a failure is never averaged away."""
    values = [entry[figure] for entry in rounds if isinstance(entry, dict) and figure in entry]
    return values if len(values) == len(rounds) else []


def ratio(results: Results, server: str, rivals: list[str], workload: str) -> tuple[float, str] | None:
    """The median, over rounds, of the server's rate over that of the best rival, and that rival's name."""
    rates = {name: series(results[name].get(workload, []), "rate") for name in (server, *rivals)}
    finishers = [name for name in rivals if rates[name]]
    if not rates[server] or not finishers:
        return None
    best = max(finishers, key=lambda name: median(rates[name]))
    return median(ours / theirs for ours, theirs in zip(rates[server], rates[best], strict=True)), best


def table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths, strict=True))} |" for row in rows)


def figure_table(results: Results, key: str, title: str, columns: dict[str, str]) -> str:
    rows, notes = [[title, *columns.values()]], ""
    for server, entries in results.items():
        rounds = entries.get(key, [])
        cells = [series(rounds, figure) for figure in columns]
        rows.append(
            [server, *(f"{median(cell):.{2 if median(cell) < 100 else 0}f}" if cell else "-" for cell in cells)]
        )
        if reasons := [entry for entry in rounds if isinstance(entry, str)]:
            rows[-1][1] = "failed"
            notes += f"\n\n{server} failed: {' '.join(reasons[0].split())[:400]}"
        elif not rounds:
            rows[-1][1] = "not run"
    return table(rows) + notes


def render(results: Results, units: dict[str, str], peers: list[str]) -> str:
    """`units` says what each workload's rate counts. With no peers, the first server is the one to beat."""
    parts = [figure_table(results, "start", "Start", START_COLUMNS)]
    parts += [figure_table(results, name, f"{name}, {unit}/s", LOAD_COLUMNS) for name, unit in units.items()]
    rivals, rows = peers or list(results)[:1], []
    for server in (name for name in results if name not in rivals):
        found = [ratio(results, server, rivals, workload) for workload in units]
        mean = f"{geometric_mean(each[0] for each in found if each):.2f}" if all(found) else "-"
        rows.append([server, *(f"{each[0]:.2f} ({each[1]})" if each else "-" for each in found), mean])
    if rows:
        parts.append(table([["Ratio", *units, "Geometric mean"], *rows]))
    return "\n\n".join(parts)
