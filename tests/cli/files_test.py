"""Safetensors files into and out of `kiln run`."""

import json
import resource
import stat
import struct

import numpy as np
import pytest
from safetensors import deserialize, safe_open
from safetensors.numpy import load_file, save_file
from support.program import LION, SCALE, origin

STEP = "g=[p]:1 m=[p]:0 lr=0.5"


def floats(*values):
    return np.array(values, np.float32)


def read(kiln, name):
    return {key: tensor.tolist() for key, tensor in load_file(kiln.folder / name).items()}


def metadata(kiln, name):
    with safe_open(kiln.folder / name, "np") as file:
        return file.metadata()


def encode(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def entry(dtype="F32", shape=(2,), offsets=(0, 8)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def files_of(kiln):
    return {path.name: path.read_bytes() for path in kiln.folder.iterdir() if path.is_file()}


@pytest.fixture
def model(kiln):
    tensors = {
        "h.2.w": floats(1, 2),
        "h.10.w": floats(3),
        "h.2.mask": np.array([True, False, True]),
    }
    save_file(tensors, kiln.folder / "model.safetensors", {"format": "pt", "note": "größe"})


def test_steps_can_continue_in_one_file(kiln):
    tensors = {"p": floats(1, 2), "g": floats(1, -1), "m": floats(0, 0), "lr": np.array(0.25)}
    save_file(tensors, kiln.folder / "state.safetensors", {"epoch": "3"})
    (kiln.folder / "state.safetensors").chmod(0o660)
    for _ in range(2):
        kiln.run("lion --inputs state.safetensors --output state.safetensors beta2=0.5")
    expected = {"p": [0.5, 2.5], "g": [1, -1], "m": [0.75, -0.75], "lr": 0.25}
    assert read(kiln, "state.safetensors") == expected
    assert metadata(kiln, "state.safetensors") == {"epoch": "3"}
    assert stat.S_IMODE((kiln.folder / "state.safetensors").stat().st_mode) == 0o660


def test_inputs_hold_lists_and_the_command_line_overrides_them(kiln):
    tensors = {"p.a.w": floats(1), "p.b": floats(2, 3), "lr": np.array(100.0)}
    save_file(tensors, kiln.folder / "in.safetensors")
    kiln.run("sgd --inputs in.safetensors g=[p]:1 lr=0.5 --output out.safetensors")
    assert read(kiln, "out.safetensors") == {"p.a.w": [0.5], "p.b": [1.5, 2.5], "lr": 100}


def test_scalars_in_a_file_are_plain_numbers(kiln, device):
    tensors = {
        "lr": np.array(1, np.int8),
        "momentum": floats(0.5)[0, ...],
        "nesterov": np.array(True),
    }
    save_file(tensors, kiln.folder / "in.safetensors")
    call = "sgd p=f32[1]:0 g=[p]:1 m=[p]:0"
    kiln.run(f"{call} --inputs in.safetensors --output out.safetensors", device=device)
    assert read(kiln, "out.safetensors")["p"] == [-1.5]
    assert origin(kiln.run(f"{call} lr=1 momentum=0.5 nesterov=true", device=device)) == "disk"


def test_a_saved_list_keeps_its_order_past_ten_tensors(kiln):
    shapes = "f32" + ",".join(f"[{size}]" for size in range(1, 13))
    kiln.run(f"sgd p={shapes}:1 g=[p]:1 lr=0.25 --output s.safetensors")
    kiln.run(f"sgd --inputs s.safetensors g={shapes}:1 lr=0.25 --output s.safetensors")
    assert read(kiln, "s.safetensors") == {f"p.{i}": [0.5] * (i + 1) for i in range(12)}


@pytest.mark.usefixtures("model")
def test_a_model_is_updated_in_place_and_loses_nothing(kiln, device):
    kiln.run(
        f"lion --exclude *.mask p=model.safetensors {STEP} beta2=0.5 --check "
        "--output p=model.safetensors --output state.safetensors",
        device=device,
    )
    expected = {"h.2.w": [0.5, 1.5], "h.10.w": [2.5], "h.2.mask": [True, False, True]}
    assert read(kiln, "model.safetensors") == expected
    assert metadata(kiln, "model.safetensors") == {"format": "pt", "note": "größe"}
    assert read(kiln, "state.safetensors") == {"m.h.2.w": [0.5, 0.5], "m.h.10.w": [0.5]}


@pytest.mark.usefixtures("model")
def test_state_saved_as_a_model_pairs_with_the_model_by_name(kiln):
    call = "sgd p=model.safetensors g=[p]:1 lr=1 momentum=0.5 --exclude *.mask"
    kiln.run(f"{call} m=[p]:0 --output m=m.safetensors")
    kiln.run(f"{call} m=m.safetensors --output m=m.safetensors")
    assert read(kiln, "m.safetensors") == {"h.2.w": [1.5, 1.5], "h.10.w": [1.5]}


def test_8_bit_floats_are_read_and_saved(kiln):
    kiln.write("m.safetensors", encode({"x": entry("F8_E4M3", [3], [0, 3])}, b"\x38\xc4\x7e"))
    kiln.write(
        "k.kiln", "kernel k(x: f8e4m3[n], y: out f8e5m2[n]) { each i in n { y[i] = f8e5m2(x[i]) } }"
    )
    kiln.run("k.kiln --inputs m.safetensors --output out.safetensors --check")
    saved = dict(deserialize((kiln.folder / "out.safetensors").read_bytes()))["y"]
    assert (saved["dtype"], bytes(saved["data"])) == ("F8_E5M2", b"\x3c\xc2\x5f")  # 1, -3, 448


def test_a_transposed_input_has_the_same_elements_the_other_way(kiln):
    kiln.write(
        "k.kiln",
        "kernel k(x: f32[m, n], y: out f32[m, n]) {"
        " each i in m * n { y[i / n, i % n] = x[i / n, i % n] } }",
    )
    kiln.run("k.kiln x=f32[3,2]:0..1 --output stored.safetensors")
    kiln.run("k.kiln x=f32[2,3]:0..1:transposed --output turned.safetensors")
    stored, turned = (read(kiln, f"{name}.safetensors")["y"] for name in ("stored", "turned"))
    assert turned == [list(column) for column in zip(*stored, strict=True)]
    assert "only an input" in kiln.refusal("run k.kiln x=f32[2,3] y=[x]:transposed", code=2)


def test_8_bit_floats_are_filled_within_their_range(kiln):
    kiln.write(
        "k.kiln", "kernel k<T: any>(x: T[n], y: out f32[n]) { each i in n { y[i] = f32(x[i]) } }"
    )
    kiln.run("k.kiln x=torch.float8_e4m3fn[999]:8..12 --output out.safetensors")
    assert set(read(kiln, "out.safetensors")["y"]) == {8, 9, 10, 11, 12}
    assert "f8e4m3" in kiln.refusal("run k.kiln x=f8e4m3[4]:500", code=2)


def test_a_dtype_that_kiln_lacks_is_refused_unless_excluded_and_then_kept(kiln):
    header = {"q": entry("F8_E8M0", [3], [0, 3]), "w": entry("F32", [1], [3, 7])}
    kiln.write("m.safetensors", encode(header, b"abc" + struct.pack("<f", 4)))
    kiln.write("scale.kiln", SCALE)
    call = "scale.kiln x=m.safetensors --output x=m.safetensors"
    assert "tensor 'q' of 'm.safetensors' has dtype 'F8_E8M0'" in kiln.refusal(
        f"run {call}", code=1
    )
    kiln.run(f"{call} --exclude q")
    saved = (kiln.folder / "m.safetensors").read_bytes()
    data = {name: bytes(tensor["data"]) for name, tensor in deserialize(saved)}
    assert data == {"q": b"abc", "w": struct.pack("<f", 8)}
    assert saved.index(data["w"]) % 4 == 0


def test_an_output_is_written_through_a_symbolic_link(kiln):
    kiln.write("real.safetensors", b"old")
    (kiln.folder / "link.safetensors").symlink_to("real.safetensors")
    kiln.run("sgd p=f32[1]:1 g=[p]:1 lr=1 --output link.safetensors")
    assert read(kiln, "real.safetensors") == {"p": [0]}


@pytest.mark.usefixtures("model")
@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("--output p=model.safetensors", 2, "bool"),
        ("--exclude mask", 2, "--exclude 'mask' matches no tensor"),
        ("--exclude *", 2, "'model.safetensors' leaves no tensor for argument 'p'"),
        ("--exclude *.mask --output model.safetensors", 2, "write --output p=FILE"),
        ("--exclude *.mask --output m=./model.safetensors", 2, "which holds 'p', with other"),
        ("--exclude *.mask --output p=mine.kiln", 2, "/mine.kiln' is named as kernel text is"),
        ("--exclude *.mask --output g=g.safetensors", 2, "writes no tensor 'g'"),
        ("--exclude *.mask --output p=a --output m=a", 2, "twice"),
        ("--exclude *.mask --output p=model.safetensors --output m=no/m", 1, "No such file"),
        ("--exclude *.mask --output p=.", 1, "cannot write '.': it is not a regular file"),
        ("--inputs model.safetensors", 2, "write NAME=FILE in place of --inputs FILE"),
        ("--inputs absent.safetensors", 1, "cannot open 'absent.safetensors': No such file"),
        ("--inputs .", 1, "cannot read '.': it is not a regular file"),
    ],
)
def test_a_mistake_with_files_changes_none(kiln, arguments, code, message):
    before = files_of(kiln)
    command = f"run lion p=model.safetensors {STEP} {arguments} --device cpu"
    assert message in kiln.refusal(command, code=code)
    assert files_of(kiln) == before


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["p.a", "p.b", "g.a", "g.c"], "argument 'p' has a tensor 'b', but 'g' has none"),
        (["p", "p.a", "g"], "holds both a tensor 'p' and a list 'p.*'"),
        (["p", "g", "momentun"], "tensor 'momentun' of 'in.safetensors' is not named after"),
    ],
)
def test_inputs_whose_names_do_not_fit_are_refused(kiln, names, message):
    save_file({name: floats(1) for name in names}, kiln.folder / "in.safetensors")
    assert message in kiln.refusal("run sgd --inputs in.safetensors lr=1", code=2)


