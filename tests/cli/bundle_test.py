"""Building bundles, running from them, and the advice when they fall short."""

import contextlib
import os
import pty
import re
import resource
import subprocess

import pytest
from support.bundles import SERVER, build
from support.program import BF16_LION, LION, SCALE, Program, origin


def follow_advice(kiln, message, env=None):
    """Gives the message's last command to a shell, as a user would."""
    command = re.findall(r"(?:KILN_\w+=\S+ )?kiln compile --.*", message)[-1]
    path = {"PATH": f"{kiln.binary.parent}:{os.environ['PATH']}"}
    Program(kiln.folder, "sh").execute(["-c", command], env=path | (env or {}))


@pytest.mark.usefixtures("needs_nvrtc")
def test_equal_requests_give_equal_bytes(kiln):
    (kiln.folder / "far away").mkdir()
    kiln.write("scale.kiln", SCALE)
    kiln.write("far away/renamed.kiln", SCALE)
    kiln.write("one", "scale.kiln T=f32|f16\nsoftmax T=f32 width=64\n")
    kiln.write(
        "far away/two", "softmax x=f32[3,64]\nrenamed.kiln x=half\n'renamed.kiln':scale T=f32"
    )
    kiln.text("compile --manifest one --target sm_80 --target cpu --exact -o a -j1 --depfile a.d")
    kiln.text(
        ["compile", "--manifest=far away/two", "--target=cpu", "--target=sm_80", "--exact", "-ob"]
    )
    kiln.text("compile --manifest b -o c")
    assert len({(kiln.folder / name).read_bytes() for name in "abc"}) == 1
    rule = (kiln.folder / "a.d").read_text().split()
    assert rule == [str(kiln.folder / name) for name in ("a:", "one", "scale.kiln")]


def test_a_bundle_has_fallbacks_unless_it_is_exact(kiln):
    kiln.text(f"compile {LION} --target x86-64-v4 -o app.kilnbundle")
    keys = [entry["key"] for entry in kiln.entries("app.kilnbundle")]
    assert {(key["target"], key["layout"]) for key in keys} == {
        (target, layout)
        for target in ("x86-64-v2", "x86-64-v4")
        for layout in ("dense", "strided, up to 16 axes")
    }


def test_attention_at_an_unseen_length_and_alignment_does_not_stop_a_server(kiln, device):
    target = "--target cpu" if device == "cpu" else ""
    request = "attention T=f16 dim=64 v_dim=dim causal=true bias=f16"
    kiln.text(["compile", "--request", request, *target.split(), "-o", "app.kilnbundle"])
    for q_len, bias in ((40, "2,2,40,50"), (1, "2,2,1,50"), (40, "1,1,1,1")):
        call = (
            f"attention q=f16[2,2,{q_len},64] k=f16[2,2,50,64] v=[k] bias=f16[{bias}] causal=true"
        )
        assert origin(kiln.run(f"{call} --check", device=device, env=SERVER)) == "disk"


@pytest.mark.parametrize("call", [BF16_LION, "scale.kiln x=f16[4]"], ids=["library", "user's"])
def test_a_miss_says_what_is_nearest_and_prints_a_command_that_mends_it(kiln, call):
    kiln.write("scale.kiln", SCALE + "// It's quoted.\n")
    build(kiln, "lion P=f32 G=P M=P\nlion P=f16 G=P M=P list")
    message = kiln.refusal(f"run {call} --device cpu", code=1, env=SERVER)
    assert message.startswith("kiln: KILN_COMPILE is never, and no bundle or cache has")
    if call == BF16_LION:
        assert "the nearest is lion(p=f32[*], g=f32[*], m=f32[*]), single, dense" in message
        assert "it differs in p: f32 -> bf16\n" in message
    follow_advice(kiln, message, env={"KILN_BUNDLES": "app.kilnbundle", "KILN_COMPILE": "never"})
    assert origin(kiln.run(call, env=SERVER)) == origin(kiln.run(LION, env=SERVER)) == "disk"


def test_a_lower_target_that_runs_here_is_not_blamed_for_a_miss(kiln):
    kiln.text(f"compile {LION} --target x86-64-v2 --target x86-64-v4-amx -o app.kilnbundle")
    message = kiln.refusal(f"run {BF16_LION} --device cpu", code=1, env=SERVER)
    assert "it differs in p: f32 -> bf16\n" in message


