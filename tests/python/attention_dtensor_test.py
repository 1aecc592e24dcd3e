"""Kiln's operators on DTensors, in two real processes."""

from helpers import run_python

SCRIPT = """
import torch
import torch.distributed as dist
from helpers import refused
from plain_attention import plain_attention
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

from kiln.compat.sparse_attention import MatMul
from kiln.torch import BlockLayout, attention, scaled_dot_product_attention


def check(mesh, ours, plain, shapes, given, expected):
    tensors = [torch.randn(shape, requires_grad=True) for shape in shapes]
    shards = [distribute_tensor(x.detach(), mesh, [given]).requires_grad_() for x in tensors[:3]]
    shards += [distribute_tensor(x.detach(), mesh).requires_grad_() for x in tensors[3:]]
    o, truth = ours(*shards), plain(*(x.double() for x in tensors))
    assert o.placements == (expected,)
    actual = o, *torch.autograd.grad(o.square().sum(), shards)
    torch.testing.assert_close(
        [x.full_tensor() for x in actual],
        [truth.float(), *torch.autograd.grad(truth.square().sum(), tensors)],
        rtol=1e-4,
        atol=1e-4,
    )


def main(rank):
    dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)

    def biased(function):
        return lambda q, k, v, bias: function(q, k, v, bias=bias)

    for kv_heads, given, expected in [
        (2, Shard(0), Shard(0)),
        (2, Shard(1), Shard(1)),
        (1, Shard(1), Shard(1)),
        (3, Shard(1), Replicate()),
        (2, Shard(2), Replicate()),
    ]:
        shapes = [(2, heads, 32, 16) for heads in (6, kv_heads, kv_heads)] + [(1, 6, 1, 32)]
        check(mesh, biased(attention), biased(plain_attention), shapes, given, expected)

    shapes, live = [(2, 2, 32, 16)] * 3, torch.tensor([[[1, 0], [1, 1]], [[0, 1], [1, 0]]])
    layout, seen = BlockLayout(live, 16), live.kron(torch.ones(1, 16, 16)).bool()
    compiled = torch.compile(scaled_dot_product_attention, backend="aot_eager", fullgraph=True)
    check(mesh, compiled, plain_attention, shapes, Shard(1), Shard(1))
    check(
        mesh,
        lambda *qkv: attention(*qkv, block_layout=layout),
        lambda *qkv: plain_attention(*qkv, mask=seen),
        shapes,
        Shard(1),
        Shard(1),
    )
    scores, mix = MatMul(live, 16, "sdd", trans_b=True), MatMul(live, 16, "dsd")
    check(
        mesh,
        lambda q, k, v: mix(scores(q, k) / 16, v),
        lambda q, k, v: (q @ k.mT * seen / 16) @ v,
        shapes,
        Shard(0),
        Shard(0),
    )

    whole = torch.randn(1, 2, 32, 16).repeat(2, 1, 1, 1)
    torch.manual_seed(rank)
    for placement in (Replicate(), Shard(0)):
        x = distribute_tensor(whole, mesh, [placement])
        own = scaled_dot_product_attention(x, x, x, dropout_p=0.5).to_local()
        both = [torch.empty_like(own) for _ in range(2)]
        dist.all_gather(both, own)
        assert torch.equal(*both) == placement.is_replicate()
    with refused("a plain tensor of shape [2, 2, 32, 16] is mixed with DTensors"):
        attention(whole, x, x)
    dist.barrier()
    dist.destroy_process_group()


# A forked process ends without finalizing Python, which a worker of gloo might not survive.
torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
print("agreed")
"""


def test_each_rank_attends_to_its_own_shards(tmp_path):
    variables = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": 1}
    assert run_python(SCRIPT, tmp_path, **variables) == "agreed"
