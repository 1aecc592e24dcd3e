"""Two real processes under torchrun and gloo, beside one process alone."""

import pytest
import ranks
import torch
import torch.distributed as dist
from process_group import results_of_two_ranks
from training import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
every = pytest.mark.parametrize("name", ranks.OPTIMIZERS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def alone(folder):
    results = {}
    for name in ranks.OPTIMIZERS:
        pair = ranks.start(name)
        ranks.run(name, *pair, range(4))
        ranks.save(*pair, folder / f"one {name}")
        results[name] = ranks.run(name, *pair, range(4, 8))
    return results


@pytest.fixture(scope="module")
def both_ranks(folder, alone):
    return results_of_two_ranks(ranks, folder)


def assert_agree(name, actual, expected):
    """A norm's last bit depends on how the elements are shared out."""
    tolerance = 2e-6 if name == "rule" else 0
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


@every
def test_replicas_keep_the_bits_of_one_process(name, alone, both_ranks):
    for results in both_ranks:
        assert_same(results["ddp", name], alone[name])


@every
def test_uneven_and_empty_shards_step_as_their_whole_does(name, alone, both_ranks):
    first, second = both_ranks
    assert [first["shards"], second["shards"]] == [[4, 1], [3, 0]]
    assert_same(first["fsdp", name], second["fsdp", name])
    assert_agree(name, first["fsdp", name], alone[name])


def test_an_inf_in_one_shard_stops_every_rank(both_ranks):
    assert [results["fsdp", "rule"][-1] for results in both_ranks] == [1, 1]


@every
def test_a_checkpoint_resumes_at_another_world_size(name, folder, alone, both_ranks):
    assert_agree(name, both_ranks[0]["grown", name], alone[name])
    shrunk = ranks.start(name)
    ranks.load(*shrunk, folder / f"two {name}")
    assert_agree(name, ranks.run(name, *shrunk, range(4, 8)), alone[name])


def test_shards_on_a_gpu_step_as_those_on_a_cpu(alone, gpu, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        for name in ranks.OPTIMIZERS:
            pair = ranks.start(name, lambda model: ranks.fully_shard(model.to(gpu)))
            assert_agree(name, [x.cpu() for x in ranks.run(name, *pair, range(8))], alone[name])
    finally:
        dist.destroy_process_group()
