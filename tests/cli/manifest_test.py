"""KILN_RECORD and manifests."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support.bundles import SERVER, build, texts_in
from support.program import SCALE, Program, origin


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
    assert heading == "kiln-manifest 2"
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


def test_a_bundle_carries_imported_files(kiln):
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


FILES = (
    r'"import  _1 \n// \"a\"\x3b \\\nkernel double(x: inout f32[*n]) '
    r'{ each i in n { x[i] = twice(x[i]) } }\n" "fn twice(a: f32) -> f32 { return a + a }\n"'
)
VERSION_1 = f"kiln-manifest 1\n+ @e11637261f31fc55 {FILES};\n+ @e11637261f31fc55:double x=f32;\n"
VERSION_2 = (
    f"kiln-manifest 2\n+ @0bc853b14062e666 format=2 {FILES};\n+ @0bc853b14062e666:double x=f32;\n"
)


@pytest.mark.parametrize("recording", [VERSION_1, VERSION_2], ids=["1", "2"])
def test_each_version_of_a_recording_builds_and_the_last_keeps_its_text(kiln, recording):
    build(kiln, recording)
    assert kiln.report("cache show --bundle app.kilnbundle")["manifest"] == VERSION_2
    kiln.write("twice.kiln", "fn twice(a: f32) -> f32 { return a + a }\n")
    kiln.write(
        "own.kiln",
        'import "twice.kiln"\n// "a"; \\\n'
        "kernel double(x: inout f32[*n]) { each i in n { x[i] = twice(x[i]) } }\n",
    )
    assert origin(kiln.run("own.kiln x=f32[4]", env=SERVER | {"KILN_RECORD": "again"})) == "disk"
    assert (kiln.folder / "again").read_text() == VERSION_2


def test_stored_text_carries_each_private_module_once_and_no_public_one(kiln):
    kiln.write("part.kiln", "import _summation\nimport random\n")
    kiln.write("own.kiln", 'import _summation\nimport "part.kiln"\nimport optim\n' + SCALE)
    kiln.run("own.kiln x=f32[4]", env={"KILN_RECORD": "recorded"})
    (files,) = texts_in((kiln.folder / "recorded").read_text()).values()
    assert files == [
        "import  _2 \nimport  _1 \nimport optim\n" + SCALE,
        "import  _2 \nimport random\n",
        kiln.text("kernels _summation --source"),
    ]


def test_a_recording_of_a_later_format_is_left_as_it_is(kiln):
    kiln.write("later", "kiln-manifest 3\n")
    call = "run lion p=f32[4] g=[p] m=[p] lr=1 --device cpu"
    warning = kiln.execute(call, env={"KILN_RECORD": "later"}).stderr
    assert "no line says 'kiln-manifest 2'" in warning
    assert (kiln.folder / "later").read_text() == "kiln-manifest 3\n"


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
        ("lion P=f32| G=P M=P", "app.manifest:1: a '|' has no alternative after it"),
        ("lion P=f32", "app.manifest:1: lion: 'g' needs a dtype"),
        ("lion P=f32,f16 G=P M=P", "'P' cannot be 'f32,f16': write alternatives with '|'"),
        ("lion P=f32 G=P M=P single list", "contradicts 'single'; for both, write single|list"),
        ("lion P=f32 G=P M=P dense|strided2 strided2", "'strided2' contradicts 'dense'"),
        ("lion p=f32:strided G=f32 M=f32", "the layout of [*n] tensors is a word such as strided2"),
        ("gone.kiln x=f32", "app.manifest:1: cannot read './gone.kiln'"),
        ("@a x=f32", "app.manifest:1: no line gives the text of '@a'"),
        ("kiln-manifest 3", "says 'kiln-manifest 3', and this Kiln reads up to 'kiln-manifest 2'"),
        ('@a format=3 "kernel k() {}"', "says 'format=3', and this Kiln reads up to 'format=2'"),
        ('@a "kernel k() {}"\n@a format=2 "kernel k() {}"', "@a already stands for another text"),
        ('@a "kernel k( {}"\n@a', "app.manifest:2: @a.kiln:1:11: error: expected"),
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


def test_a_manifest_may_come_through_a_pipe(kiln):
    kiln.write("scale.kiln", SCALE)
    kiln.text("compile --manifest /dev/stdin --target cpu", input="scale.kiln T=f32|f16\n")
    assert len(kiln.entries()) == 2
