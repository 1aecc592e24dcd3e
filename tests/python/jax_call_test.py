"""kiln.jax.call."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import SCALE, refused, run_python
from jax_helpers import assert_close, jax, jnp, normal, on_device, tokens
from support.manual import blocks

import kiln
from kiln._outputs import DTYPES
from kiln.jax import call

pytestmark = pytest.mark.usefixtures(on_device.__name__)
RELEASED = Path(__file__).parents[1] / "compatibility" / "0.1"
Shape = jax.ShapeDtypeStruct

SCALARS = """
kernel scalars(y: out f64[2], i: out i64[2], u: out u64[], real: f64, signed: i64, unsigned: u64,
               flag: bool, const known: i32 = 5, maybe: f32?) {
  y[0], y[1] = real, select(present(maybe), f64(maybe), -1)
  i[0], i[1] = signed, select(flag, i64(known), 0)
  u[] = unsigned
}"""
SPLIT = """
kernel split(x: f32[n], positive: out bool[n]?, y: out f32[n], total: inout f32[], w: f32[n]?) {
  each i in n {
    var v = x[i]
    if present(w) { v *= w[i] }
    if present(positive) { positive[i] = v > 0 }
    y[i] = v
    reduce added = sum(v)
  }
  total[] += added
}"""
ADD = """
kernel add(y: inout f32[*n], x: f32[*n], by: each f32 = 1) { each i in n { y[i] += by * x[i] } }"""
HEAD = "kernel head<U: float>(x: f32[n], y: out U[m]) { each i in m { y[i] = U(x[i]) } }"


def test_an_output_follows_from_the_inputs_or_stands_in_its_place():
    scale, x = kiln.parse(SCALE), normal(3, 5)
    for arguments in (x, 3), (x, Shape(x.shape, x.dtype), 3), (x, np.zeros_like(x), 3):
        assert_close(call(scale, *arguments), 3 * x)
    assert_close(jax.jit(lambda x, by: call(scale, x, by=by))(x, 0.5), x / 2)
    assert_close(call(scale, x=x, by=np.float64(4)), 4 * x)
    assert call(scale, x[:0]).shape == (0, 5)


def test_an_output_that_nothing_decides_is_given():
    y = jax.jit(lambda x: call(kiln.parse(HEAD), x, y=Shape((2,), "float16")))(jnp.arange(5.0))
    assert (y.dtype, y.tolist()) == (jnp.float16, [0, 1])


def test_library_kernels_run_under_jit():
    a, b, (q, k, v) = normal(20, 33), normal(33, 7), tokens(1)

    @jax.jit
    def both(a, b, *heads_first):
        return call(kiln.kernel("matmul"), a, b), call(
            kiln.kernel("attention"), *heads_first, lse=True
        )

    product, (o, lse) = both(a, b, *(x.swapaxes(1, 2) for x in (q, k, v)))
    assert_close(product, a @ b)
    assert_close(
        (o.swapaxes(1, 2), lse.swapaxes(1, 2)),
        jax.nn.dot_product_attention(q, k, v, return_residual=True),
    )


def test_every_dtype_passes_in_a_list():
    copy = kiln.parse("kernel copy<T: any>(x: T[*n], y: out T[*n]) { each i in n { y[i] = x[i] } }")
    with jax.enable_x64():
        arrays = [jnp.arange(2 + i).astype(dtype) for i, dtype in enumerate(DTYPES.values())]
        copies = jax.jit(lambda x: call(copy, x))(arrays)
    assert len(copies) == 15
    assert [(y.dtype, y.tolist()) for y in copies] == [(x.dtype, x.tolist()) for x in arrays]
    assert call(copy, []) == []


def test_scalars_keep_every_bit_whether_static_or_traced():
    kernel, values = kiln.parse(SCALARS), (0.1, -(2**63), np.uint64(2**64 - 1), True)
    with jax.enable_x64():
        static = call(kernel, *values, known=jnp.int32(7))
        traced = jax.jit(lambda *x: call(kernel, *x, known=7))(*values)
        others = call(kernel, 1, 2, 3, False, maybe=0.5)
    for results in static, traced:
        assert [x.tolist() for x in results] == [[0.1, -1], [-(2**63), 7], 2**64 - 1]
    assert [x.tolist() for x in others] == [[1, 0.5], [2, 0], 3]


def test_a_python_integer_that_jit_traces_serves_any_integer():
    fill = kiln.parse("kernel fill(y: out u8[1], value: u8, seed: u64) { y[0] = value + u8(seed) }")
    assert jax.jit(lambda *x: call(fill, *x))(200, 3).tolist() == [203]


def test_written_tensors_come_back_in_order_and_the_inputs_stay():
    split, x, total = kiln.parse(SPLIT), jnp.array([1.0, -2.0, 4.0]), jnp.float32(10)
    y, new = jax.jit(lambda x, total: call(split, x, total))(x, total)
    assert (y.tolist(), new, total) == ([1, -2, 4], 13, 10)
    results = call(split, x, total, w=x, positive=True)
    assert [x.tolist() for x in results] == [[True] * 3, [1, 4, 16], 31]


def test_a_donated_tensor_is_written_in_place():
    step = jax.jit(lambda y, x: call(kiln.parse(ADD), y, x), donate_argnums=0)
    y, x = jnp.ones(1000), jnp.arange(1000.0)
    address = y.unsafe_buffer_pointer()
    y = step(y, x)
    assert_close(y, x + 1)
    assert y.unsafe_buffer_pointer() == address


def test_one_array_may_be_both_written_and_read():
    add, x = kiln.parse(ADD), normal(9)
    assert_close(call(add, x, x), 2 * x)
    assert_close(jax.jit(lambda x: call(add, x + 1, x + 1))(x), 2 * x + 2)


def test_a_list_may_mix_numbers_and_tracers():
    ones = (jnp.ones(2), jnp.ones((1, 3)))
    sums = jax.jit(lambda by: call(kiln.parse(ADD), ones, ones, [2, by]))(0.5)
    assert [y.tolist() for y in sums] == [[3, 3], [[1.5] * 3]]


def test_it_works_under_vmap_and_scan():
    scale, x, by = kiln.parse(SCALE), normal(3, 5), normal(3)
    assert_close(jax.vmap(lambda x, by: call(scale, x, by))(x, by), x * by[:, None])
    assert_close(jax.lax.scan(lambda x, by: (call(scale, x, by), None), x, by)[0], x * by.prod())


def test_a_failed_requirement_is_raised():
    kernel = kiln.parse('kernel k(y: out f32[1], n: i32) { require n > 0, "got {}", n\n y[0] = 1 }')
    with pytest.raises(Exception, match="k: got -3"):
        call(kernel, -3).block_until_ready()


X = np.ones(3, np.float32)


@pytest.mark.parametrize(
    ("text", "function", "message"),
    [
        (SCALE, lambda k, x: call(k), "scale: argument 'x' is missing"),
        (SCALE, lambda k, x: call(k, x, bye=2), "'bye' is unknown; the parameters are x, y, by"),
        (SCALE, lambda k, x: call(k, x, x=x), "'x' is given twice"),
        (SCALE, lambda k, x: call(k, x, 1, 2), "got 3 arguments by position, but only 2"),
        (SCALE, lambda k, x: call(k, "x"), "'x' must be an array, but got the str 'x'"),
        (SCALE, lambda k, x: call(k, x, by=x), "'by' must be a scalar, but has shape [3]"),
        (SCALE, lambda k, x: call(k, x, by=True), "'by' must be a real scalar"),
        (SCALE, lambda k, x: call(k, x, by=2**64), "'by' is an integer of more than 64 bits"),
        (SCALE, lambda k, x: call(k, x.astype(int)), "scale: argument 'x'"),
        (SCALE, lambda k, x: call(k, x * 1j), "'x' has the dtype complex64, which no kernel"),
        (SCALE, lambda k, x: call(k, jax.random.key(0)), "'x' has the dtype key<fry>"),
        (SCALE, lambda k, x: call(k, x, y=Shape((4,), "float32")), "scale: argument 'y'"),
        (SCALE, lambda k, x: call(k, x, y="x"), "'y' is `out`, so give a jax.ShapeDtypeStruct"),
        (SCALE, lambda k, x: call("scale", x), "must come from kiln.kernel, kiln.load or"),
        (HEAD, call, "the inputs do not decide the dtype and shape of 'y'; pass y=jax.Shape"),
        (SPLIT, lambda k, x: call(k, x[None], x[0]), "split: argument 'x'"),
        (ADD, lambda k, x: call(k, [x], [x, x]), "add: argument 'x'"),
        (SCALARS, lambda k, x: call(k, 1, 1, 1, True), "'y' is float64, which JAX has only with"),
        (SCALARS, lambda k, x: call(k, 1, 1, 1, True, known=x[0]), "'known' is compiled into the"),
        ("kernel k(x: f32[n]) {}", call, "k: this call writes no tensor"),
    ],
)
def test_a_call_that_does_not_fit_is_refused_as_it_is_traced(text, function, message):
    with refused(message):
        jax.jit(function, static_argnums=0).trace(kiln.parse(text), X)


def test_a_program_runs_in_a_process_that_has_neither_the_files_nor_optax(tmp_path, on_device):
    for name in ("activate.kiln", "leaky.kiln"):
        (tmp_path / name).write_text('// Größe; "a" \\ # [\n' + (RELEASED / name).read_text())
    activate = kiln.load(tmp_path / "activate.kiln", "activate")
    jaxpr = jax.make_jaxpr(lambda x: call(kiln.kernel("softmax"), call(activate, x)))(X[None])
    calls = [dict(step.params["attributes"]) for step in jaxpr.eqns]
    calls = [{k: x if k == "kernel" else x.val.tolist() for k, x in c.items()} for c in calls]
    for path in tmp_path.glob("*.kiln"):
        path.unlink()
    script = f"""
        import sys
        sys.modules["optax"] = None
        import jax, numpy as np, kiln.jax
        kiln.configure(threads=1)
        x = jax.device_put(np.float32([[0, -4]]), jax.devices({on_device.platform!r})[0])
        for call in {calls!r}:
            arrays = {{name: np.array(call[name]) for name in ("sources", "numbers")}}
            x = jax.ffi.ffi_call("kiln_kernel_v2", x)(x, kernel=call["kernel"], **arrays)
        print(x.tolist())
    """
    printed = run_python(script, tmp_path, PYTHONPATH=os.pathsep.join(sys.path))
    assert_close(np.array(json.loads(printed)), jax.nn.softmax(np.float32([[0, -1]])))


def test_a_call_that_release_0_1_exported_gives_what_it_gave_then():
    saved = json.loads((RELEASED / "xla_call.json").read_text())
    operands, expected = (
        [np.array(x, dtype) for dtype, x in saved[side]] for side in ("operands", "results")
    )
    function = jax.ffi.ffi_call(
        saved["target"], expected, input_output_aliases=dict(saved["aliases"])
    )
    attributes = {name: np.array(saved[name]) for name in ("sources", "numbers")}
    assert_close(function(*operands, text=saved["text"], **attributes), expected, 1e-6)


def test_the_manual():
    pytest.importorskip("flax")
    names = {}
    for _, text in blocks("jax", "python"):
        exec(text, names)
    q, k, v = (names[name].astype("float32") for name in "qkv")
    assert_close(names["o"], jax.nn.dot_product_attention(q, k, v, is_causal=True), 0.05)
    assert names["dq"].shape == q.shape
    assert names["y"].shape == (2, 128, 64)
    assert [names[name].tolist() for name in ("z", "total", "start")] == [[1, 3, 5], 9, [1, 3]]
