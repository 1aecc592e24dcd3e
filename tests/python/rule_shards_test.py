"""Sums, matrices and 8-bit state under FSDP2, in two real processes beside one alone."""

import pytest
import ranks
import rule_shard_ranks as sharded
import torch
from process_group import results_of_two_ranks
from training import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def both_ranks(folder):
    return results_of_two_ranks(sharded, folder)


@pytest.mark.parametrize("name", sharded.RULES)
def test_a_rule_follows_one_process_and_resumes_to_the_bit(name, both_ranks):
    start = sharded.run(*sharded.start(name), [])
    alone = sharded.run(*sharded.start(name), range(6))
    for results in both_ranks:
        weights, resumed = results[name]
        assert_same(resumed, weights)
        # A shard's blocks of codes begin where it does.
        share = 0.03 if name == "coded" else 1e-5
        for ours, expected, first in zip(weights, alone, start, strict=True):
            assert (ours - expected).norm() < share * (expected - first).norm()


@pytest.mark.parametrize("name", sharded.DROP_INS)
def test_a_drop_in_keeps_the_bits_of_one_process_which_loads_its_state(name, folder, both_ranks):
    alone = sharded.run(*sharded.start(name), range(6))
    for results in both_ranks:
        assert_same(results[name], (alone, alone))
    shrunk = sharded.start(name)
    ranks.load(*shrunk, folder / name)
    assert_same(sharded.run(*shrunk, range(3, 6)), alone)


def test_a_rank_holds_only_its_own_codes(both_ranks):
    codes = [(x["codes"].dtype, x["codes"].shape) for x in both_ranks]
    assert codes == [(torch.uint8, (2, 384)), (torch.uint8, (1, 384))]
