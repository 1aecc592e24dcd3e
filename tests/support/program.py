"""Drives the kiln program as a user would."""

import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

BF16_LION = "lion p=bf16[9] g=f32[p] m=f32[p] lr=1"
LION = "lion p=f32[1000] g=[p] m=[p] lr=1e-4"

NO_COMPILERS = {"KILN_LIBLLVM": "/nowhere/libLLVM.so", "KILN_LIBNVRTC": "/nowhere/libnvrtc.so"}

SCALE = """\
// Multiplies x in place.
kernel scale<T: float>(x: inout T[*n], by: f32 = 2) {
  each i in n { x[i] = T(f32(x[i]) * by) }
}
"""


def binary_path():
    default = Path(__file__).parents[2] / "build/release/bin/kiln"
    path = Path(os.environ.get("KILN_BINARY", default)).resolve()
    assert path.is_file(), f"{path} does not exist: build it, or name the program in KILN_BINARY"
    return path


@dataclass
class Program:
    """The program, with a working folder and a cache of its own.

    A command is a list of words, or a string of them with spaces between. `env` adds variables, or
    with None removes them.
    """

    folder: Path
    binary: Path

    @property
    def cache(self):
        return self.folder / "cache"

    def write(self, name, content):
        (self.folder / name).write_bytes(content.encode() if isinstance(content, str) else content)

    def execute(self, command, *, code=0, env=None, **options):
        variables = {**os.environ, "KILN_CACHE_DIR": str(self.cache), **(env or {})}
        result = subprocess.run(
            [self.binary, *_words(command)],
            cwd=self.folder,
            env={name: value for name, value in variables.items() if value is not None},
            capture_output=True,
            encoding="utf-8",
            timeout=120,
            check=False,
            **options,
        )
        assert result.returncode == code, result.stdout + result.stderr
        return result

    def text(self, command, **options):
        return self.execute(command, **options).stdout

    def report(self, command, **options):
        return json.loads(self.text([*_words(command), "--json"], **options))

    def run(self, call, *, device="cpu", **options):
        return self.report(["run", *_words(call), "--device", device], **options)

    def refusal(self, command, *, code, **options):
        """The message of a command that must fail and print no report."""
        result = self.execute(command, code=code, **options)
        assert result.stdout == ""
        return result.stderr

    def entries(self, bundle=None):
        return self.report(f"cache ls --bundle {bundle}" if bundle else "cache ls")["entries"]

    def as_another_build(self, digest):
        """A copy of the program in which the compiler's digest is another."""
        program = self.binary.read_bytes()
        assert digest.encode() in program
        copy = self.folder / "another build" / "kiln"
        copy.parent.mkdir()
        copy.write_bytes(program.replace(digest.encode(), digest[::-1].encode()))
        copy.chmod(0o755)
        return Program(self.folder, copy)


def origin(report):
    """Where the one binary of a run came from."""
    return {(1, 0): "compiled", (0, 1): "disk"}[report["compiles"], report["disk_hits"]]


def _words(command):
    return command.split() if isinstance(command, str) else list(command)
