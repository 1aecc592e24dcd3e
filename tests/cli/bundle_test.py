"""KILN_RECORD, manifests and bundles."""

import contextlib
import os
import pty
import resource
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.program import LION, NO_COMPILERS, SCALE, Program, origin

SERVER = {"KILN_BUNDLES": "app.kilnbundle", "KILN_COMPILE": "never", **NO_COMPILERS}
BF16_LION = "lion p=bf16[9] g=f32[p] m=f32[p] lr=1"


def build(kiln, manifest, options="--exact", **more):
    """The requests of the bundle that a manifest gives."""
    kiln.write("app.manifest", manifest)
    command = f"compile --manifest app.manifest --target cpu -o app.kilnbundle {options}"
    return [entry["request"] for entry in kiln.report(command, **more)["entries"]]


def follow_advice(kiln, message, env=None):
    """Gives the message's last command to a shell, as a user would."""
    command = message[message.rindex("kiln compile") :].splitlines()[0]
    path = {"PATH": f"{kiln.binary.parent}:{os.environ['PATH']}"}
    Program(kiln.folder, "sh").execute(["-c", command], env=path | (env or {}))


def test_a_recording_of_many_processes_runs_elsewhere_with_no_compiler(kiln, device):
    kiln.write("rule.kiln", "fn rule(a: f32) -> f32 { return exp(a) }\n")
    kiln.write("own.kiln", 'import "rule.kiln"\n' + SCALE.replace("* by", "* rule(by)"))
    kiln.write("scale.kiln", SCALE + '// "quotes"; \\ \x1b é\n')
    calls = [
        "adamw p=f32[9]x3,bf16[5] g=[p] m=[p] v=[p]:0 step=1 lr=f32[]:0.1",
        "own.kiln x=f16[7]",
        "scale.kiln x=f32[7]",
    ]
    with ThreadPoolExecutor(12) as pool:
        env = {"KILN_RECORD": "app.manifest"}
        list(pool.map(lambda call: kiln.run(call, device=device, env=env), calls * 4))
    heading, *lines = (kiln.folder / "app.manifest").read_text().splitlines()
    assert heading == "kiln-manifest 1"
    assert len(lines) == len(set(lines)) == 6  # Two texts and four requests.

    # The machine that builds has neither the kernels' files nor a driver.
    builder = Program(kiln.folder / "builder", kiln.binary)
    builder.folder.mkdir()
    target = kiln.entries()[0]["key"]["target"]
    builder.text(
        f"compile --manifest ../app.manifest --target {target} --exact -o ../app.kilnbundle",
        env={"KILN_LIBCUDA": "/nowhere/libcuda.so.1"},
    )
    assert {e["id"] for e in kiln.entries("app.kilnbundle")} == {e["id"] for e in kiln.entries()}
    env = SERVER | {"KILN_CACHE_DIR": "unused"}
    for call in calls:
        assert kiln.run(f"{call} --check", device=device, env=env)["compiles"] == 0
    assert not (kiln.folder / "unused").exists()


def test_a_bundle_carries_imported_files_but_not_the_library(kiln):
    (kiln.folder / "parts").mkdir()
    kiln.write("math.kiln", 'import "own.kiln"\nfn rule(a: f32) -> f32 { return exp(a) * TWO }\n')
    kiln.write("parts/more.kiln", 'import"../math.kiln"fn more(a: f32) -> f32 { return rule(a) }')
    imports = 'import "math.kiln"\nimport "parts/more.kiln"\nconst TWO = 2\n'
    kiln.write("own.kiln", imports + SCALE.replace("* by", "* more(rule(by))"))
    kiln.run("own.kiln x=f32[4]", env={"KILN_RECORD": "recorded"})
    build(kiln, "own.kiln T=f32")
    manifest = kiln.report("cache show --bundle app.kilnbundle")["manifest"]
    assert manifest == (kiln.folder / "recorded").read_text()
    assert manifest.count("exp(a) * TWO") == 1
    assert kiln.entries("app.kilnbundle")[0]["id"] == kiln.entries()[0]["id"]


def test_a_recording_that_cannot_be_written_costs_one_warning(kiln):
    call = "run lion p=f32[4],bf16[4] g=[p] m=[p] lr=1 --device cpu"
    (warning,) = kiln.execute(call, env={"KILN_RECORD": "no/such"}).stderr.splitlines()
    assert "KILN_RECORD" in warning
    assert "no/such': No such file or directory" in warning


@pytest.mark.parametrize(
    "manifest",
    [
        "\ufefflion P=f16|bf16 G=P M=P",
        "kiln-manifest 1\r\n\r\n  # Both.\r\nlion\tP=f16|bf16 G=P M=P  # Here too\r\n",
        "lion P = float16 | torch.bfloat16 G=P M=P\rlion 'p=half[4, 8]' 'g=[p]' 'm=[p]:0' lr=1\n",
        "+ lion p=f16 g=f16 m=f16;\n+ lion p=bf16 g=bf16 m=bf16; # By a program\n",
        "\ufefflion P=f16 G=P M=P\r\n\ufeffkiln-manifest 1\r\nlion P=bf16 G=P M=P",
    ],
    ids=["bom", "crlf and comments", "spellings", "recorded", "joined"],
)
def test_a_manifest_works_as_people_save_it(kiln, manifest):
    assert build(kiln, manifest) == ["lion p=bf16 g=bf16 m=bf16", "lion p=f16 g=f16 m=f16"]