@pytest.mark.usefixtures("needs_nvrtc")
def test_a_bundle_for_each_device_costs_no_warning_and_the_right_one_is_mended(kiln):
    kiln.text(f"compile {LION} --target sm_80 --exact -o gpu")
    kiln.text(f"compile {LION} --target cpu --exact -o cpu")
    env = SERVER | {"KILN_BUNDLES": "gpu:cpu"}
    assert kiln.execute(f"run {LION} --device cpu", env=env).stderr == ""
    assert kiln.refusal(f"run {BF16_LION} --device cpu", code=1, env=env).endswith(" -o cpu\n")
    other = kiln.execute("run sgd p=f32[4] g=[p] lr=1 --device cpu", code=1, env=env)
    assert "the bundle 'gpu' has nothing for x86-64" in other.stderr


def test_merging_bundles_loses_no_fallback(kiln):
    kiln.text(f"compile {LION} --target cpu -o full")
    kiln.text("compile sgd p=f32[4] g=[p] lr=1 --target cpu --exact -o exact")
    kiln.text("compile --manifest full --manifest exact -o merged")
    full, exact, merged = ({e["id"] for e in kiln.entries(n)} for n in ("full", "exact", "merged"))
    assert full | exact <= merged


@pytest.mark.usefixtures("needs_nvrtc")
def test_a_bundle_is_rebuilt_with_the_lowering_that_it_had(kiln):
    command = "compile softmax x=f32[3,64] --target sm_90a --exact -o a"
    kiln.text(command, env={"KILN_LOWER_AS": "sm_80"})
    whole = (kiln.folder / "a").read_bytes()
    kiln.text("compile --manifest a -o b")
    assert (kiln.folder / "b").read_bytes() == whole
    (kiln.folder / "a").write_bytes(whole[:-1])
    follow_advice(kiln, kiln.text("cache verify --bundle a", code=1))
    assert (kiln.folder / "a").read_bytes() == whole


def test_the_printed_way_to_a_smaller_bundle_keeps_its_targets(kiln):
    kiln.write("app.manifest", "sgd P=f16|torch.float G=P")
    kiln.text("compile --manifest app.manifest --target x86-64-v2 --exact -o a")
    kiln.write("kept.manifest", re.sub(".*f16.*", "", kiln.text("cache show --bundle a")))
    follow_advice(kiln, kiln.refusal("cache prune --bundle a", code=2))
    (entry,) = kiln.entries("a")
    assert (entry["key"]["arg.p"], entry["key"]["target"]) == ("f32[*]", "x86-64-v2")


@pytest.mark.parametrize(
    "call",
    ["--request sgd\tP=f32|f16\tG=P", "sgd p=f32[4],f16[4] g=[p] lr=1"],
    ids=["line", "call"],
)
def test_filling_a_cache_that_is_too_small_is_a_failure(kiln, call):
    command = ["compile", *call.split(" "), "--target=cpu"]
    message = kiln.refusal(command, code=1, env={"KILN_CACHE_MAX_ENTRIES": "1"})
    assert "1 of these 2 entries did not stay in the cache, whose limits are 1 entry" in message


def test_with_no_bundle_the_printed_command_fills_the_cache(kiln):
    env = {"KILN_COMPILE": "never"}
    follow_advice(kiln, kiln.refusal(f"run {LION} --device cpu", code=1, env=env), env)
    assert origin(kiln.run(LION, env=env)) == "disk"


def test_a_missing_compiler_also_explains_the_miss(kiln):
    build(kiln, "lion P=f32 G=P M=P")
    env = SERVER | {"KILN_COMPILE": None}
    message = kiln.refusal(f"run {BF16_LION} --device cpu", code=1, env=env)
    assert "/nowhere/libLLVM.so" in message
    assert "p: f32 -> bf16" in message


