"""Runs clang-tidy on the batches that a build compiles, so that each header is parsed few times.

Some checks see only the main file, so a batch's sources are pasted together and not included.
Findings are then given their places in the sources again.
"""

import argparse
import json
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CLANG_TIDY = Path(sys.executable).with_name("clang-tidy")


@dataclass
class Batch:
    sources: list[Path]
    flags: list[str]


def flags_of(command: str) -> list[str]:
    words = shlex.split(command)
    return words[1 : words.index("-o")]


def batches_of(build: Path, wanted: set[Path]) -> list[Batch]:
    """Every wanted source once. One that the build lacks is taken for a user of the library."""
    batches = []
    left = set(wanted)
    for entry in json.loads((build / "compile_commands.json").read_text()):
        file = Path(entry["file"])
        members = [file]
        if file.parent.name == "Unity":
            members = [Path(name) for name in re.findall(r'#include "(.*)"', file.read_text())]
        if sources := [source for source in map(Path.resolve, members) if source in left]:
            left.difference_update(sources)
            batches.append(Batch(sources, flags_of(entry["command"])))
    as_user = ["-std=c++20", "-Wall", "-Wextra", "-Wshadow", f"-I{ROOT / 'include'}"]
    return batches + [Batch([source], as_user) for source in sorted(left)]


def paste(sources: list[Path]) -> tuple[str, list[str]]:
    """The sources as one text, and where each of its lines came from."""
    lines, places = [], []
    included: set[str] = set()
    for source in sources:
        by_others = set(included)
        for number, line in enumerate(source.read_text().splitlines(), start=1):
            if match := re.match(r"#include \S+", line):
                included.add(match[0])
                if match[0] in by_others:
                    by_others.remove(match[0])
                    line += "  // NOLINT(readability-duplicate-include): another source's"
            lines.append(line + "\n")
            places.append(f"{source}:{number}")
    return "".join(lines), places


def check(batch: Batch, scratch: Path) -> bool:
    text, places = paste(batch.sources)
    scratch.write_text(text)
    folders = dict.fromkeys(f"-iquote{source.parent}" for source in batch.sources)
    # A source that stands alone is read in place, where its folder's own .clang-tidy applies.
    pasted = [f"--config-file={ROOT / '.clang-tidy'}", str(scratch)]
    what = pasted if len(batch.sources) > 1 else [str(batch.sources[0])]
    flags = [*batch.flags, *folders, "-Wno-unknown-warning-option"]
    result = subprocess.run(
        [CLANG_TIDY, "--quiet", *what, "--", *flags], capture_output=True, text=True
    )
    report = re.sub(r"(?m)^\d+ warnings? generated\.\n", "", result.stdout + result.stderr)
    report = re.sub(rf"{re.escape(str(scratch))}:(\d+)", lambda at: places[int(at[1]) - 1], report)
    print(re.sub(r"(?m)^ *\d* \| ", "    ", report), end="", flush=True)
    return result.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("build", type=Path, help="a folder with compile_commands.json")
    parser.add_argument("sources", type=Path, nargs="*")
    arguments = parser.parse_args()

    batches = batches_of(arguments.build, {source.resolve() for source in arguments.sources})
    batches.sort(key=lambda batch: len(batch.sources), reverse=True)
    folder = arguments.build.resolve() / "tidy"
    folder.mkdir(exist_ok=True)
    scratches = [folder / f"batch_{number}.cpp" for number in range(len(batches))]
    with ThreadPoolExecutor(arguments.jobs) as pool:
        failures = list(pool.map(check, batches, scratches)).count(False)
    print(
        f"clang-tidy: {len(arguments.sources)} sources, {len(batches)} batches, {failures} failed"
    )
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
