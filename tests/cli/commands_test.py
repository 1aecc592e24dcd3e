"""The commands that take no kernel call, and the command line as a whole."""

import re
import subprocess
from pathlib import Path

import pytest
from support.program import LION, SCALE

WRONG_TYPE = "kernel wrong(x: inout f32[*n]) {\n  each i in n { x[i] = f64(x[i]) }\n}\n"
NO_LIBRARIES = {f"KILN_{name}": "/nowhere/lib.so" for name in ("LIBLLVM", "LIBNVRTC", "LIBCUDA")}

CALL = "kernel arguments --json --inputs --exclude"
FILTERS = "--json --bundle --kernel --target --toolchain --match --other-builds"
INTERFACE = {
    "": "--version kernels check run compile bench tune cache doctor",
    "kernels": "name --json --source",
    "check": "files --json",
    "run": f"{CALL} --device --seed --output --check",
    "compile": f"{CALL} --target --emit --explain --manifest --request -o,--output "
    "--exact --depfile -j,--jobs",
    "bench": f"{CALL} --device --seed",
    "tune": f"{CALL} --device --seed",
    "cache": "ls show stats why verify prune clear",
    "cache ls": f"{FILTERS} --sort --reverse",
    "cache show": "id --json --bundle --extract",
    "cache stats": FILTERS,
    "cache why": "id other --json --bundle",
    "cache verify": "--json --bundle",
    "cache prune": f"{FILTERS} --older-than --max-size --max-entries --dry-run",
    "cache clear": "--json --bundle --dry-run",
    "doctor": "--json",
}


def test_version(kiln):
    assert re.fullmatch(r"kiln \d+\.\d+\.\d+\n", kiln.text("--version"))


@pytest.mark.parametrize(("command", "names"), INTERFACE.items())
def test_help_lists_exactly_the_public_commands_and_options(kiln, command, names):
    text = kiln.text(f"{command} --help").partition("\nArguments:")[0]
    listed = re.findall(r"^  ([-\w,]+)", text, re.MULTILINE)
    assert sorted(listed) == sorted(["-h,--help", *names.split()])


def test_help_explains_arguments(kiln):
    assert "g=bf16[p]" in kiln.text("run --help")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "Subcommands"),
        ("cache", "verify"),
        ("frobnicate", "frobnicate"),
        ("cache frobnicate", "frobnicate"),
        ("kernels --verbose", "--verbose"),
        ("kernels --source", "--source requires name"),
        ("kernels atention", "did you mean 'attention'?"),
        ("kernels atention --source", "did you mean 'attention'?"),
        ("run", "kernel is required"),
        ("check", "files is required"),
        ("cache show", "id is required"),
        (f"run {LION} --seed many", "--seed"),
        (["run", *LION.split(), "--output", ""], "--output: it is empty"),
    ],
)
def test_a_wrong_command_line_exits_with_2(kiln, command, message):
    assert message in kiln.refusal(command, code=2)


def test_a_report_that_cannot_be_written_is_a_failure(kiln):
    with open("/dev/full", "w") as full:
        result = subprocess.run(
            [kiln.binary, "kernels"], stdout=full, stderr=subprocess.PIPE, text=True, check=False
        )
    assert result.returncode == 1
    assert "No space left" in result.stderr


def test_a_bad_setting_is_named(kiln):
    message = kiln.refusal("kernels", code=1, env={"KILN_NUM_THREADS": "several"})
    assert "KILN_NUM_THREADS" in message


def test_kernels_lists_the_library_with_no_compiler_or_driver(kiln):
    kernels = {k["name"]: k for k in kiln.report("kernels", env=NO_LIBRARIES)["kernels"]}
    assert {"adamw", "lion", "sgd"} <= set(kernels)
    required = [p["name"] for p in kernels["lion"]["parameters"] if not p["optional"]]
    assert required == ["p", "g", "m", "lr"]
    text = kiln.text("kernels")
    for kernel in kernels.values():
        assert kernel["signature"] in text
        assert kernel["documentation"].splitlines()[0] in text


def test_kernels_shows_the_one_that_is_named(kiln):
    assert [k["name"] for k in kiln.report("kernels matmul")["kernels"]] == ["matmul"]


@pytest.mark.parametrize("name", ["attention", "optim"])
def test_kernels_prints_the_text_of_a_kernel_or_a_module(kiln, name):
    text = (Path(__file__).parents[2] / f"src/kernels/{name}.kiln").read_text()
    assert kiln.text(f"kernels {name} --source") == text
    assert kiln.report(f"kernels {name} --source") == {"name": name, "source": text}


def test_check_shows_the_kernels_of_a_good_file(kiln):
    kiln.write("scale.kiln", SCALE)
    assert kiln.text("check scale.kiln").startswith("scale.kiln: ok\n  scale<T: float>(x: inout")


def test_check_points_at_a_mistake_and_goes_on_to_the_next_file(kiln):
    kiln.write("wrong.kiln", WRONG_TYPE)
    kiln.write("scale.kiln", SCALE)
    result = kiln.execute("check wrong.kiln absent.kiln scale.kiln", code=1)
    assert re.match(r"wrong\.kiln:2:\d+: error: .*\n.*f64\(x\[i\]\).*\n.*\^", result.stderr)
    assert "absent.kiln" in result.stderr
    assert "scale.kiln: ok" in result.stdout

    wrong, good = kiln.report("check wrong.kiln scale.kiln", code=1)["files"]
    assert wrong["error"].startswith("wrong.kiln:2:")
    assert good["error"] is None
    assert good["kernels"][0]["documentation"].strip() == "Multiplies x in place."


def test_check_names_the_program_when_a_file_cannot_be_read(kiln):
    assert kiln.refusal("check .", code=1) == "kiln: cannot read '.': Is a directory\n"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (SCALE.replace("by)", "(" * 20_000 + "by" + ")" * 20_001), "nest"),
        (SCALE + "// padding\n" * 200_000, "at most 1048576 bytes"),
    ],
    ids=["deep", "long"],
)
def test_check_refuses_source_past_the_limits(kiln, source, message):
    kiln.write("huge.kiln", source)
    refusal = kiln.refusal("check huge.kiln", code=1)
    assert message in refusal
    assert len(refusal) < 2000


def test_doctor_reports_what_works(kiln):
    report = kiln.report("doctor")
    assert "cpu" in report["devices"]
    assert {"cpu", "llvm", "driver", "nvrtc", "cache"} <= {f["topic"] for f in report["findings"]}


def test_doctor_fails_and_says_what_it_tried_when_nothing_can_compile(kiln):
    text = kiln.text("doctor", code=1, env=NO_LIBRARIES)
    for topic in ("llvm", "driver", "nvrtc"):
        assert re.search(rf"^{topic} +problem", text, re.MULTILINE)
    assert text.count("/nowhere/lib.so") >= 3
    assert "cannot compile for any device" in text
