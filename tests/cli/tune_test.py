"""`kiln tune`, and the way of its winners into calls and bundles. No test relies on a timing."""

import json
from pathlib import Path

import pytest
from safetensors.numpy import load_file
from support.program import LION, NO_COMPILERS

# Its result shows which value it was compiled with, as no real kernel's may.
TELLTALE = """\
kernel telltale(y: out f32[n]) {
  let WIDTH = tunable(8, 8, 32)
  grid i in ceil_div(i32(n), WIDTH) { y[i * WIDTH + column_index(WIDTH)] = f32(WIDTH) }
}
"""


def width_for(kiln, length, **options):
    kiln.run(f"telltale.kiln y=f32[{length}] --output out.safetensors", **options)
    return int(load_file(kiln.folder / "out.safetensors")["y"][-1])


@pytest.fixture
def tuned_line(kiln):
    """Gives the manifest's line for some shapes and settings."""
    kiln.write("telltale.kiln", TELLTALE)
    target = kiln.run("telltale.kiln y=f32[4]")["target"]
    return lambda shapes, settings, device=f"{target} CPU": (
        f'telltale.kiln y=f32 tuned "{device}" "{shapes}" "{settings}"\n'
    )


def test_tuning_times_other_schedules_and_a_later_call_compiles_nothing(kiln, device):
    call = "matmul a=f16[200,96] b=f16[96,64]" if device == "cuda" else "softmax x=f32[9,3000]"
    report = kiln.report(f"tune {call} --device {device}")
    timed = [trial for trial in report["trials"] if not trial["problem"]]
    assert len(timed) >= 7
    assert all(trial["seconds"] > 0 for trial in timed)
    assert not any("differs" in trial["problem"] for trial in report["trials"])
    assert report["settings"] in {"defaults", *(trial["settings"] for trial in timed)}
    assert kiln.run(call + " --check", device=device)["compiles"] == 0

    entries = kiln.entries()
    assert len(entries) == (2 if report["settings"] == "defaults" else 3)
    (tuning,) = (entry for entry in entries if "tuned on" in entry["key"])
    assert report["settings"] in kiln.text(f"cache show {tuning['id']}")
    assert list(tuning["notes"]) == [
        "m<=256 k<=128 n<=64" if device == "cuda" else "rows<=16 columns<=4096"
    ]
    kiln.text("cache verify")


def test_a_candidate_with_another_result_is_not_timed(kiln):
    kiln.write("telltale.kiln", TELLTALE)
    report = kiln.report("tune telltale.kiln y=f32[100] --device cpu")
    assert report["settings"] == "defaults"
    assert {trial["settings"]: trial["problem"] for trial in report["trials"]} == {
        f"WIDTH={width}": f"'y' differs from the defaults' result by {width - 8}"
        for width in (16, 24, 32)
    }


def test_a_candidate_that_skips_a_write_is_caught_though_the_output_was_right(kiln):
    kiln.write(
        "gaps.kiln",
        "kernel gaps(y: out f32[n]) {\n"
        "  let WIDTH = tunable(16, 8, 16)\n"
        "  grid i in ceil_div(i32(n), 16) { y[i * 16 + column_index(WIDTH)] = 1 }\n}",
    )
    (trial,) = kiln.report("tune gaps.kiln y=f32[100]:1 --device cpu")["trials"]
    assert trial["problem"] == "'y' differs from the defaults' result by nan"


def test_a_winner_serves_its_own_shapes_and_device_alone(kiln, tuned_line):
    lines = tuned_line("n<=128", "WIDTH=16") + tuned_line("n<=512", "WIDTH=24")
    kiln.write("app.manifest", lines + tuned_line("n<=256", "WIDTH=32", "sm_90a NVIDIA H200"))
    kiln.text("compile --manifest app.manifest --target cpu")
    assert [width_for(kiln, n) for n in (64, 68, 128, 132, 260)] == [8, 16, 16, 8, 24]

    kiln.text("tune telltale.kiln y=f32[100] --device cpu")
    assert [width_for(kiln, n) for n in (128, 260)] == [8, 24]


