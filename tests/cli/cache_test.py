"""`kiln compile`, `kiln cache`, and what does and does not make a new key."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from support.program import LION, NO_COMPILERS, SCALE, Program, origin

NOBODY = 65534


def test_a_hit_needs_no_compiler_and_a_miss_needs_no_environment(kiln, device):
    # Only what says where this machine keeps its libraries and GPUs stays.
    kept = ("KILN_LIB", "KILN_CACHE_DIR", "LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES")
    bare = {name: None for name in os.environ if not name.startswith(kept)} | {"PATH": ""}
    assert origin(kiln.run(LION, device=device, env=bare)) == "compiled"
    assert origin(kiln.run(f"{LION} --check", device=device, env=NO_COMPILERS)) == "disk"


def test_sizes_and_values_share_a_key_and_dtypes_do_not(kiln):
    assert origin(kiln.run(LION)) == "compiled"
    assert origin(kiln.run("lion p=f32[3,5,7] g=[p] m=[p] lr=0 beta1=0.5")) == "disk"
    assert origin(kiln.run("lion p=f32[1000] g=bf16[p] m=[p] lr=1e-4")) == "compiled"


@pytest.mark.parametrize(
    "source",
    [
        "\ufeff" + SCALE,
        SCALE.replace("\n", "\r\n"),
        SCALE.replace("  ", "\t").replace(", ", ",\t"),
        SCALE.replace("Multiplies", "Größe × 係数 🔥").replace("by) }", "by) }  // é"),  # noqa: RUF001
        SCALE.rstrip(),
    ],
    ids=["bom", "crlf", "tabs", "non-ascii comments", "no final newline"],
)
def test_how_a_file_was_saved_is_not_in_the_key(kiln, source):
    kiln.write("scale.kiln", SCALE)
    kiln.write("saved elsewhere.KILN", source)
    assert origin(kiln.run("scale.kiln x=f32[4]")) == "compiled"
    assert origin(kiln.run(["saved elsewhere.KILN", "x=f32[4]"])) == "disk"


def test_an_edited_kernel_misses(kiln):
    for operator in "*+":
        kiln.write("scale.kiln", SCALE.replace("* by", f"{operator} by"))
        assert origin(kiln.run("scale.kiln x=f32[4] --check")) == "compiled"


def test_an_edited_import_misses(kiln):
    kiln.write("scale.kiln", 'import "rule.kiln"\n' + SCALE.replace("f32(x[i]) *", "rule(by) *"))
    for operator in "*+":
        kiln.write("rule.kiln", f"fn rule(a: f32) -> f32 {{ return a {operator} 3 }}\n")
        assert origin(kiln.run("scale.kiln x=f32[4] --check")) == "compiled"


def test_a_changed_compiler_of_the_same_version_misses(kiln):
    kiln.run(LION)
    rebuilt = kiln.as_another_build(kiln.entries()[0]["key"]["compiler"])
    assert rebuilt.text("--version") == kiln.text("--version")
    assert origin(rebuilt.run(LION)) == "compiled"
    assert origin(kiln.run(LION)) == "disk"


@pytest.mark.parametrize(
    "call",
    [LION, "adamw p=f32[9]x3,bf16[5] g=[p] m=[p] v=[p]:0 step=1 lr=f32[]:0.1"],
    ids=["tensor", "mixed list"],
)
def test_compile_makes_the_keys_that_run_looks_for(kiln, device, call):
    target = "" if device == "cuda" else "--target cpu"
    entries = kiln.report(f"compile {call} {target}")["entries"]
    report = kiln.run(call, device=device, env=NO_COMPILERS)
    assert (report["compiles"], report["disk_hits"]) == (0, len(entries))


@pytest.mark.usefixtures("needs_nvrtc")
def test_gpu_targets_compile_with_no_driver(kiln):
    command = f"compile --target sm_80 {LION} --target sm_90 --target sm_90a"
    first = kiln.report(command, env={"KILN_LIBCUDA": "/nowhere/libcuda.so.1"})["entries"]
    assert [(e["target"], e["cached"]) for e in first] == [("sm_80", False), ("sm_90a", False)]
    assert {e["id"] for e in first} == {e["id"] for e in kiln.entries()}
    assert kiln.text(command, env=NO_COMPILERS).count("already cached") == 2


def test_run_picks_its_own_binary_among_several_targets(kiln, device):
    own = Program(kiln.folder / "own", kiln.binary)
    own.folder.mkdir()
    target = own.run(LION, device=device)["target"]
    others = {"cpu": ["x86-64-v2", "x86-64-v4"], "cuda": ["sm_80", "sm_90"]}[device]
    kiln.text(["compile", *LION.split(), *(f"--target={name}" for name in [*others, target])])
    assert own.entries()[0]["id"] in {entry["id"] for entry in kiln.entries()}
    assert origin(kiln.run(f"{LION} --check", device=device, env=NO_COMPILERS)) == "disk"


def test_compile_needs_no_memory_for_its_tensors(kiln):
    report = kiln.report("compile lion p=f32[1000000,1000000] g=[p] m=[p] lr=1 --target cpu")
    assert [entry["cached"] for entry in report["entries"]] == [False]


def test_emit_prints_stages_and_stores_nothing(kiln):
    stages = kiln.report(f"compile {LION} --target cpu --emit all")["stages"]
    texts = {stage["name"]: stage["text"] for stage in stages}
    assert (stages[0]["name"], stages[-1]["name"]) == ("parsed", "assembly")
    assert "kernel lion" in texts["parsed"]
    assert kiln.text(f"compile {LION} --target cpu --emit source") == texts["source"]
    assert kiln.entries() == []


@pytest.mark.usefixtures("needs_nvrtc")
@pytest.mark.parametrize("rows", [128, 192])
def test_a_grid_too_large_for_the_fastest_way_keeps_what_fits(kiln, rows):
    kiln.write(
        "wide.kiln",
        f"""kernel wide(a: bf16[m, n], y: inout f32[m, n]) {{ grid i in 2 {{
          let r, c = i * {rows} + row_index({rows}), column_index(256)
          let x = dot(a[r, column_index(64)], a[row_index(64), c])
          atomic_add(y[r, c], x); atomic_add(y[r + 1, c], x)
        }} }}""",
    )
    report = kiln.report("compile wide.kiln a=bf16[256,256] y=f32[a] --target sm_90a --explain")
    (grid,) = report["grids"]
    assert grid["back_end"] == "TMA and wgmma"
    assert grid["shared_bytes"] <= 227 * 1024


def test_emit_shows_cuda_source_with_no_compiler(kiln):
    call, env = f"compile {LION} --target sm_86 --emit", {"KILN_LIBNVRTC": "/nowhere/libnvrtc.so"}
    assert "__global__" in kiln.text(f"{call} source", env=env)
    assert "/nowhere/libnvrtc.so" in kiln.refusal(f"{call} assembly", code=1, env=env)


def test_emit_shows_a_stage_before_the_one_that_fails(kiln):
    call = "compile matmul a=f16[64,64] b=[a] --target sm_75 --emit"
    assert "kernel matmul" in kiln.text(f"{call} parsed")
    assert "sm_80 or later" in kiln.refusal(f"{call} source", code=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--target cpu --target gfx942", "gfx942"),
        ("--target cpu --emit sorce", "did you mean 'source'?"),
    ],
)
def test_a_wrong_compile_stores_nothing(kiln, options, message):
    assert message in kiln.refusal(f"compile {LION} {options}", code=2)
    assert kiln.entries() == []


def test_a_cache_that_cannot_be_written_fails_compile_but_not_run(kiln):
    kiln.write("file", "")
    env = {"KILN_CACHE_DIR": str(kiln.folder / "file/cache")}
    assert "file/cache" in kiln.refusal(f"compile {LION} --target cpu", code=1, env=env)
    assert origin(kiln.run(LION, env=env)) == "compiled"


def test_ls_and_show_give_readable_keys(kiln):
    assert kiln.text("cache ls").startswith("0 entries")
    kiln.run(LION)
    kiln.run(LION.replace("f32", "bf16"))
    _, *rows, total = kiln.text("cache ls").splitlines()
    assert total.startswith("2 entries")
    assert all("lion" in row for row in rows)
    (row,) = (row for row in rows if "bf16" in row)

    short_id = row.split()[0]
    entry = kiln.report(f"cache show {short_id}")
    assert entry["bytes"] == Path(entry["path"]).stat().st_size
    text = kiln.text(f"cache show {short_id}")
    for value in (entry["id"], *entry["key"].values(), entry["source"].splitlines()[0]):
        assert value in text
    assert "no entries" in kiln.refusal("cache show xyz", code=1)
    assert "2 entries" in kiln.refusal(["cache", "show", ""], code=1)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:-99] + bytes([data[-99] ^ 1]) + data[-98:],
    ],
    ids=["emptied", "halved", "one bit"],
)
def test_verify_reports_a_damaged_entry_until_a_run_replaces_it(kiln, damage):
    kiln.run(LION)
    (entry,) = kiln.entries()
    path = Path(entry["path"])
    path.write_bytes(damage(path.read_bytes()))

    assert [e["id"] for e in kiln.report("cache verify", code=1)["unusable"]] == [entry["id"]]
    assert "unusable" in kiln.text("cache ls")
    assert "is unusable" in kiln.refusal(f"cache show {entry['id']}", code=1)
    assert origin(kiln.run(LION)) == "compiled"
    assert kiln.text("cache verify") == "1 entry checked, 0 unusable\n"


@pytest.fixture
def unprivileged(kiln):
    """The program in a folder of its user's, and the options that make that user not root."""
    with tempfile.TemporaryDirectory() as name:
        program = Program(Path(name), Path(shutil.copy(kiln.binary, name)))
        options = {}
        if os.getuid() == 0:
            os.chown(name, NOBODY, NOBODY)
            options = {"user": NOBODY, "group": NOBODY, "extra_groups": []}
        yield program, options


