"""Passes each benchmark's figures to run.py, which names a file for them."""

import json
import os
from typing import NamedTuple

VARIABLE = "KILN_BENCH_RESULTS"


class Result(NamedTuple):
    name: str
    peer: str
    seconds: float
    peer_seconds: float

    @property
    def speed(self) -> float:
        return self.peer_seconds / self.seconds


def record(name: str, peer: str, seconds: float, peer_seconds: float) -> None:
    if path := os.environ.get(VARIABLE):
        with open(path, "a", encoding="utf-8") as file:
            print(json.dumps(Result(name, peer, seconds, peer_seconds)._asdict()), file=file)