def test_a_winner_still_serves_a_kernel_that_has_gained_an_optional_axis(kiln, tuned_line):
    kiln.write(
        "telltale.kiln", TELLTALE.replace("f32[n]", "f32[batch?, n]").replace("y[i", "y[0, i")
    )
    kiln.write("app.manifest", tuned_line("n<=128", "WIDTH=16"))
    kiln.text("compile --manifest app.manifest --target cpu")
    assert width_for(kiln, 100) == 16


def test_many_winners_are_not_taken_for_a_text_that_keeps_changing(kiln, tuned_line):
    kiln.write("telltale.kiln", TELLTALE.replace("8, 8, 32", "8, 8, 64"))
    kiln.write(
        "app.manifest", "".join(tuned_line(f"n<={2**i}", f"WIDTH={8 * i}") for i in range(2, 9))
    )
    kiln.text("compile --manifest app.manifest --target cpu")
    for entry in kiln.entries():
        if "tuned on" not in entry["key"]:
            Path(entry["path"]).unlink()
    ran = kiln.execute("run telltale.kiln y=f32[4] --device cpu --json")
    assert (json.loads(ran.stdout)["compiles"], ran.stderr) == (8, "")


def test_a_winner_is_recorded_and_travels_in_a_bundle(kiln, tuned_line):
    kiln.write("by-hand.manifest", tuned_line("n<=128", "WIDTH=16"))
    kiln.text("compile --manifest by-hand.manifest --target cpu")
    width_for(kiln, 4, env={"KILN_RECORD": "app.manifest"})
    kiln.text("compile --manifest app.manifest --target cpu -o first.kilnbundle")
    kiln.text("compile --manifest first.kilnbundle --target cpu -o app.kilnbundle")
    kiln.text("cache verify --bundle app.kilnbundle")
    shipped = {**NO_COMPILERS, "KILN_BUNDLES": "app.kilnbundle", "KILN_CACHE_DIR": "empty"}
    assert [width_for(kiln, n, env=shipped) for n in (100, 200)] == [16, 8]


def test_the_inspector_tells_a_tuned_binary_by_its_settings(kiln, tuned_line):
    kiln.write("app.manifest", tuned_line("n<=128", "WIDTH=16"))
    kiln.text("compile --manifest app.manifest --target cpu")
    assert kiln.text("cache ls").count("tuned to WIDTH=16") == 1
    (tuned,) = kiln.report(["cache", "ls", "--match", "tuned to"])["entries"]
    assert "  settings: none -> WIDTH=16\n" in kiln.text(f"cache why {tuned['id']}")


def test_a_setting_that_the_kernel_lacks_stops_neither_a_bundle_nor_a_call(kiln, tuned_line):
    kiln.write("app.manifest", tuned_line("n<=128", "HEIGHT=16"))
    built = kiln.execute("compile --manifest app.manifest --target cpu -o app.kilnbundle")
    assert "telltale has no setting HEIGHT=16" in built.stderr
    ran = kiln.execute(
        "run telltale.kiln y=f32[100] --device cpu", env={"KILN_BUNDLES": "app.kilnbundle"}
    )
    assert "telltale runs untuned for n<=128: telltale has no setting HEIGHT=16" in ran.stderr


def test_what_cannot_be_tuned_is_refused_in_words(kiln):
    assert "only a kernel with a 'grid' has a schedule" in kiln.refusal(f"tune {LION}", code=1)
    kiln.write("wide.kiln", TELLTALE.replace("8, 8, 32", "8, 1, 1000"))
    assert "wide.kiln:2:15: error: 'tunable' needs a step and a largest value" in kiln.refusal(
        "tune wide.kiln y=f32[4] --device cpu", code=1
    )
    kiln.write("app.manifest", 'softmax x=f32 tuned "x86-64-v4 CPU"\n')
    assert "app.manifest:1: 'tuned' takes a device, shapes and settings" in kiln.refusal(
        "compile --manifest app.manifest --target cpu", code=1
    )
