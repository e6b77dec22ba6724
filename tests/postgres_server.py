"""A Postgres server on loopback, from the binaries that .ci/install/services.sh fetches."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg

from storage_fixtures import find_free_ports, wait_until
from support import TEST_CACHE

PROGRAMS = TEST_CACHE / "services/bin"


@contextmanager
def run_postgres(password, port=None, options=("-F",)):
    """Yield the URI of a new server, whose superuser is `nightscore`."""
    port = port or find_free_ports(1)[0]
    user = {"user": "nobody"} if os.geteuid() == 0 else {}  # Postgres does not run as root
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        Path(directory, "password").write_text(password)
        if user:
            shutil.chown(directory, "nobody")
        data = f"-D{directory}/data"
        login = ["-Unightscore", "-Ascram-sha-256", f"--pwfile={directory}/password"]
        initdb = [PROGRAMS / "initdb", data, "-N", "-EUTF8", *login]
        subprocess.run(initdb, cwd="/", check=True, capture_output=True, **user)
        command = [PROGRAMS / "postgres", data, f"-p{port}", "-h127.0.0.1", f"-k{directory}"]
        server = subprocess.Popen([*command, *options], cwd="/", stderr=subprocess.DEVNULL, **user)
        uri = f"postgresql://nightscore:{password}@127.0.0.1:{port}/postgres"
        try:
            wait_until(
                "Postgres", lambda: not psycopg.connect(uri).close(), 60, ignore=psycopg.Error
            )
            yield uri
        finally:
            server.send_signal(signal.SIGINT)  # a fast shutdown, which does not wait for clients
            server.wait()