VERSION_1 = (
    "kiln-manifest 1\n"
    r'+ @e11637261f31fc55 "import  _1 \n// \"a\"\x3b \\\nkernel double(x: inout f32[*n]) '
    r'{ each i in n { x[i] = twice(x[i]) } }\n" "fn twice(a: f32) -> f32 { return a + a }\n";'
    "\n+ @e11637261f31fc55:double x=f32;\n"
)


def test_version_1_of_a_recording_keeps_its_text_and_builds(kiln):
    build(kiln, VERSION_1)
    kiln.write("twice.kiln", "fn twice(a: f32) -> f32 { return a + a }\n")
    kiln.write(
        "own.kiln",
        'import "twice.kiln"\n// "a"; \\\n'
        "kernel double(x: inout f32[*n]) { each i in n { x[i] = twice(x[i]) } }\n",
    )
    assert origin(kiln.run("own.kiln x=f32[4]", env=SERVER | {"KILN_RECORD": "again"})) == "disk"
    assert (kiln.folder / "again").read_text() == VERSION_1


def test_a_recorded_line_that_is_cut_short_is_named_and_left_out(kiln):
    # It would pass for a whole request, which lacks only " list;".
    kiln.write("cut", "+ lion p=f16 g=f16 m=f16;\n+ lion p=f32 g=f32 m=f32")
    result = kiln.execute("compile --manifest cut --target cpu")
    assert result.stderr.startswith("kiln: warning: cut:2: this line is cut short")
    assert [entry["key"]["arg.p"] for entry in kiln.entries()] == ["f16[*]"]


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        ("\n\nlino p=f32", "app.manifest:3: 'lino' is neither a .kiln file nor a library kernel"),
        ("# A\r\nlion P=f32 G=P M=flo", "app.manifest:2: lion: 'M' cannot be 'flo'"),
        ("lion p=f32[40", "app.manifest:1: a [ is not closed; was the line cut short?"),
        ("lion P=f32", "app.manifest:1: lion: 'g' needs a dtype"),
        ("lion P=f32,f16 G=P M=P", "'P' cannot be 'f32,f16': write alternatives with '|'"),
        ("lion P=f32 G=P M=P single list", "contradicts 'single'; for both, write single|list"),
        ("lion P=f32 G=P M=P dense|strided2 strided2", "'strided2' contradicts 'dense'"),
        ("lion p=f32:strided G=f32 M=f32", "the layout of [*n] tensors is a word such as strided2"),
        ("gone.kiln x=f32", "app.manifest:1: cannot read './gone.kiln'"),
        ("@a x=f32", "app.manifest:1: no line gives the text of '@a'"),
        ("kiln-manifest 2", "it says 'kiln-manifest 2', and this Kiln reads 'kiln-manifest 1'"),
        ("lion".encode("utf-16"), "app.manifest:1: it holds a zero byte"),
        ("\x1b[2J] x", "'\\x1b[2J]' is neither"),
        ("# Nothing\n", "there is nothing to compile"),
        ('\n@a "kernel k(x: out f32[]?) { x[] = 1 }"\n@a', "app.manifest:3: cannot build @"),
    ],
)
def test_a_wrong_manifest_is_refused_with_the_line_and_the_cause(kiln, manifest, message):
    kiln.write("app.manifest", manifest)
    assert message in kiln.refusal("compile --manifest app.manifest --target cpu -o out", code=1)
    assert [path.name for path in kiln.folder.iterdir()] == ["app.manifest"]


@pytest.mark.usefixtures("needs_nvrtc")
def test_equal_requests_give_equal_bytes(kiln):
    (kiln.folder / "far away").mkdir()
    kiln.write("scale.kiln", SCALE)
    kiln.write("far away/renamed.kiln", SCALE)
    kiln.write("one", "scale.kiln T=f32|f16\nsoftmax T=f32\n")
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
    assert "rebuild it: kiln compile" in later.text(
        "doctor", env={"KILN_BUNDLES": "app.kilnbundle"}
    )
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


def test_a_side_output_replaces_no_input(kiln):
    kiln.write("scale.kiln", SCALE)
    build(kiln, "scale.kiln T=f32")
    (entry,) = kiln.entries("app.kilnbundle")
    before = {path: path.read_bytes() for path in kiln.folder.iterdir()}
    for command in (
        "compile --manifest app.manifest --target cpu -o new --depfile app.manifest",
        "compile --manifest app.manifest --target cpu -o new --depfile scale.kiln",
        "compile --manifest app.manifest --target cpu -o new --depfile ./new",
        f"cache show {entry['id']} --bundle app.kilnbundle --extract ./app.kilnbundle",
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
