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
    def __init__(self, port, database):
        self.port, self.database = port, database
        self.url = f"redis://:s3cret%2F%40@127.0.0.1:{port}/{database}?timeout_ms=30000"

    def ask(self, *words):
        command = ["redis-cli", "-p", self.port, "-n", self.database, "-a", PASSWORD, *words]
        result = subprocess.run(map(str, command), capture_output=True, text=True, check=False)
        return result.stdout.strip()


@contextlib.contextmanager
def reserved_port():
    """No other program is given the port, but a server that asks for it by number gets it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextlib.contextmanager
def running_redis(folder, database, *options):
    # Redis is one program under several names, and Debian's redis-tools has only the first.
    program = shutil.which("redis-check-rdb") or shutil.which("redis-server")
    if program is None:
        pytest.skip("it needs redis-server")
    with reserved_port() as port:
        server = Redis(port, database)
        options += ("--bind", "127.0.0.1", "--port", str(port), "--requirepass", PASSWORD)
        server.process = subprocess.Popen(
            ["redis-server", *options, "--save", ""], executable=program, cwd=folder
        )
        try:
            wait_until(lambda: server.process.poll() is not None or server.ask("PING") == "PONG")
            assert server.process.poll() is None
            yield server
        finally:
            server.process.kill()
            server.process.wait()


@pytest.fixture
def redis(tmp_path):
    with running_redis(tmp_path, 2) as server:
        yield server


@pytest.fixture
def cluster(tmp_path_factory):
    """Two nodes, of which the second has every slot."""
    with contextlib.ExitStack() as stack:
        buses = [stack.enter_context(reserved_port()) for _ in range(2)]
        options = ["--cluster-enabled", "yes", "--cluster-port"]
        first, second = (
            stack.enter_context(
                running_redis(tmp_path_factory.mktemp("node"), 0, *options, str(bus))
            )
            for bus in buses
        )
        assert second.ask("CLUSTER", "ADDSLOTSRANGE", 0, 16383) == "OK"
        assert first.ask("CLUSTER", "MEET", "127.0.0.1", second.port, buses[1]) == "OK"
        for node in (first, second):
            wait_until(lambda node=node: "cluster_state:ok" in node.ask("CLUSTER", "INFO"))
        wait_until(lambda: first.ask("CLUSTER", "MYID") in second.ask("CLUSTER", "NODES"))
        yield first, second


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


def test_database_0_serves_a_user_who_may_only_get_and_set(kiln, redis):
    redis.ask("ACL", "SETUSER", "u", "on", ">p", "~kiln:*", "+get", "+set")
    url = f"redis://u:p@127.0.0.1:{redis.port}/0?timeout_ms=30000"
    assert kiln.execute(TWO_KEYS, env=new_node(url)).stderr == ""
    assert kiln.execute(TWO_KEYS, env=new_node(url) | NO_COMPILERS).stderr == ""


def test_any_node_of_a_cluster_serves_every_key_even_while_it_migrates(kiln, cluster):
    first, second = cluster
    assert kiln.execute(TWO_KEYS, env=new_node(first.url)).stderr == ""
    keys = second.ask("KEYS", "*").split()
    assert len(keys) == 2
    # This makes MOVED leave the host out.
    assert first.ask("CONFIG", "SET", "cluster-preferred-endpoint-type", "unknown-endpoint") == "OK"
    assert kiln.execute(TWO_KEYS, env=new_node(first.url) | NO_COMPILERS).stderr == ""

    second.ask("FLUSHALL")
    for key in keys:
        slot = ("CLUSTER", "SETSLOT", second.ask("CLUSTER", "KEYSLOT", key))
        assert first.ask(*slot, "IMPORTING", second.ask("CLUSTER", "MYID")) == "OK"
        assert second.ask(*slot, "MIGRATING", first.ask("CLUSTER", "MYID")) == "OK"
        assert second.ask("GET", key).startswith("ASK ")
    assert kiln.execute(TWO_KEYS, env=new_node(second.url)).stderr == ""
    assert sorted(first.ask("KEYS", "*").split()) == sorted(keys)
    assert kiln.execute(TWO_KEYS, env=new_node(first.url) | NO_COMPILERS).stderr == ""

    second.process.kill()
    second.process.wait()
    warning = only_warning(kiln, first.url)
    assert f"its node 127.0.0.1:{second.port}: Connection refused; kernels still run" in warning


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


@contextlib.contextmanager
def serving(behave):
    """The URL of a server that does this with each connection, and those that it has had."""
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
            yield f"redis://127.0.0.1:{listener.getsockname()[1]}", connections
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            server.join()


@pytest.mark.parametrize("behave", [stay_silent, drip, talk_nonsense, reset])
def test_a_slow_or_broken_server_is_asked_once(kiln, behave):
    with serving(behave) as (url, connections):
        assert only_warning(kiln, f"{url}?timeout_ms=500").endswith("going on without it")
    assert len(connections) == 1


@pytest.mark.parametrize("place", ["127.0.0.1:{port}", "?:{port}", "127.0.0.1:none", ""])
def test_a_redirection_that_leads_nowhere_costs_one_warning(kiln, place):
    def redirect(connection):
        connection.recv(4096)
        reply = f"-MOVED 1 {place}\r\n".format(port=connection.getsockname()[1])
        connection.sendall(reply.encode())
        stay_silent(connection)

    with serving(redirect) as (url, _):
        assert "it refused GET: MOVED 1" in only_warning(kiln, f"{url}?timeout_ms=30000")
