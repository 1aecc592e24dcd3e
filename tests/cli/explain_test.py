"""What `compile --explain` and `cache show` say of each grid."""

import re

import pytest

# The first grid's one warp carries 256 words for each thread, and so must spill.
TWO_GRIDS = """\
kernel two(x: f32[m, 128], y: out f32[64, 128], z: out f32[128]) {
  grid i in 1 schedule warps = 1 {
    let rows, columns = row_index(64), column_index(128)
    var acc = f32(0)
    for j in 0..i32(m) / 64 { acc = acc * acc + x[j * 64 + rows, columns] }
    y[rows, columns] = acc
  }
  grid i in 1 schedule warps = 4 { z[column_index(128)] = 1 }
}
"""
SHIFTED = """\
kernel shifted(a: bf16[m, k], y: out f32[64, 64], start: i32) {
  grid i in 1 {
    let rows, columns = row_index(64), column_index(64)
    y[rows, columns] = dot(a[rows, start + columns], a[rows, columns])
  }
}
"""
CALL = "x=f32[256,128] --explain --target"


@pytest.mark.usefixtures("needs_nvrtc")
def test_each_grid_has_its_own_resources_and_remarks(kiln):
    kiln.write("two.kiln", TWO_GRIDS)
    report = kiln.report(f"compile two.kiln {CALL} sm_86")
    crowded, small = report["grids"]
    assert [(grid["line"], grid["threads"]) for grid in report["grids"]] == [(2, 32), (8, 128)]
    assert (crowded["registers"], crowded["occupancy"]) == (255, 8)
    assert crowded["stack_bytes"] > 0
    assert (small["spill_bytes"], small["occupancy"]) == (0, 12)
    (remark,) = report["remarks"]
    assert (remark["file"], remark["line"], remark["column"]) == ("two.kiln", 2, 3)
    assert (remark["function"], remark["is_warning"]) == (crowded["function"], True)
    assert f"spills {crowded['spill_bytes']} bytes" in remark["message"]

    (entry,) = report["entries"]
    shown = kiln.report(f"cache show {entry['id']}")
    assert (shown["grids"], shown["remarks"]) == (report["grids"], report["remarks"])
    assert shown["notes"]["spill_bytes"] == str(crowded["spill_bytes"])
    assert not any(name.startswith("grid") for name in shown["notes"])
    for command in (f"cache show {entry['id']}", f"compile two.kiln {CALL} sm_86"):
        text = kiln.text(command)
        assert re.search(r"two.kiln:8:3, for sm_86\n(  .*\n)*  occupancy +12 blocks", text)
        assert re.search(r"\ntwo.kiln:2:3: warning: this grid spills .*\n    2 \|   grid i", text)


@pytest.mark.usefixtures("needs_nvrtc")
def test_a_cache_hit_is_explained_with_no_compiler_and_in_the_text_at_hand(kiln):
    kiln.write("two.kiln", TWO_GRIDS)
    kiln.write("copy.kiln", "// A comment\n" + TWO_GRIDS)
    (first,) = kiln.report(f"compile two.kiln {CALL} sm_86")["remarks"]
    again = kiln.report(f"compile copy.kiln {CALL} sm_86", env={"KILN_LIBNVRTC": "/nowhere"})
    assert again["entries"][0]["cached"]
    assert again["remarks"] == [first | {"file": "copy.kiln", "line": 3}]


@pytest.mark.usefixtures("needs_nvrtc")
def test_a_missed_fast_path_has_its_line_its_cause_and_a_way_out(kiln):
    kiln.write("shifted.kiln", SHIFTED)
    call = "a=bf16[64,128] start=8 --explain --target sm_90a"
    report = kiln.report(f"compile shifted.kiln {call}")
    (remark,) = report["remarks"]
    assert (remark["line"], remark["is_warning"]) == (4, True)
    assert "its first column is not known to be a multiple of 8" in remark["message"]
    assert "require start % 8 == 0" in remark["note"]

    kiln.write("aligned.kiln", SHIFTED.replace("  grid", '  require start % 8 == 0, "8"\n  grid'))
    report = kiln.report(f"compile aligned.kiln {call}")
    assert ([grid["back_end"] for grid in report["grids"]], report["remarks"]) == (
        ["TMA and wgmma"],
        [],
    )


def test_the_canonical_form_and_the_schedule_need_no_compiler(kiln):
    kiln.write("shifted.kiln", SHIFTED)
    call = "compile shifted.kiln a=bf16[64,128] start=8 --target sm_90a --emit"
    no_compiler = {"KILN_LIBNVRTC": "/nowhere"}
    assert "grid i in" in kiln.text(f"{call} canonical", env=no_compiler)
    assert "mma_start" in kiln.text(f"{call} scheduled", env=no_compiler)


def test_the_cpu_has_grids_but_no_registers_to_report(kiln):
    kiln.write("two.kiln", TWO_GRIDS)
    report = kiln.report(f"compile two.kiln {CALL} cpu")
    assert [(grid["back_end"], grid["registers"]) for grid in report["grids"]] == [
        ("CPU", None)
    ] * 2
    assert report["remarks"] == []


def test_explain_needs_a_call_and_says_when_it_has_no_grid(kiln):
    call = "compile sgd p=f32[4] g=[p] lr=1 --target cpu --explain"
    assert "there is no grid to explain" in kiln.text(call)
    assert kiln.report(call)["remarks"] == []
    for other in ("--emit source", "-o app.kilnbundle"):
        assert "excludes" in kiln.refusal(f"{call} {other}", code=2)