def test_a_cache_folder_typed_with_a_tilde_is_under_the_home_folder(kiln):
    env = {"HOME": str(kiln.folder / "home"), "KILN_CACHE_DIR": "~/kc"}
    kiln.run(LION, env=env)
    assert len(list(kiln.folder.glob("home/kc/*.kiln-entry"))) == 1
    assert len(kiln.report("cache ls", env=env)["entries"]) == 1
    assert not (kiln.folder / "~").exists()


def home_at(path):
    return {"HOME": path and str(path), "XDG_CACHE_HOME": None, "KILN_CACHE_DIR": None}


@pytest.mark.parametrize("has_home", [False, True], ids=["unset", "read-only"])
def test_with_no_writable_home_a_run_warns_once(unprivileged, has_home):
    kiln, options = unprivileged
    home = kiln.folder / "home"
    home.mkdir(0o555)
    command = "run lion p=f32[4],bf16[4] g=[p] m=[p] lr=1 --check --device cpu"
    result = kiln.execute(command, env=home_at(home if has_home else None), **options)
    (warning,) = result.stderr.splitlines()
    assert "KILN_CACHE_DIR" in warning
    assert "0 of 16 elements differ" in result.stdout


def test_read_only_entries_still_hit(unprivileged):
    kiln, options = unprivileged
    env = home_at(kiln.folder)
    assert origin(kiln.run(LION, env=env, **options)) == "compiled"
    for path in (kiln.folder, *kiln.folder.rglob("*")):
        path.chmod(path.stat().st_mode & ~0o222)
    assert origin(kiln.run(LION, env=env | NO_COMPILERS, **options)) == "disk"
