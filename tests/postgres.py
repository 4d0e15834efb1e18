"""A PostgreSQL server of one's own, in a temporary folder and on loopback."""

import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import psycopg

from tests.waiting import eventually


def find_binaries():
    folders = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), reverse=True)
    found = shutil.which("initdb") or next(iter(folders), None)
    return None if found is None else Path(found).resolve().parent


def free_port():
    """It stays bound, so that no other test's socket is given it. A server can still listen."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
        holder.detach()
        return port


class Postgres:
    PASSWORD = "hunter2-secret"

    def __init__(self, durable=False):
        self.port, self._binaries, self._databases = free_port(), find_binaries(), 0
        self._folder = Path(tempfile.mkdtemp(prefix="tasc-postgres-"))
        self._user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
        (self._folder / "password").write_text(self.PASSWORD)
        if self._user:
            shutil.chown(self._folder, self._user)
        self._run("initdb", "-NU", "tasc", "-EUTF8", "--no-locale", "-Amd5", "--pwfile=password")
        with (self._folder / "data/postgresql.conf").open("a") as settings:
            settings.write(f"port = {self.port}\nlisten_addresses = '127.0.0.1'\n")
            settings.write(f"unix_socket_directories = ''\nfsync = {durable}\n")

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._folder)

    def start(self):
        self._run("pg_ctl", "start", "--wait", "--log=log")

    def stop(self):
        """As a crash would."""
        self._run("pg_ctl", "stop", "--wait", "--mode=immediate")

    def url(self, database="postgres"):
        return f"postgresql://tasc:{self.PASSWORD}@127.0.0.1:{self.port}/{database}"

    def new_database(self, options=""):
        """The URL of an empty database."""
        self._databases += 1
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE d{self._databases} {options}")
        return self.url(f"d{self._databases}")

    def _run(self, program, *arguments):
        command = [self._binaries / program, *arguments, "-D", "data"]
        subprocess.run(
            command, cwd=self._folder, user=self._user, check=True, stdout=subprocess.DEVNULL
        )


class PgBouncer:
    """In transaction mode, before an empty database."""

    PROGRAM = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")

    def __init__(self, postgres):
        self.direct_url, self._port = postgres.new_database(), free_port()
        self.url = self.direct_url.replace(f":{postgres.port}/", f":{self._port}/")
        self._folder = Path(tempfile.mkdtemp(prefix="tasc-pgbouncer-"))
        self._folder.chmod(0o755)
        (self._folder / "users").write_text(f'"tasc" "{postgres.PASSWORD}"\n')
        (self._folder / "ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={postgres.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self._port}\n"
            "unix_socket_dir =\nauth_type = md5\nauth_file = users\npool_mode = transaction\n"
            "default_pool_size = 3\nserver_round_robin = 1\n"
        )

    def __enter__(self):
        user = "nobody" if os.geteuid() == 0 else None
        self._process = subprocess.Popen([self.PROGRAM, "-q", "ini"], cwd=self._folder, user=user)
        eventually(self._is_listening)
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self._folder)

    def _is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._port)) == 0
