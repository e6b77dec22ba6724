"""SeaweedFS as an S3 server on loopback, with dummy keys."""

import json
import secrets
from contextlib import contextmanager

from pyarrow import fs

from storage_fixtures import find_free_ports, run_server, wait_until
from support import TEST_CACHE

_PORT_OPTIONS = [
    f"-{service}.port{suffix}"
    for service in ("master", "volume", "filer", "s3")
    for suffix in ("", ".grpc")
]


class S3Server:
    """Keeps its data in `directory` across restarts. Clients need `environment` to reach it."""

    def __init__(self, directory):
        self._directory = directory
        self._ports = dict(zip(_PORT_OPTIONS, find_free_ports(len(_PORT_OPTIONS)), strict=True))
        self.secret_key = secrets.token_hex(20)
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._ports['-s3.port']}",
            "AWS_ALLOW_HTTP": "true",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": self.secret_key,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.filesystem = fs.S3FileSystem(
            access_key="dummy",
            secret_key=self.secret_key,
            region="us-east-1",
            endpoint_override=self.environment["AWS_ENDPOINT_URL"],
            allow_bucket_creation=True,
        )

    @contextmanager
    def run(self):
        """Yield the server's process when the bucket `lake` accepts writes."""
        weed = TEST_CACHE / "s3/bin/weed"
        assert weed.exists(), "Run .ci/install/storage.sh first."
        self._directory.mkdir(exist_ok=True)
        keys = [{"accessKey": "dummy", "secretKey": self.secret_key}]
        user = {"name": "test", "credentials": keys, "actions": ["Admin", "Read", "List", "Write"]}
        (self._directory / "users.json").write_text(json.dumps({"identities": [user]}))
        command = [weed, "server", "-s3", "-dir=.", "-s3.config=users.json", "-ip=127.0.0.1"]
        command += ["-master.telemetry=false", "-s3.port.iceberg=0", "-volume.max=100"]
        command += [f"{option}={port}" for option, port in self._ports.items()]
        with run_server(command, self._ports["-s3.port"], self._directory / "log") as process:
            wait_until("S3", self._write_probe_file)
            yield process

    def _write_probe_file(self):
        self.filesystem.create_dir("lake")
        with self.filesystem.open_output_stream("lake/ready") as stream:
            stream.write(bytes(100_000))
        return True
