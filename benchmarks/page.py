"""Writing the results as a page of the manual, with a chart."""

import datetime
import os
import platform
import subprocess
from importlib import metadata
from pathlib import Path

from benchmarks.harness import Comparison, cells

PACKAGES = ["numpy", "scipy", "llvmlite", "jax", "torch", "numpyro", "statsmodels"]
PACKAGES += ["autograd", "dask", "scikit-learn", "nutpie"]

INTRODUCTION = """\
`make bench` runs every comparison and writes this page, in about half an hour.
`make bench SUITES="gradients --page"` runs one suite, and rewrites the page from the latest record
of each. Sampling needs `PROBKIT_REFERENCE` to name the folder that holds posteriordb's data.

- A ratio says how many times better probkit's figure is than the one beside it, from the same run.
  On shared cores it can move by a fifth from run to run, and by more on another processor.
- Unless a section says otherwise, a time is the median of seven turns on each side, in alternation.
- *Cache* is the compile cache. Warm: the code was compiled before the timing began. Empty: the
  time includes compiling. Each suite starts with an empty cache of its own.
- A rival that was stopped gives only a bound, marked ≥.
- Bounds, comparisons with probkit itself or with a fixed cap, and targets below 1x are shown, but
  are not counted among the targets met."""


def hardware():
    from probkit.compiler.llvm import machine

    name = platform.processor() or platform.machine()
    if Path("/proc/cpuinfo").exists():
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next((x.partition(":")[2].strip() for x in lines if "model name" in x), name)
    core = machine.target().cpu
    vectors = f"{8 * machine.host().vector_bytes}-bit vectors"
    return f"{os.cpu_count()} cores of {name} ({core}, {vectors}), {platform.system()}"


def versions():
    found = [f"Python {platform.python_version()}"]
    for package in PACKAGES:
        try:
            found.append(f"{package} {metadata.version(package)}")
        except metadata.PackageNotFoundError:
            continue
    if python := os.environ.get("PROBKIT_NUTPIE_PYTHON"):
        code = "from importlib.metadata import version as v; import cmdstanpy as c\n"
        code += "stan = c.cmdstan_version()\n"
        code += "print('nutpie', v('nutpie') + (', CmdStan %d.%d' % stan if stan else ''))"
        found.append(subprocess.check_output([python, "-c", code], text=True).strip())
    return ", ".join(found)


def circumstances():
    """When, on what and with what a suite ran."""
    return {"date": str(datetime.date.today()), "hardware": hardware(), "versions": versions()}


def table(comparisons):
    rows = [
        "| measure | cache | probkit | beside | its figure | ratio | target |",
        "|---|---|--:|---|--:|--:|---|",
    ]
    for c in comparisons:
        ours, theirs, ratio, verdict = cells(c)
        verdict = verdict.replace("MISSED", "**missed**")
        row = c.name, c.cache or "", ours, c.rival, theirs, ratio, verdict
        rows.append(f"| {' | '.join(row)} |")
    return "\n".join(rows)


def chart(comparisons, path):
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter

    figure = Figure(figsize=(11, 1 + 0.19 * len(comparisons)), layout="constrained")
    axes, rows = figure.subplots(), range(len(comparisons))
    colours = ["#2a6f97" if c.met else "#c8553d" for c in comparisons]
    axes.hlines(rows, 1, [max(c.ratio, 0.1) for c in comparisons], colors=colours, linewidth=6)
    axes.plot([c.target for c in comparisons], rows, "k|", label="target")
    axes.axvline(1, color="0.5", linewidth=0.8)
    cold = lambda c: ", empty cache" * (c.cache == "empty")
    labels = [f"{c.name[:84]}{cold(c)} / {c.rival[:28]}" for c in comparisons]
    axes.set_yticks(rows, labels, fontsize=7)
    axes.set(xscale="log", ylim=(len(comparisons), -1), xlabel="times better (red: target missed)")
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)


def section(title, record, results):
    if not results:
        return [f"## {title}", "Not run."]
    measured = "Measured on {date} with {hardware}; {versions}.".format(**record)
    return [f"## {title}", record["method"].strip(), table(results), measured]


def write(records, path):
    """`records` holds, under each suite's title, what it recorded, or None if it has not run."""
    suites = {
        title: [Comparison(**r) for r in record["results"]] if record else []
        for title, record in records.items()
    }
    everything = [c for results in suites.values() for c in results]
    counted = [c for c in everything if c.counted]
    missed = [c for c in everything if not c.met and not c.bound]
    parts = [
        "# Benchmarks",
        INTRODUCTION,
        f"{sum(c.met for c in counted)} of {len(counted)} targets against a rival are met.",
    ]
    if missed:
        parts += ["Every target that was missed, counted or not:", table(missed)]
    if counted:
        chart(counted, path.with_suffix(".png"))
        parts.append(f"![The ratio and target of each]({path.with_suffix('.png').name})")
    for title, record in records.items():
        parts += section(title, record, suites[title])
    path.write_text("\n\n".join(parts) + "\n", encoding="utf-8")
