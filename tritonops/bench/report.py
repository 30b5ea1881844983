"""Tables and plots of measured rows, on triton.testing.perf_report."""

import contextlib
import io
import re
import zlib
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from tabulate import tabulate
from triton.testing import Benchmark, perf_report

from tritonops.bench.measure import PEERS

mpl.use("Agg")
import matplotlib.pyplot as plt

plt.rcParams["text.parse_math"] = False  # a workload's name is only text

_STYLES = {
    "tritonops": ("tab:red", "-"),
    "eager": ("tab:blue", "-"),
    "compile": ("tab:green", "-"),
    "cudnn": ("tab:orange", "-"),
    "floor": ("black", "--"),
}
_WORDS = {
    "eager": "torch eager", "compile": "torch.compile", "cudnn": "cuDNN or CUDA", "floor": "memory floor",
    "infer": "inference", "train": "training", "pool": "pooling", "nearest": "nearest scaling", "sample": "sampling",
    "resize": "linear and cubic resizing", "deformable": "deformable attention", "roi": "roi_align", "lrn": "LRN",
    "loss": "resize + cross entropy", "pad": "padding",
}  # fmt: skip


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """A spreadsheet must not take a workload's name for a formula."""
    table.replace(r"^([=+\-@\t\r])", r"'\1", regex=True).to_csv(path, index=False)


def with_speedups(table: pd.DataFrame) -> pd.DataFrame:
    peers = [peer for peer in PEERS if peer in table]
    best = table[peers].min(axis=1) if peers else np.nan
    return table.assign(
        over_best_peer=best / table["tritonops"],
        over_eager=table.get("eager", np.nan) / table["tritonops"],
        over_floor=table["tritonops"] / table["floor"],
    )


def geometric_mean(values: pd.Series) -> float:
    return float(np.exp(np.log(values).mean()))


def summary(table: pd.DataFrame) -> pd.DataFrame:
    table = with_speedups(table)
    groups = pd.concat([table, table.assign(family="all")]).groupby(["suite", "family", "mode"], sort=False)
    return groups.agg(
        rows=("name", "size"),
        over_best_peer=("over_best_peer", geometric_mean),
        worst_row=("over_best_peer", "min"),
        over_eager=("over_eager", geometric_mean),
        time_over_floor=("over_floor", geometric_mean),
    ).reset_index()


def summary_text(table: pd.DataFrame) -> str:
    return tabulate(summary(table), "keys", "github", floatfmt=".2f", showindex=False)


def _save(figure: Any, folder: Path, name: str, title: str) -> None:
    figure.suptitle(title, fontsize=10)
    figure.set_layout_engine("constrained")
    stem = re.sub(r"[^A-Za-z0-9]+", "-", name)[:120]
    if re.search("[^a-z0-9_ ,-]", name) or len(stem) == 120:  # or two names could share a file
        stem += f"-{zlib.crc32(name.encode()):08x}"
    figure.savefig(folder / f"{stem}.png", dpi=80)
    plt.close(figure)


def _timed_in(table: pd.DataFrame) -> list[str]:
    return [line for line in _STYLES if line in table and table[line].notna().any()]


def _plot_rows(table: pd.DataFrame, folder: Path, name: str) -> None:
    times = table.set_index(table["name"].astype(str) + " " + table["variant"])[lines := _timed_in(table)]
    figure, axes = plt.subplots(figsize=(9, 1.6 + 0.09 * times.size))
    colours = [_STYLES[line][0] for line in lines]
    times.rename(columns=_WORDS).plot.barh(ax=axes, width=0.85, logx=True, color=colours, fontsize=8)
    axes.set(xlabel="microseconds; shorter is faster", ylabel="")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    _save(figure, folder, name, f"{name}\n{table['measured_on'].iloc[0]}")


