"""Sums for each tensor and 8-bit state under FSDP2, in two real processes beside one alone."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import rule_shard_ranks as ranks
import torch
from training import assert_same

import kiln


@pytest.fixture(scope="module")
def both_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    own = {"PYTHONPATH": str(Path(kiln.__file__).parents[1]), "GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(
        [*torchrun, *rendezvous, ranks.__file__, folder],
        env=os.environ | own | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("name", ranks.OPTIMIZERS)
def test_shards_follow_one_process_and_resume_to_the_bit(name, both_ranks):
    start = ranks.run(*ranks.start(name), [])
    alone = ranks.run(*ranks.start(name), range(6))
    for results in both_ranks:
        sharded, resumed = results[name]
        assert_same(resumed, sharded)
        # A shard's blocks of codes begin where it does.
        share = 0.03 if name == "coded" else 1e-5
        for ours, expected, first in zip(sharded, alone, start, strict=True):
            assert (ours - expected).norm() < share * (expected - first).norm()


def test_what_needs_whole_tensors_refuses_shards(both_ranks):
    assert "muon: it needs whole matrices" in both_ranks[0]["muon"]
    assert "Adafactor: a parameter is a DTensor" in both_ranks[0]["drop-in"]
