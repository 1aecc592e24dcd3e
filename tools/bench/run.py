"""Runs every benchmark beside its peers on a GPU, and writes a table and a chart of them.

usage: python tools/bench/run.py BUILD_FOLDER OUTPUT_FOLDER [PROGRAM...]

BUILD_FOLDER is a build with Python, such as build/release. The peers are those of
tools/requirements/test.txt, with JAX for CUDA, and flash-attn-4 where it is installed; the chart
needs matplotlib. With PROGRAMs, such as attention_sets.py or kiln-bench, only those run, and the
others keep their figures in OUTPUT_FOLDER.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from results import VARIABLE, Result

HERE = Path(__file__).parent
PROGRAMS = [
    "kiln-bench",
    "cpu_adamw.py",
    "attention_sets.py",
    "attention.py",
    "flex.py",
    "user_kernels.py",
    "products.py",
    "dots.py",
    "rows.py",
    "python_peers.py",
    "optimizer_rules.py",
    "attention_host.py",
    "train_gpt2.py",
    "transformers_step.py",
    "kv_cache.py",
    "decoding.py",
    "jax_attention.py",
]


def figures_of(program: str, output: Path) -> Path:
    return (output / program).with_suffix(".jsonl")


def succeeds(program: str, build: Path, output: Path) -> bool:
    figures = figures_of(program, output)
    figures.unlink(missing_ok=True)
    is_script = program.endswith(".py")
    command = [sys.executable, str(HERE / program)] if is_script else [str(build / "bin" / program)]
    settings = {VARIABLE: str(figures), "PYTHONPATH": str(build / "python")}
    if others := os.environ.get("PYTHONPATH"):
        settings["PYTHONPATH"] += os.pathsep + others
    return subprocess.run(command, env=os.environ | settings, check=False).returncode == 0


def table(results: list[Result]) -> str:
    rows = [
        f"| {r.name} | {r.seconds * 1e6:.1f} | {r.peer} | {r.peer_seconds * 1e6:.1f} "
        f"| {r.speed:.2f}x |"
        for r in results
    ]
    heading = ["| Case | Kiln, µs | Peer | Peer, µs | Speed |", "|---|---|---|---|---|"]
    return "\n".join([*heading, *rows, ""])


def draw(results: list[Result], path: Path) -> None:
    """A bar for each case, to the right of 1 where Kiln is faster."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 0.9 + 0.22 * len(results)), layout="constrained")
    axes = figure.subplots()
    speeds = [result.speed for result in results]
    bars = axes.barh(
        range(len(results)),
        [speed - 1 for speed in speeds],
        left=1,
        color=["#2a7ab0" if speed >= 1 else "#c8553d" for speed in speeds],
    )
    axes.bar_label(bars, [f"{speed:.2f}x" for speed in speeds], padding=3, fontsize=8)
    axes.set_yticks(range(len(results)), [f"{r.name} / {r.peer}" for r in results], fontsize=8)
    axes.set_ylim(len(results) - 0.5, -0.5)
    axes.set_xscale("log", base=2)
    axes.set_xlim(min(*speeds, 1) / 1.4, max(*speeds, 1) * 1.4)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("Kiln's speed over its peer's")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "kiln"}):
        figure.savefig(path, metadata={"Date": None})


def write_report(output: Path) -> None:
    files = [figures_of(program, output) for program in PROGRAMS]
    lines = [line for file in files if file.exists() for line in file.read_text().splitlines()]
    results = [Result(**json.loads(line)) for line in lines]
    (output / "results.md").write_text(table(results), encoding="utf-8")
    if results:
        draw(results, output / "results.svg")


def main(build: Path, output: Path, programs: list[str]) -> int:
    if unknown := set(programs) - set(PROGRAMS):
        raise SystemExit(f"unknown program {unknown.pop()!r}; there are {', '.join(PROGRAMS)}")
    output.mkdir(parents=True, exist_ok=True)
    failed = [program for program in programs if not succeeds(program, build, output)]
    write_report(output)
    for program in failed:
        print("failed:", program, file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    if len(sys.argv) < 3:
        raise SystemExit(__doc__)
    sys.exit(
        main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve(), sys.argv[3:] or PROGRAMS)
    )
