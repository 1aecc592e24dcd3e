"""The benchmark program runs to the end and cleans up. How fast things are is not tested."""

import importlib
import re
from pathlib import Path

import pytest
from support.program import Program


@pytest.fixture
def bench(kiln):
    return Program(kiln.folder, kiln.binary.with_name("kiln-bench"))


@pytest.fixture
def run(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "tools/bench")
    return importlib.import_module("run")


@pytest.mark.usefixtures("needs_nvrtc")
def test_compile_costs_are_measured_with_no_gpu(bench):
    table = bench.text("new-key disk-hit warm-call", env={"KILN_LIBCUDA": "/nowhere/libcuda.so.1"})
    assert re.search(r"new key, a list, sm_90a .* NVRTC alone .* \d+\.\d\dx\n", table)
    assert re.search(r"disk hit, new process .* compiling .* 1/\d+\n", table)
    assert re.search(r"warm-call +skipped: it needs a GPU\n", table)
    assert list(bench.folder.iterdir()) == []


def test_recorded_figures_become_a_table_and_a_chart(run, tmp_path, monkeypatch):
    import results

    monkeypatch.setenv(results.VARIABLE, str(run.figures_of("attention.py", tmp_path)))
    results.record("forward", "cuDNN", 4e-4, 5e-4)
    results.record("decode", "cuDNN", 2e-4, 1e-4)
    run.write_report(tmp_path)
    assert (tmp_path / "results.md").read_text().splitlines()[2:] == [
        "| forward | 400.0 | cuDNN | 500.0 | 1.25x |",
        "| decode | 200.0 | cuDNN | 100.0 | 0.50x |",
    ]
    chart = (tmp_path / "results.svg").read_text()
    assert all(label in chart for label in ("decode / cuDNN", "1.25x", "0.50x"))


def test_a_program_run_alone_replaces_its_own_figures_only(run, tmp_path, monkeypatch):
    def measure(program, case):
        script = f"import results\nresults.record({case!r}, 'peer', 1e-6, 2e-6)\n"
        (tmp_path / program).write_text(script)
        assert run.main(tmp_path / "build", tmp_path / "out", [program]) == 0

    monkeypatch.setenv("PYTHONPATH", str(run.HERE))
    monkeypatch.setattr(run, "HERE", tmp_path)
    measure("attention.py", "first")
    measure("train_gpt2.py", "other")
    measure("attention.py", "second")
    assert (tmp_path / "out/results.md").read_text().splitlines()[2:] == [
        "| second | 1.0 | peer | 2.0 | 2.00x |",
        "| other | 1.0 | peer | 2.0 | 2.00x |",
    ]


def test_an_unknown_program_is_refused_before_anything_is_written(run, tmp_path):
    with pytest.raises(SystemExit, match="unknown program 'atention'"):
        run.main(tmp_path / "build", tmp_path / "out", ["atention"])
    assert list(tmp_path.iterdir()) == []


def test_a_wrong_step_fails_the_check(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "tools/bench")
    import racing

    monkeypatch.setattr(racing, "GPT2_SHAPES", {(64, 48): 2})

    def stepped(lr):
        weights = racing.gpt2_parameters(torch.bfloat16, "cpu")
        torch.optim.SGD(weights, lr).step()
        return weights

    racing.check_weights(stepped(1e-4), stepped(1e-4))
    with pytest.raises(ArithmeticError, match="wrong result"):
        racing.check_weights(stepped(1.1e-4), stepped(1e-4))


@pytest.fixture
def sets(run):
    pytest.importorskip("torch")
    pytest.importorskip("kiln.torch")
    return importlib.import_module("attention_sets")


def test_cases_of_attention_are_chosen_by_set_and_number(sets):
    chosen = sets.chosen_cases(["model", "7", "8", "further"])
    assert list(map(str, chosen["model"])) == ["[2048,4,49,32]", "[8,8,4096,40] keys 77"]
    assert len(chosen["further"]) == 3
    with pytest.raises(SystemExit, match="unknown set 'models'; there are dense, "):
        sets.chosen_cases(["models"])
    with pytest.raises(SystemExit, match="the set 'dense' has cases 0 to 7"):
        sets.chosen_cases(["dense", "8"])


def test_each_pass_is_set_beside_the_fastest_peer_that_runs_it(sets, monkeypatch):
    case = sets.Case(1, 4, 24, 16, kv_heads=2, causal=True, heads_last=True)
    backends = {"first": "MATH", "absent": "CUDNN_ATTENTION", "last": "MATH"}
    times = iter([(1.0, 2.0), (1.0, 5.0), (1.0, 3.0), (1.0, 4.0)])
    monkeypatch.setattr(sets.cases, "DEVICE", "cpu")
    monkeypatch.setattr(sets, "race", lambda *_, **__: next(times))
    monkeypatch.setattr(
        sets, "BACKENDS", {name: getattr(sets.SDPBackend, b) for name, b in backends.items()}
    )
    assert sets.measure("model", case) == [2.0, 4.0]


def test_an_unknown_benchmark_is_a_wrong_call(bench):
    assert "usage: kiln-bench" in bench.refusal("everything", code=2)
