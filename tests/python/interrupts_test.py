"""Ctrl-C, exit and fork while a call is under way. Work that must be cut short would not end."""

import textwrap

import pytest
from helpers import run_python

PRELUDE = '''
import os, signal, sys, threading, time
import kiln, numpy as np
from helpers import SCALE, Elsewhere

# A shell starts a background job with SIGINT ignored, and Python then leaves it so.
signal.signal(signal.SIGINT, signal.default_int_handler)

def interrupted(work, *arguments):
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        work(*arguments)
    except KeyboardInterrupt:
        return "interrupted"

def chain(length):
    """A kernel whose compile takes longer with its length, and that adds that length to x."""
    steps = "v = select(v > 1e9, sin(v), v + 1)\\n" * length
    return kiln.parse(
        "kernel chain(x: inout f32[*n]) { each i in n { var v = x[i]\\n" + steps + "x[i] = v } }")

def works():
    y = np.zeros(1 << 17, np.float32)
    kiln.parse(SCALE)(y + 1, y)
    return np.unique(y).tolist()

def in_background(work):
    def repeat():
        while True:
            work()
    threading.Thread(target=repeat, daemon=True).start()
    time.sleep(0.2)
'''

# Each takes a time that grows with `turns`.
LONG_KERNELS = [
    "each i in 1 { var v = x[0]\n for t in 0..turns { v = v * 0.5 + 1 }\n y[i] = v }",
    "each i in turns * 4096 { if sin(f32(i)) + x[0] > 9 { y[i] = 1 } }",
    "var v = x[0]\n for t in 0..turns { v = v * 0.5 + 1 }\n y[0] = v",
    "each i in 1 { var v = x[0]\n while turns > 1 and v < 9 { v = v * 0.5 + 1 }\n y[i] = v }",
    """grid p in 1 {
        var v = x[column_index(16)]
        while turns > 1 and row_max(v) < 9 { v = v * 0.5 + 1 }
        y[column_index(16)] = v }""",
    "var v = turns\n while v > 1 { v += 1 }\n y[0] = f32(v)",
    # The calling thread may end its share, and be left waiting for a worker.
    """grid p in 64 {
        var v = f32(row_index(16) + column_index(16))
        for t in 0..select(p == 63, turns, min(turns, 1000)) { v = dot(bf16(v), bf16(v)) * 0.001 }
        atomic_add(y[column_index(16)], column_sum(v)) }""",
    """grid p in min(turns, 1 << 30) {
        let v = f32(row_index(16) + column_index(16)) + x[0]
        atomic_add(y[column_index(16)], column_sum(dot(v, v))) }""",
]


def run(script, folder, **variables):
    return run_python(PRELUDE + textwrap.dedent(script), folder, **variables)


def test_ctrl_c_stops_a_cpu_kernel_and_nothing_runs_on(tmp_path):
    script = f"""
        for body in {LONG_KERNELS!r}:
            heading = "kernel k(x: f32[1], y: inout f32[16], turns: i64)"
            kernel = kiln.parse(heading + "{{" + body + "}}")
            x, y = np.zeros(1, np.float32), np.zeros(16, np.float32)
            kernel(x, y, 1)
            assert interrupted(kernel, x, y, 1 << 40), body
            kernel(x, y, 1)
        time.sleep(0.1)
        states = [open(f"/proc/self/task/{{task}}/stat").read().split()[1:3]
                  for task in os.listdir("/proc/self/task")]
        print(["(kiln-worker)", "R"] in states, works())
    """
    assert run(script, tmp_path) == "False [2.0]"


def test_ctrl_c_stops_the_interpreter(tmp_path):
    script = f"""
        kernel = kiln.parse("kernel k(x: f32[1], y: inout f32[16], turns: i64) {{"
                            + {LONG_KERNELS[0]!r} + "}}")
        print(interrupted(kernel, np.zeros(1, np.float32), np.zeros(16, np.float32), 1 << 40))
    """
    assert run(script, tmp_path, KILN_INTERPRET=1) == "interrupted"


