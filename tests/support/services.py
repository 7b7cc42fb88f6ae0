"""Real PostgreSQL, S3 and Ray. None outlives the tests. All methods block."""

import contextlib
import importlib.util
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from submeter.runtime.machine import family

TOOLS = Path(__file__).parents[2] / ".tools" / "services" / "bin"


def require(there, what):
    if not there:
        stop = pytest.fail if os.environ.get("REQUIRE_SERVICES") == "1" else pytest.skip
        stop(f"This needs {what}. Run `make test-cluster`.")


def program(name, client):
    require(importlib.util.find_spec(client), "the `cluster` extra")
    require(found := shutil.which(name, path=os.pathsep.join([str(TOOLS), *os.get_exec_path()])), f"`{name}`")
    return found


def require_isolation():
    alone = {name for name, stats in psutil.net_if_stats().items() if stats.isup} == {"lo"}
    require(alone and os.environ.get("ISOLATED_NETWORK"), "a network namespace, which scripts/isolated.sh makes")


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def cut_power(processes):
    """All are frozen first, so that none can report another's end."""
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)


class Daemon:
    def __init__(self, command, log):
        self.log = log
        with log.open("w") as output:
            self.keeper = subprocess.Popen(
                [sys.executable, "-m", "submeter.runtime.keeper"],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
            )
        self.keeper.stdin.write(json.dumps([*map(str, command)]).encode() + b"\n")
        self.keeper.stdin.flush()

    def wait_until(self, check, passing=()):
        deadline = time.monotonic() + 120
        while self.keeper.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(passing):
                if check():
                    return
            time.sleep(0.05)
        pytest.fail(f"It did not start:\n{self.log.read_text()[-3000:]}")

    def processes(self):
        return family(self.keeper.pid)[1:] if self.keeper.poll() is None else []

    def kill(self):
        cut_power(self.processes())
        self.keeper.stdin.close()
        self.keeper.wait()


class Service:
    """A context manager. Its folder's path is short, as that of a Unix socket must be."""

    def __enter__(self):
        with contextlib.ExitStack() as self.stack:
            self.folder = Path(self.stack.enter_context(tempfile.TemporaryDirectory(prefix="sm")))
            self.open()
            self.stack = self.stack.pop_all()
        return self

    def __exit__(self, *_):
        self.stack.close()

    def export(self, environment):
        patch = self.stack.enter_context(pytest.MonkeyPatch.context())
        for name, value in environment.items():
            patch.setenv(name, value)


class Postgres(Service):
    """It listens on a Unix socket alone, so it needs no network namespace."""

    def open(self):
        self._user = ["unshare", "--map-user=1000", "--map-group=1000"] if os.geteuid() == 0 else []  # It refuses root.
        initdb = program("initdb", "psycopg")
        require(subprocess.run([*self._user, "true"]).returncode == 0, "user namespaces, or a user other than root")
        options = ["--no-sync", "--auth=trust", "--username=submeter", "--encoding=UTF8", "--locale=C"]
        subprocess.run([*self._user, initdb, *options, self.folder / "data"], check=True, stdout=subprocess.DEVNULL)
        self.stack.callback(self.stop)
        self.start()

    def start(self):
        import psycopg

        settings = ["listen_addresses=", f"unix_socket_directories={self.folder}", "fsync=off", "max_connections=200"]
        command = [*self._user, program("postgres", "psycopg"), "-D", self.folder / "data"]
        self._daemon = Daemon([*command, *(f"--{each}" for each in settings)], self.folder / "postgres.log")
        self._daemon.wait_until(lambda: self._execute("SELECT 1"), psycopg.OperationalError)

    def stop(self):
        """A fast shutdown, which breaks every connection."""
        for postmaster in self._daemon.processes()[:1]:
            postmaster.send_signal(signal.SIGINT)
            self._daemon.keeper.wait()
        self._daemon.kill()

    def fresh(self):
        """The URL of a new, empty database."""
        self._execute(f"CREATE DATABASE {(name := f'test_{secrets.token_hex(6)}')}")
        return self._url(name)

    def _url(self, name):
        return f"postgresql://submeter@/{name}?host={self.folder}"

    def _execute(self, statement):
        import psycopg

        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            return connection.execute(statement).statusmessage