def test_a_failed_compile_leaves_the_output_whole(kiln):
    kiln.write("out.safetensors", b"precious")
    command = f"run {LION} --device cpu --output out.safetensors"
    assert "/nowhere" in kiln.refusal(command, code=1, env={"KILN_LIBLLVM": "/nowhere/lib.so"})
    assert files_of(kiln) == {"out.safetensors": b"precious"}


def test_a_write_that_fails_half_way_leaves_every_output_whole(kiln):
    kiln.write("p.safetensors", b"weights")
    kiln.write("m.safetensors", b"momentum")
    before = files_of(kiln)
    refusal = kiln.refusal(
        "run lion p=f16[100000] g=[p] m=f32[p] lr=1 --device cpu "
        "--output p=p.safetensors --output m=m.safetensors",
        code=1,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000)),
    )
    assert "m.safetensors': File too large" in refusal
    assert files_of(kiln) == before


DATA = bytes(8)
ENTRY = json.dumps(entry()).encode()
DAMAGED = {
    "empty": (b"", "it has only 0 bytes"),
    "huge header": (struct.pack("<Q", 2**63) + b"{}", "claims a header of 9223372036854775808"),
    "cut in the header": (encode({"p": entry()}, DATA)[:30], "but the file has 30"),
    "cut in the data": (encode({"p": entry()}, DATA[:5]), "was a download cut short?"),
    "extra data": (encode({"p": entry()}, DATA + b"x"), "take 8 bytes, but 9 follow"),
    "lfs pointer": (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    "torch.save": (b"PK\x03\x04\0\0\x08\x08" + bytes(100), "zip archive"),
    "not json": (encode(b'{"p": oops}'), "not valid JSON"),
    "not utf-8": (encode(b'{"\xff": 1}'), "not valid JSON"),
    "not an object": (encode([entry()]), "not a JSON object"),
    "deep": (encode(b'{"p":' + b"[" * 5_000_000), "nested too deeply"),
    "vast number": (encode(b'{"p": 1e999}'), "number that is too large"),
    "repeated name": (encode(b'{"p":%s,"p":%s}' % (ENTRY, ENTRY), DATA), "lists 'p' twice"),
    "bare number": (encode({"p": 1}), "tensor 'p' has no dtype"),
    "negative size": (encode({"p": entry(shape=[-2])}, DATA), "'shape' of tensor 'p' is not"),
    "fraction": (encode({"p": entry(shape=[2.5])}, DATA), "'shape' of tensor 'p' is not"),
    "wrong size": (encode({"p": entry(shape=[3])}, DATA), "not the size of f32[3]"),
    "overflow": (encode({"p": entry(shape=[2**62 + 2])}, DATA), "not the size of f32["),
    "backwards": (encode({"p": entry(offsets=[8, 0])}, DATA), "is not [begin, end]"),
    "overlap": (encode({"p": entry(), "g": entry(offsets=[4, 12])}, bytes(12)), "overlaps"),
    "gap": (encode({"p": entry(offsets=[4, 12])}, bytes(12)), "comes after a gap"),
    "metadata": (encode({"__metadata__": {"epoch": 3}}), "not an object of strings"),
    "escape codes": (encode({"\x1b[2J": 1}), "tensor '\\x1b[2J'"),
}


@pytest.mark.parametrize(("content", "message"), DAMAGED.values(), ids=DAMAGED)
def test_a_damaged_file_is_refused(kiln, content, message):
    kiln.write("in.safetensors", content)
    refusal = kiln.refusal(f"run lion --inputs in.safetensors {STEP}", code=1)
    assert refusal.startswith("kiln: 'in.safetensors' is not a valid safetensors file: ")
    assert message in refusal


def test_an_error_about_a_member_gives_the_name_that_it_has_in_its_file(kiln):
    tensors = {"bias": floats(1), "position_ids": np.arange(2), "weight": floats(1, 2, 3)}
    save_file(tensors, kiln.folder / "model.safetensors")
    save_file({name: floats(1) for name in tensors}, kiln.folder / "ones.safetensors")
    kiln.write(
        "k.kiln", "kernel k(x: f32[*n], y: out f32[*n]) { require n < 3, \"'x[2]' exists\" }"
    )

    def refusal(command, **options):
        return kiln.refusal(f"{command} --device cpu", code=2, **options)

    step = "lion p=model.safetensors m=[p]:0 lr=1"
    for message in (
        refusal(f"run {step} g=[p]"),
        refusal(f"bench {step} g=[p]"),
        kiln.refusal(f"compile {step} g=[p] --target cpu", code=2),
    ):
        assert "argument 'p.position_ids' must have dtype f16, bf16, f32 or f64" in message
    message = refusal(f"run {step} g=ones.safetensors --exclude position_ids")
    assert "'g.weight' must have the shape of 'p.weight', f32[3], but got f32[1]" in message
    message = refusal("run k.kiln x=model.safetensors")
    assert "must have dtype f32, but got i64[2] (tensor 'position_ids')" in message
    message = refusal("run k.kiln x=model.safetensors --exclude position_ids")
    assert "k: 'x[2]' exists (tensor 'weight')" in message
    assert "argument 'p[1]' must have dtype" in refusal("run lion p=f32[1],i32[1] g=[p] m=[p] lr=1")


def test_a_tilde_that_no_shell_has_expanded_is_the_home_folder(kiln):
    home = kiln.folder / "home"
    home.mkdir()
    (home / "scale.kiln").write_text(SCALE)
    (home / "app.manifest").write_text("kiln-manifest 1\n~/scale.kiln x=f32\n")
    save_file({"x": floats(1, 2)}, home / "in.safetensors")
    env = {"HOME": str(home)}
    kiln.run("~/scale.kiln:scale x=~/in.safetensors --output x=~/once.safetensors", env=env)
    kiln.run("~/scale.kiln --inputs=~/once.safetensors --output=~/twice.safetensors", env=env)
    assert read(kiln, "home/twice.safetensors") == {"x": [4, 8]}
    kiln.text("check ~/scale.kiln", env=env)
    kiln.text(
        "compile --manifest=~/app.manifest --target cpu --exact -o ~/b --depfile ~/d", env=env
    )
    assert len(kiln.report("cache ls --bundle=~/b", env=env)["entries"]) == 1
    assert (home / "d").exists()