def _plot_series(table: pd.DataFrame, bandwidth: bool, folder: Path, name: str) -> None:
    lines, rows = _timed_in(table), list(range(len(table)))
    words, styles = [_WORDS.get(line, line) for line in lines], [_STYLES[line] for line in lines]

    @perf_report(Benchmark(["row"], rows, "line", lines, words, name, {}, y_log=not bandwidth, styles=styles))
    def look_up(row: int, line: str) -> float:
        record = table.iloc[row]
        return float(record["bytes"] / record[line] / 1000 if bandwidth else record[line])

    with contextlib.redirect_stdout(io.StringIO()):
        look_up.run(save_path="")
    figure, axes = plt.gcf(), plt.gca()
    figure.set_size_inches(max(6.5, 0.2 * len(table)), 4)
    axes.set_xticks(rows, [f"{at:g}" if isinstance(at, float) else str(at) for at in table["at"]], fontsize=8)
    axes.set(xlabel=table["series"].iloc[0], ylabel="GB/s" if bandwidth else "microseconds")
    axes.grid(alpha=0.3)
    if not bandwidth:
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(mpl.ticker.NullFormatter())
        axes.yaxis.set_major_locator(mpl.ticker.LogLocator(subs=(1, 2, 5)))
    for line in axes.lines:
        line.set_marker("o" if line.get_linestyle() == "-" else "_")  # the floor of a single row is one point
    axes.legend(axes.lines, words, loc="upper left", bbox_to_anchor=(1, 1))
    _save(figure, folder, name, f"{name}\n{table['measured_on'].iloc[0]}")


def plot_summary(table: pd.DataFrame, folder: Path, suite: str) -> None:
    means = summary(table)
    figure, panels = plt.subplots(1, 2, figsize=(11, 1.8 + 0.35 * means["family"].nunique()), sharey=True)
    titles = {"over_best_peer": "the fastest alternative, call by call", "over_eager": "torch eager"}
    for axes, (column, title) in zip(panels, titles.items(), strict=True):
        heights = (
            means.pivot_table(column, "family", "mode", sort=False, dropna=False).rename(_WORDS).rename(columns=_WORDS)
        )
        heights[::-1].plot.barh(ax=axes, width=0.85, legend=False, ylabel="", xlabel="speed-up, geometric mean")
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_title(f"over {title}", fontsize=10)
        axes.margins(x=0.12)
        for bars in axes.containers:
            axes.bar_label(bars, fmt="%.2f", fontsize=8, padding=2)
    panels[1].legend(loc="upper left", bbox_to_anchor=(1, 1))
    _save(figure, folder, f"{suite} summary", f"tritonops on {table['measured_on'].iloc[0]}")


def plot_results(table: pd.DataFrame, folder: Path) -> None:
    """Per family, time against the floor; per series, time and GB/s; per file, a summary."""
    in_series = table["series"].notna()
    for (suite, family, mode), rows in table[~in_series].groupby(["suite", "family", "mode"]):
        _plot_rows(rows, folder, f"{suite} {family} {mode}")
    for (family, series, variant, mode), rows in table[in_series].groupby(["family", "series", "variant", "mode"]):
        for measure in ("time", "bandwidth"):
            name = f"{family} by {series}, {variant} {mode}, {measure}"
            _plot_series(rows, measure == "bandwidth", folder, name)
    if "eager" in table:
        for suite, rows in table[~in_series].groupby("suite"):
            plot_summary(rows, folder, str(suite))


def plot_landscape(trials: pd.DataFrame, folder: Path, measured_on: str) -> None:
    """Per kernel: every config of every shape class, as time over that class's best."""
    for kernel, rows in trials.groupby("kernel"):
        position, names = pd.factorize(rows["shape_class"])
        slowdown = rows["microseconds"] / rows.groupby("shape_class")["microseconds"].transform("min")
        figure, axes = plt.subplots(figsize=(10, 1.6 + 0.16 * len(names)))
        marks = {
            "config": (rows["verdict"] != "wrong", "|", "grey"),
            "default": (rows["default"], "o", "tab:blue"),
            "chosen": (rows["verdict"] == "chosen", ".", "tab:red"),
            "wrong": (rows["verdict"] == "wrong", "x", "black"),
        }
        for label, (shown, marker, colour) in marks.items():
            axes.scatter(slowdown[shown].clip(upper=3), position[shown], marker=marker, color=colour, label=label)
        axes.set_yticks(range(len(names)), names, fontsize=7)
        axes.set(xlabel="time over the best config (cut off at 3)", ylim=(-1, len(names)))
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
        _save(figure, folder, f"landscape {kernel}", f"{kernel} configs\n{measured_on}")