class S3(Service):
    """seaweedfs. While it runs, this process's environment holds its endpoint and keys, for all S3 clients."""

    def open(self):
        weed = program("weed", "s3fs")
        require_isolation()
        import s3fs

        names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
        ports = dict(zip(names, free_ports(len(names)), strict=True))
        self.environment = {
            "AWS_ACCESS_KEY_ID": "submeter-tests",
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.export(self.environment)
        options = {"dir": self.folder, "ip": "127.0.0.1", "master.telemetry": "false", "master.peers": "none", **ports}
        options |= {"master.volumeSizeLimitMB": 256, "volume.max": 32, "volume.minFreeSpace": 0}
        options |= {"s3.port.iceberg": 0, "s3.localSocket": self.folder / "s3", "filer.localSocket": self.folder / "f"}
        for part in ("s3", "master", "volume", "filer"):  # No option moves these.
            self.stack.callback(Path(f"/tmp/seaweedfs-{part}-grpc-{ports[f'{part}.port.grpc']}.sock").unlink, True)
        command = [weed, "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
        self.stack.callback((daemon := Daemon(command, self.folder / "weed.log")).kill)
        daemon.wait_until(lambda: not socket.create_connection(("127.0.0.1", ports["s3.port"])).close(), OSError)
        self.files = s3fs.S3FileSystem(use_listings_cache=False)
        self.files.mkdir("submeter")

    def fresh(self):
        """The URL of a new, empty prefix."""
        return f"s3://submeter/{secrets.token_hex(6)}"


class Ray(Service):
    """A head with no CPUs, where gateways attach, and the nodes `a` and `b`. It exports its token, as `S3` does."""

    CPUS, MEMORY_GB = 2, 8
    """What each node claims to have."""

    def open(self):
        require(importlib.util.find_spec("ray"), "the `cluster` extra")
        require_isolation()
        self.environment = {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Or it swaps 127.0.0.1 for the machine's address.
        }
        self.export(self.environment)
        # Without this file the head asks the clouds' metadata services where it is, even with usage reporting off.
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")
        quick = {"enable_worker_prestart": 0, "prestart_worker_first_driver": 0, "health_check_initial_delay_ms": 0}
        quick |= {"health_check_period_ms": 300, "health_check_failure_threshold": 4, "worker_niceness": 0}
        own = {"HOME": str(self.folder), "RAY_TMPDIR": str(self.folder)}
        self._starter = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("ray_nodes.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | own | {f"RAY_{name}": str(value) for name, value in quick.items()},
            text=True,
        )
        self.stack.enter_context(self._starter)
        self.stack.callback(lambda: cut_power(family(self._starter.pid)))
        self._nodes = {}
        self._start("head", num_cpus=0, include_dashboard=False, no_monitor=True)
        self.add("a", "b")

    def add(self, *names):
        """Starts those of these nodes that do not run. Replicas give these names as their `machine`."""
        for name in sorted(set(names) - self._nodes.keys()):
            self._start(name, num_cpus=self.CPUS, memory=self.MEMORY_GB * 2**30)

    @contextlib.contextmanager
    def run_gpu_node(self, name, gpu_count, environment):
        """A node that declares GPUs to Ray. `environment` fakes them for its processes."""
        python_path = os.pathsep.join(filter(None, [environment["PYTHONPATH"], os.environ.get("PYTHONPATH")]))
        self._start(name, num_cpus=self.CPUS, num_gpus=gpu_count, env_vars=environment | {"PYTHONPATH": python_path})
        try:
            yield
        finally:
            self.kill(name)

    def processes(self, name):
        return [process for pid in self._nodes[name] for process in family(pid)]

    def kill(self, name):
        cut_power(self.processes(name))
        del self._nodes[name]

    def _start(self, name, **options):
        options |= {"node_name": name, "node_ip_address": "127.0.0.1", "object_store_memory": 80 * 2**20}
        print(json.dumps(options | {"include_log_monitor": False}), file=self._starter.stdin, flush=True)
        answer = json.loads(self._starter.stdout.readline() or pytest.fail("Ray did not start."))
        self.address, self._nodes[name] = answer["address"], answer["pids"]


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as service:
        yield service
