"""The Redis tier, with a real server and with broken ones, all started here on loopback."""

import contextlib
import itertools
import shutil
import socket
import struct
import subprocess
import threading
import time

import pytest
from support.program import LION, NO_COMPILERS, origin

PASSWORD = "s3cret/@"
TWO_KEYS = "run lion p=f32[4],bf16[4] g=[p] m=[p] lr=1 --check --device cpu"
nodes = itertools.count()


class Redis:
    def __init__(self, port):
        self.port = port
        self.url = f"redis://:s3cret%2F%40@127.0.0.1:{port}/2?timeout_ms=30000"

    def ask(self, *words):
        command = ["redis-cli", "-p", str(self.port), "-n", "2", "-a", PASSWORD, *words]
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


@pytest.fixture
def redis(tmp_path):
    # Redis is one program under several names, and Debian's redis-tools has only the first.
    program = shutil.which("redis-check-rdb") or shutil.which("redis-server")
    if program is None:
        pytest.skip("it needs redis-server")
    with socket.create_server(("127.0.0.1", 0)) as free:
        server = Redis(free.getsockname()[1])
    options = ["--bind", "127.0.0.1", "--port", str(server.port), "--requirepass", PASSWORD]
    process = subprocess.Popen(
        ["redis-server", *options, "--save", ""], executable=program, cwd=tmp_path
    )
    try:
        while server.ask("PING") != "PONG":
            assert process.poll() is None
            time.sleep(0.02)
        yield server
    finally:
        process.kill()
        process.wait()


def new_node(url):
    """A machine of the cluster whose own cache is empty."""
    return {"KILN_REMOTE_CACHE": url, "KILN_CACHE_DIR": f"node{next(nodes)}"}


def only_warning(kiln, url):
    result = kiln.execute(TWO_KEYS, env=new_node(url))
    assert "0 of 16 elements differ" in result.stdout
    (warning,) = result.stderr.splitlines()
    assert warning.startswith("kiln: warning: the remote cache at 127.0.0.1:")
    assert "s3cret" not in warning
    return warning


def test_what_one_node_compiles_another_runs_and_keeps(kiln, redis):
    assert origin(kiln.run(LION, env=new_node(redis.url))) == "compiled"
    node = new_node(redis.url) | NO_COMPILERS | {"KILN_COMPILE": "never"}
    assert origin(kiln.run(f"{LION} --check", env=node)) == "disk"
    (entry,) = kiln.report("cache ls", env=node)["entries"]
    assert redis.ask("KEYS", "*") == f"kiln:{entry['id']}"
    redis.ask("CONFIG", "RESETSTAT")
    kiln.run(LION, env=node)
    assert "cmdstat_get" not in redis.ask("INFO", "commandstats")


def test_compile_fills_the_server_for_a_named_user(kiln, redis):
    redis.ask("ACL", "SETUSER", "builder", "on", ">own", "~kiln:*", "+get", "+set", "+select")
    url = f"redis://builder:own@127.0.0.1:{redis.port}/2?timeout_ms=30000"
    assert kiln.execute(f"compile {LION} --target cpu", env=new_node(url)).stderr == ""
    assert origin(kiln.run(LION, env=new_node(redis.url) | NO_COMPILERS)) == "disk"


@pytest.mark.parametrize("damage", ["altered", "swapped"])
def test_a_wrong_entry_is_never_run_and_is_replaced(kiln, redis, damage):
    kiln.text(TWO_KEYS, env=new_node(redis.url))
    first, second = redis.ask("KEYS", "*").split()
    if damage == "altered":
        for key in (first, second):
            redis.ask("SETRANGE", key, "2000", "wrong")
    else:
        redis.ask("COPY", first, second, "REPLACE")
    assert "is damaged" in only_warning(kiln, redis.url)
    assert kiln.execute(TWO_KEYS, env=new_node(redis.url) | NO_COMPILERS).stderr == ""


def test_a_wrong_password_costs_one_warning(kiln, redis):
    assert "WRONGPASS" in only_warning(kiln, redis.url.replace("%2F", ""))
    warning = only_warning(kiln, f"redis://127.0.0.1:{redis.port}?timeout_ms=30000")
    assert "NOAUTH" in warning
    assert warning.endswith("going on without it")


def test_doctor_tries_the_server(kiln, redis):
    for url, works in ((redis.url, True), (redis.url.replace("%2F", ""), False)):
        finding = kiln.report("doctor", env=new_node(url))["findings"][-1]
        assert (finding["topic"], finding["ok"]) == ("remote", works)
        assert "s3cret" not in str(finding)


def test_a_full_server_costs_one_warning(kiln, redis):
    redis.ask("CONFIG", "SET", "maxmemory", "1")
    assert "it refused SET: OOM" in only_warning(kiln, redis.url)


def test_a_dead_server_costs_one_warning(kiln):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"redis://:s3cret@127.0.0.1:{closed.getsockname()[1]}?timeout_ms=30000"
        assert "Connection refused" in only_warning(kiln, url)


def stay_silent(connection):
    while connection.recv(4096):
        pass


def drip(connection):
    connection.sendall(b"$100000\r\n")
    while True:
        connection.sendall(b"x")
        time.sleep(0.02)


def talk_nonsense(connection):
    connection.sendall(b"HTTP/1.1 400 \x1b[2J\r\n\r\n")
    stay_silent(connection)


def reset(connection):
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


@pytest.mark.parametrize("behave", [stay_silent, drip, talk_nonsense, reset])
def test_a_slow_or_broken_server_is_asked_once(kiln, behave):
    connections = []

    def serve(listener):
        with contextlib.suppress(OSError):
            while True:
                connections.append(listener.accept()[0])
                with connections[-1] as connection, contextlib.suppress(OSError):
                    behave(connection)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = threading.Thread(target=serve, args=(listener,))
        server.start()
        try:
            url = f"redis://127.0.0.1:{listener.getsockname()[1]}?timeout_ms=500"
            assert only_warning(kiln, url).endswith("going on without it")
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            server.join()
    assert len(connections) == 1