def test_a_handler_that_returns_may_call_kernels_and_the_call_goes_on(tmp_path):
    script = """
        kernel = kiln.parse('''kernel k(y: out i64[8], by: i64, stop: i64[1]) {
            scratch s: i64[8]
            each i in 8 { s[i] = by * i }
            grid p in 1 {
              var v = s[column_index(8)]
              for t in 0..stop[0] { v = v * 3 + 1 }
              y[column_index(8)] = v - s[column_index(8)] } }''')
        y, other, turns = np.zeros(8, np.int64), np.zeros(8, np.int64), np.array([1])
        calls = []
        signal.signal(signal.SIGALRM, lambda *_: calls.append(kernel(other, 7, np.array([1]))))
        # A handler that ran during the call has run more than once.
        while len(calls) < 2:
            turns *= 4
            calls.clear()
            signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)
            kernel(y, 5, turns)
            signal.setitimer(signal.ITIMER_REAL, 0)
        power = pow(3, int(turns[0]), 1 << 65)
        expected = [(5 * i * (power - 1) + power // 2) % (1 << 64) for i in range(8)]
        print(y.view(np.uint64).tolist() == expected, other[1])
    """
    assert run(script, tmp_path) == "True 15"


def test_ctrl_c_leaves_a_compile_and_exit_does_not_wait_for_it(tmp_path):
    script = """
        import atexit
        atexit.register(print, "exit")
        kernel, x = chain(500), np.zeros(4, np.float32)
        print(interrupted(kernel, x), interrupted(kernel, x), kiln.stats()["compiles"], works())
    """
    assert run(script, tmp_path) == "interrupted interrupted 0 [2.0]\nexit"
    assert len(list((tmp_path / "cache").rglob("*.kiln-entry"))) == 1


def test_a_compile_that_was_left_serves_the_next_call(tmp_path):
    script = """
        kernel, x = chain(200), np.zeros(1, np.float32)
        print(interrupted(kernel, x), x[0])
        kernel(x)
        print(x[0], kiln.stats()["compiles"])
    """
    assert run(script, tmp_path) == "interrupted 0.0\n200.0 1"


def test_ctrl_c_stops_tuning(tmp_path):
    script = """
        kernel = kiln.parse('''kernel k(y: inout f32[64], turns: i64) {
            let WIDTH = tunable(16, 16, 64)
            grid p in 1 {
              let columns = column_index(WIDTH)
              var v = y[columns]
              for t in 0..select(WIDTH == 16, 1, turns) { v = v * 0.5 + 1 }
              y[columns] = v } }''')
        y = np.zeros(64, np.float32)
        print(interrupted(kernel.tune, y, 1 << 40), y.any(), works())
    """
    assert run(script, tmp_path) == "interrupted False [2.0]"


@pytest.mark.parametrize(
    "work",
    [
        "lambda: chain(60)(np.zeros(1, np.float32))",
        "lambda: scale(*np.ones((2, 1 << 20), np.float32))",
        "lambda x=__import__('torch').ones(2, 4).unbind(): scale(*x)",
    ],
    ids=["compiling", "running", "in torch"],
)
def test_the_process_exits_while_daemon_threads_are_in_calls(tmp_path, work):
    script = f"""
        scale = kiln.parse(SCALE)
        works()
        in_background({work})
        in_background({work})
        print("done")
    """
    assert run(script, tmp_path) == "done"


def test_an_exit_function_may_wait_for_a_daemon_threads_call(tmp_path):
    script = """
        import atexit, threading
        go = threading.Event()
        thread = threading.Thread(target=lambda: go.wait() and print(works()), daemon=True)
        atexit.register(lambda: (go.set(), thread.join()))
        thread.start()
    """
    assert run_python(textwrap.dedent(script) + PRELUDE, tmp_path) == "[2.0]"


def test_a_child_forked_during_another_threads_compile_runs_that_kernel(tmp_path):
    script = """
        kernel, x = chain(60), np.zeros(1, np.float32)
        threading.Thread(target=kernel, args=(x.copy(),)).start()
        time.sleep(0.2)
        if os.fork() == 0:
            kernel(x)
            print(x[0], works())
        else:
            assert os.wait()[1] == 0
    """
    assert run(script, tmp_path) == "60.0 [2.0]"
