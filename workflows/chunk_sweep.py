"""Which chunk size loads fastest? Loads a model at each size, and plots the rates.

python workflows/chunk_sweep.py MODEL.gguf [--pattern pipelined] [--sizes 64K,1M,16M] [--plot sweep.html]
"""

import argparse
import statistics
from collections import defaultdict
from pathlib import Path

from bokeh.embed import file_html
from bokeh.plotting import figure
from bokeh.resources import INLINE

import gguf_profile
from gguf_profile.units import format_size, parse_size


def sizes(text):
    return sorted({parse_size(size) for size in text.split(",")})


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("model")
parser.add_argument("--pattern", default="pipelined")
parser.add_argument("--devices", type=int, help="default: every GPU")
parser.add_argument("--sizes", type=sizes, default="64K,256K,1M,4M,16M,64M", help="default: %(default)s")
parser.add_argument("--rounds", type=int, choices=range(1, 101), default=3, metavar="N", help="runs of each size (3)")
parser.add_argument("--plot", type=Path, default="chunk-sweep.html", help="default: %(default)s")
arguments = parser.parse_args()

rates = defaultdict(lambda: defaultdict(list))
try:
    # Every size in each round, so that a machine's drift falls on all alike.
    for size in arguments.sizes * arguments.rounds:
        options = {"pattern": arguments.pattern, "chunk_size": size, "repeats": 1, "ceilings": False}
        run = gguf_profile.profile(arguments.model, arguments.devices, progress=True, **options)
        for load in run.summary.loads:
            rates[load.cache][size].append(load.file_gb_per_s.median)
except gguf_profile.ProfileError as error:
    raise SystemExit(f"Error: {error}") from None

title = f"{Path(arguments.model).name}, pattern {arguments.pattern}"
title += "" if run.summary.gpu_measured else ". No GPU was measured"
plot = figure(title=title, x_axis_type="log", x_axis_label="Chunk size", y_axis_label="File GB/s: median and range")
plot.xaxis.ticker = arguments.sizes
plot.xaxis.major_label_overrides = {size: format_size(size) for size in arguments.sizes}
plot.y_range.start = 0
print(f"{title}.")
for cache, by_size in rates.items():
    style = {"color": {"cold": "#0072b2", "warm": "#d55e00"}.get(cache, "gray"), "legend_label": cache}
    measured = sorted(by_size)
    low, middle, high = ([how(by_size[size]) for size in measured] for how in (min, statistics.median, max))
    plot.line(measured, middle, **style)
    plot.scatter(measured, middle, size=8, **style)
    plot.segment(measured, low, measured, high, **style)
    for size, *figures in zip(measured, middle, low, high, strict=True):
        print(cache, f"{format_size(size):>8}: " + "{:.3g} GB/s ({:.3g}–{:.3g})".format(*figures))
plot.legend.location = "bottom_right"
try:
    arguments.plot.write_text(file_html(plot, INLINE, title))
except OSError as error:
    raise SystemExit(f"Error: cannot write {arguments.plot}: {error.strerror}. Choose another --plot.") from None
print(f"Plot: {arguments.plot}")