def test_another_build_says_so_at_once_and_can_list_verify_and_rebuild(kiln):
    kiln.write("scale.kiln", SCALE)
    build(kiln, "scale.kiln T=f32")
    later = kiln.as_another_build(kiln.entries("app.kilnbundle")[0]["key"]["compiler"])
    call = "run scale.kiln x=f32[4] --device cpu"
    message = later.refusal(call, code=1, env=SERVER)
    assert "the bundle 'app.kilnbundle' is from another build of Kiln" in message
    warning = later.execute(call, env={"KILN_BUNDLES": "app.kilnbundle"}).stderr
    assert warning == message.replace("kiln: ", "kiln: warning: ", 1)
    later.text("cache clear")

    assert "scale(x=f32[*])" in later.text("cache ls --bundle app.kilnbundle")
    assert "1 entry checked, 0 unusable" in later.text(
        "cache verify --bundle app.kilnbundle", code=1
    )
    env = {"KILN_BUNDLES": "app.kilnbundle"}
    assert "rebuild it: kiln compile" in later.text("doctor", env=env)
    found = later.text("doctor", env=env | {"KILN_LOWER_AS": "sm_80"})
    assert "rebuild it: KILN_LOWER_AS=sm_80 kiln compile" in found
    (kiln.folder / "scale.kiln").rename(kiln.folder / "moved.kiln")
    follow_advice(later, message)
    assert origin(later.run("moved.kiln x=f32[4]", env=SERVER)) == "disk"
    later.text("cache verify --bundle app.kilnbundle")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "is unusable: it is cut short at 0 bytes"),
        (lambda data: b"lion P=f32", "is unusable: it does not start with 'kiln-bdl'"),
        (lambda data: data[:99], "is unusable: it is cut short at 99 bytes"),
        (lambda data: data[:-1], "is cut short\n  rebuild it: kiln compile"),
        (lambda data: data[:-99] + b"?" * 9 + data[-90:], "is damaged: its checksum"),
        (None, "No such file or directory"),
    ],
    ids=["empty", "foreign", "cut early", "cut", "altered", "missing"],
)
def test_a_damaged_bundle_is_an_error_only_where_nothing_can_compile(kiln, damage, message):
    build(kiln, LION)
    path = kiln.folder / "app.kilnbundle"
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    call = f"run {LION} --device cpu --check"
    assert message in kiln.refusal(call, code=1, env=SERVER)
    assert kiln.execute(call, env={"KILN_BUNDLES": path.name}).stderr.count(message) == 1
    kiln.execute("cache verify --bundle app.kilnbundle", code=1)


def test_a_failed_write_keeps_the_old_bundle(kiln):
    build(kiln, LION)
    before = {path: path.read_bytes() for path in kiln.folder.iterdir()}
    message = kiln.refusal(
        "compile --manifest app.manifest --target cpu -o app.kilnbundle",
        code=1,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (999, 999)),
    )
    assert "File too large" in message
    assert "not a bundle" in kiln.refusal("compile --manifest app.manifest -o app.manifest", code=2)
    assert {path: path.read_bytes() for path in kiln.folder.iterdir()} == before


def test_a_side_output_replaces_only_its_own_kind(kiln):
    kiln.write("scale.kiln", SCALE)
    kiln.write("other.manifest", "/kernels/scale.kiln:scale T=f32")
    (kiln.folder / "program").write_bytes(kiln.binary.read_bytes()[:64])
    build(kiln, "scale.kiln T=f32")
    (entry,) = kiln.entries("app.kilnbundle")
    extract = f"cache show {entry['id']} --bundle app.kilnbundle --extract"
    for _ in range(2):
        kiln.text(f"{extract} image")
        kiln.text("compile --manifest app.kilnbundle -o copy --depfile rule")
    before = {path: path.read_bytes() for path in kiln.folder.iterdir()}
    for command in (
        "compile --manifest app.manifest --target cpu -o new --depfile app.manifest",
        "compile --manifest app.manifest --target cpu -o new --depfile scale.kiln",
        "compile --manifest app.manifest --target cpu -o new --depfile ./new",
        "compile --manifest app.manifest --target cpu -o new --depfile other.manifest",
        f"{extract} ./app.kilnbundle",
        f"{extract} app.manifest",
        f"{extract} program",
    ):
        assert "would replace" in kiln.refusal(command, code=2)
    assert {path: path.read_bytes() for path in kiln.folder.iterdir()} == before


def test_progress_is_shown_on_a_terminal_only(kiln):
    command = [
        kiln.binary,
        "compile",
        "--request=sgd P=f32|f16 G=P",
        "--target=cpu",
        "-ob",
        "--exact",
    ]
    assert kiln.execute(command[1:]).stderr == ""
    screen, terminal = pty.openpty()
    subprocess.run(command, cwd=kiln.folder, stdout=subprocess.DEVNULL, stderr=terminal, check=True)
    os.close(terminal)
    shown = b""
    # A terminal gives its text in pieces, and then an error.
    with open(screen, "rb", buffering=0) as file, contextlib.suppress(OSError):
        while piece := file.read(4096):
            shown += piece
    assert b"[" + b"#" * 20 + b" " * 20 + b"] 1/2\r" in shown
