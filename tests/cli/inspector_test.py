"""`kiln cache` beyond `ls`, `show` and `verify` of a folder, and what explains a miss."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.program import BF16_LION, LION, SCALE, origin

REQUESTS = ["--request=lion P=f32|bf16 G=f32 M=f32", "--request=sgd P=f16 G=P list"]


@pytest.fixture
def filled(kiln):
    """Three entries, last used 3, 2 and 1 days ago: lion in bf16, lion in f32, and sgd."""
    kiln.text(["compile", *REQUESTS, "--target=x86-64-v3"])
    for days, entry in zip((3, 2, 1), kiln.entries(), strict=True):
        os.utime(entry["path"], (0, time.time() - days * 86400))
    return kiln


@pytest.fixture(params=["folder", "bundle"])
def place(request, kiln):
    """The option that points the inspector at the same three entries in either."""
    if request.param == "folder":
        request.getfixturevalue("filled")
        return ""
    kiln.text(["compile", *REQUESTS, "--target=x86-64-v3", "--exact", "-o", "app.kilnbundle"])
    return "--bundle app.kilnbundle"


def dtypes(kiln, options=""):
    return [e["key"]["arg.p"][:-3] for e in kiln.report(f"cache ls {options}")["entries"]]


def test_ls_filters_and_sorts(kiln, place):
    assert dtypes(kiln, place) == ["bf16", "f32", "f16"]
    assert dtypes(kiln, f"{place} --kernel l*n --reverse") == ["f32", "bf16"]
    assert dtypes(kiln, f"{place} --match p=f16 --toolchain llvm --target x86*") == ["f16"]
    for option in ("--target sm_*", "--toolchain NVRTC", "--other-builds"):
        assert dtypes(kiln, f"{place} {option}") == []
    sizes = [e["bytes"] for e in kiln.report(f"cache ls {place} --sort size")["entries"]]
    assert sizes == sorted(sizes, reverse=True)
    if not place:
        assert dtypes(kiln, "--sort used") == ["f16", "f32", "bf16"]


def test_a_filter_knows_the_target_that_compile_calls_cpu(kiln):
    kiln.text("compile sgd p=f32[4] g=[p] lr=1 --target cpu")
    assert dtypes(kiln, "--target cpu") == ["f32"]


def test_why_names_the_field_that_differs(kiln, place):
    bf16, f32, sgd = (entry["id"] for entry in kiln.report(f"cache ls {place}")["entries"])
    assert kiln.text(f"cache why {bf16[:8]} {place}").endswith("\n  p: f32 -> bf16\n")
    assert kiln.report(f"cache why {f32} {place}") == {
        "id": f32,
        "nearest": bf16,
        "differences": [{"field": "p", "from": "bf16", "to": "f32"}],
    }
    assert kiln.report(f"cache why {sgd} {place}")["nearest"] is None
    assert "  kernel: lion -> sgd\n" in kiln.text(f"cache why {sgd} {f32} {place}")


def test_stats_sums_up_the_entries(kiln, place):
    stats = kiln.report(f"cache stats {place}")
    entries = kiln.report(f"cache ls {place}")["entries"]
    assert (stats["entries"], stats["bytes"]) == (3, sum(entry["bytes"] for entry in entries))
    assert {name: use["entries"] for name, use in stats["by_kernel"].items()} == {
        "lion": 2,
        "sgd": 1,
    }
    assert "x86-64-v3" in kiln.text(f"cache stats {place}")


@pytest.mark.usefixtures("needs_nvrtc")
def test_show_gives_resources_and_extracts_the_cubin(kiln):
    (entry,) = kiln.report("compile matmul a=f16[8,8] b=[a] --target sm_80")["entries"]
    kiln.text(f"cache show {entry['id']} --extract matmul.cubin")
    notes = kiln.report(f"cache show {entry['id']} --extract matmul.cubin")["notes"]
    assert (
        min(float(notes[name]) for name in ("registers", "dynamic_shared_bytes", "compile_ms")) > 0
    )
    cubin = (kiln.folder / "matmul.cubin").read_bytes()
    assert cubin.startswith(b"\x7fELF")
    assert cubin in Path(kiln.entries()[0]["path"]).read_bytes()


def test_show_prints_a_bundle_as_a_manifest_that_builds_it(kiln):
    kiln.write("scale.kiln", SCALE)
    kiln.text("compile scale.kiln x=f32[4] --target cpu --exact -o a")
    kiln.write("shown", kiln.text("cache show --bundle a"))
    kiln.text("compile --manifest shown --target cpu --exact -o b")
    assert (kiln.folder / "a").read_bytes() == (kiln.folder / "b").read_bytes()
    assert "read-only" in kiln.refusal("cache clear --bundle a", code=2)


@pytest.mark.parametrize(
    ("command", "kept"),
    [
        ("prune", ["bf16", "f32", "f16"]),
        ("prune --older-than 36h", ["f16"]),
        ("prune --older-than 2.5d --kernel sgd", ["bf16", "f32", "f16"]),
        ("prune --max-entries 2", ["f32", "f16"]),
        ("prune --max-size 1k", []),
        ("prune --toolchain LLVM --kernel lion", ["f16"]),
        ("prune --toolchain NVRTC", ["bf16", "f32", "f16"]),
        ("clear", []),
    ],
)
def test_prune_removes_what_its_dry_run_lists_and_only_what_kiln_wrote(filled, command, kept):
    mine = [filled.cache / name for name in ("notes.txt", "a.kiln-entry", "b.tmp")]
    for path in mine:
        path.write_text("mine")
        os.utime(path, (0, 0))
    before = filled.entries()
    planned = filled.report(f"cache {command} --dry-run")
    assert filled.entries() == before
    assert filled.report(f"cache {command}") == planned | {"dry_run": False}
    assert dtypes(filled) == kept
    assert (len(planned["removed"]), planned["kept"]["entries"]) == (3 - len(kept), len(kept))
    assert all(path.read_text() == "mine" for path in mine)


def test_prune_removes_damaged_entries_and_on_request_those_of_other_builds(filled):
    first = filled.entries()[0]
    Path(first["path"]).write_text("damaged")
    filled.as_another_build(first["key"]["compiler"]).run(LION)
    assert filled.text("cache prune").startswith(
        "removed 1 entry (7 B) and 0 temporary files, keeping 3"
    )
    assert len(filled.report("cache prune --other-builds")["removed"]) == 1
    assert dtypes(filled) == ["f32", "f16"]


@pytest.mark.parametrize(
    "options",
    [
        "--older-than 30",
        "--older-than=-1d",
        "--max-size big",
        "--max-entries=-1",
        "--kernel sgd --max-size 1",
    ],
)
def test_a_wrong_prune_removes_nothing(filled, options):
    filled.refusal(f"cache prune {options}", code=2)
    assert len(filled.entries()) == 3


def test_the_log_explains_each_miss(kiln):
    def log(call):
        return kiln.execute(f"run {call} --device cpu", env={"KILN_LOG": "1"}).stderr

    assert log(LION).endswith("; no other entry of this kernel was found\n")
    assert log(BF16_LION).endswith("and it differs in p: f32 -> bf16\n")
    assert kiln.text("cache why").endswith("  p: f32 -> bf16\n")
    Path(kiln.entries()[0]["path"]).write_text("")
    assert log(BF16_LION).endswith("its entry is unusable: it is cut short at 0 bytes\n")


def test_32_processes_compile_one_cold_key_once(kiln):
    with ThreadPoolExecutor(32) as pool:
        reports = list(pool.map(kiln.run, [f"{LION} --check"] * 32))
    assert sorted(map(origin, reports)) == ["compiled"] + ["disk"] * 31


def test_a_folder_that_all_can_write_is_not_run_from_unless_asked(kiln):
    kiln.run(LION)
    kiln.cache.chmod(0o777)
    result = kiln.execute(f"run {LION} --device cpu")
    assert "compiled in" in result.stdout
    assert result.stderr.count("since every user can write there") == 1
    assert "KILN_CACHE_SHARED=1" in kiln.text("doctor")
    assert "since every user can write there" in kiln.text("cache verify", code=1)
    kiln.text("cache verify", env={"KILN_CACHE_SHARED": "1"})
    assert origin(kiln.run(LION, env={"KILN_CACHE_SHARED": "1"})) == "disk"


def test_a_miss_for_want_of_trust_says_so(kiln):
    kiln.run(LION)
    path = kiln.entries()[0]["path"]
    os.chmod(path, 0o666)
    message = kiln.refusal(f"run {LION} --device cpu", code=1, env={"KILN_COMPILE": "never"})
    assert f"its entry is unusable: every user can write '{path}'" in message
    (unusable,) = kiln.report("cache verify", code=1)["unusable"]
    assert unusable["problem"].startswith(f"every user can write '{path}'")
