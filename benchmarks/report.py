"""Tables and charts from the records of a run."""

import itertools
import math
import re
from collections.abc import Iterable
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.measure.forward import Record, best_peer, ours_beside

ALIGNED_RIGHT = {"Ours", "Limit", "Float64 time", "Memory time", "On normal data", "Ratio"}
UNITS = {"": 1, "k": 10**3, "M": 10**6}


def figure_of(time: float) -> str:
    return f"{time:,.0f}" if time >= 100 else f"{time:.1f}" if time >= 3 else f"{time:.2f}"


def memory_cell(record: Record) -> str:
    """Our peak memory, and the best peer's."""
    names = filter(None, ["ours", best_peer(record)])
    return ", ".join(f"{name} {figure_of(record['memory'][name] / 1e6)}" for name in names)


def best_peer_cell(record: Record) -> str:
    best = best_peer(record)
    return f"{ours_beside(record, best) / record['peers'][best]:.2f}× {best}" if best else ""


def verdicts_of(record: Record) -> str:
    return "; ".join(
        f"{v['ratio']:.2f}× {v['against']} (target {v['target']:g}{'' if v['met'] else ', MISSED'})"
        for v in record["targets"]
        if v["ratio"] is not None
    )


def cells_of(record: Record) -> dict[str, str]:
    """The table's cells, by column. Each kind of case has only the columns that apply to it."""
    ours = figure_of(record["ours"])
    if record.get("is_modelled"):
        return {
            "Case": record["case"].split(": ")[1],
            "Float64 time": ours,
            "Memory time": figure_of(record["limit"]),
            "Ratio": f"{record['ours'] / record['limit']:.2f}",
        }
    if times := record.get("times_by_data"):
        (baseline,) = record["peers"].values()
        return {
            "Case": record["case"],
            "Slowest data": max(times, key=times.get),
            "Ours": ours,
            "On normal data": figure_of(baseline),
            "Ratio": f"{record['ours'] / baseline:.2f}",
        }
    if record["ours_wall"]:
        ours += f" (wall {figure_of(record['ours_wall'])})"
    # Every CPU time is a wall-clock time, so the "(wall)" label says nothing there.
    label = " (wall)" if record["device"] == "cpu" else "\0"
    others = ", ".join(f"{name} {figure_of(time)}" for name, time in record["peers"].items())
    cells = {"Case": record["case"], "Ours": ours}
    if "same_weights" not in record:
        cells["Limit"] = figure_of(record["limit"]) if record["limit"] else ""
    cells |= {"Peers": others, "Over the best peer": best_peer_cell(record)}
    if "memory" in record:
        cells["Peak memory, MB"] = memory_cell(record)
    if "same_weights" in record:
        cells["Same weights on each run"] = ", ".join(
            f"{name} {'yes' if same else 'no'}" for name, same in record["same_weights"].items()
        )
    return {column: cell.replace(label, "") for column, cell in cells.items()}


def line_of(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def table_row(record: Record) -> str:
    return line_of(cells_of(record).values())


def header_of(record: Record) -> str:
    columns = cells_of(record)
    rules = "|".join("--:" if column in ALIGNED_RIGHT else "---" for column in columns)
    return f"{line_of(columns)}\n|{rules}|"


def speed_chart(records: list[Record], path: Path) -> None:
    """Plots time against size for the N×3 mean with no options."""
    series: dict[str, list[tuple[int, float]]] = {}
    for record in records:
        if match := re.fullmatch(r"mean (\d+)([kM]?)x3(, [12] threads?)?", record["case"]):
            points = int(match[1]) * UNITS[match[2]]
            times = {
                "torch_reduce": record["ours"],
                "read limit": record["limit"],
                **record["peers"],
            }
            for name, time in times.items():
                if "(wall)" not in name:
                    series.setdefault(name, []).append((points, time / record["limit"]))
    if not series:
        return
    figure = Figure(figsize=(7.5, 3.8), layout="constrained")
    axes = figure.subplots()
    styles: dict[str, Record] = {
        "torch_reduce": {"color": "black", "linewidth": 2.5, "marker": "o", "zorder": 3},
        "read limit": {"color": "grey", "linestyle": "--"},
    }
    for name, line in series.items():
        axes.loglog(*zip(*line, strict=True), label=name, **styles.get(name, {"marker": "."}))
    highest = max(ratio for line in series.values() for _, ratio in line)
    ticks = [2**power for power in range(math.ceil(math.log2(highest)) + 1)]
    axes.set_yticks(ticks, [f"{tick}×" for tick in ticks])
    axes.minorticks_off()
    axes.set(xlabel="points", ylabel="time over the read limit (lower is faster)")
    axes.set_title(f"Mean of N×3 float32, {records[0]['hardware']}", fontsize=11)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)


def write(records: list[Record], folder: Path) -> None:
    tables = []
    for device in dict.fromkeys(record["device"] for record in records):
        on_device = [record for record in records if record["device"] == device]
        title = "{hardware}, torch {torch}, commit {commit}. Times in µs.".format(**on_device[0])
        tables.append(f"{title}\n")
        for header, alike in itertools.groupby(on_device, header_of):
            tables.append("\n".join([header, *map(table_row, alike), ""]))
        speed_chart(on_device, folder / f"speed_{device}.png")
    (folder / "results.md").write_text("\n".join(tables))
