"""A real PostgreSQL and a real S3 store on loopback, which tests can stop and start again."""

import glob
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import tempfile
import uuid
from pathlib import Path

import pytest

from tests.support.server import free_port, wait_for


def find(program, library, more_places=()):
    path = shutil.which(program, path=os.pathsep.join([os.environ["PATH"], *more_places]))
    if path is None or importlib.util.find_spec(library) is None:
        required = os.environ.get("LORAMUX_REQUIRE_SERVICES") == "1"
        (pytest.fail if required else pytest.skip)(f"needs the program {program} and the library {library}")
    return Path(path).resolve()


class Service:
    stop_signal = signal.SIGKILL

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="loramux-service-"))
        self.port = free_port()
        self.process = None

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def stop(self):
        if self.process is not None:
            self.process.send_signal(self.stop_signal)
            self.process.wait(60)

    def _run(self, command, is_up, **options):
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log, **options)
        wait_for(lambda: self.process.poll() is not None or is_up(), 120, type(self).__name__)
        assert self.process.poll() is None, (self.folder / "log").read_text()[-3000:]


class Postgres(Service):
    stop_signal = signal.SIGQUIT  # its "immediate" shutdown, which is a crash

    def __init__(self):
        self._programs = find("initdb", "psycopg", sorted(glob.glob("/usr/lib/postgresql/*/bin"))).parent
        super().__init__()
        self._user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
        if self._user:
            shutil.chown(self.folder, self._user)
        initdb = [
            self._programs / "initdb",
            "-D",
            "data",
            "-U",
            "loramux",
            "-A",
            "trust",
            "-E",
            "UTF8",
            "--no-sync",
        ]
        subprocess.run(initdb, cwd=self.folder, user=self._user, check=True, capture_output=True)

    def start(self):
        probe = [
            self._programs / "pg_isready",
            "-q",
            "-h",
            "127.0.0.1",
            "-p",
            str(self.port),
            "-U",
            "loramux",
        ]
        command = [
            self._programs / "postgres",
            "-D",
            "data",
            "-h",
            "127.0.0.1",
            "-p",
            str(self.port),
            "-k",
            "",
        ]
        self._run(command, lambda: subprocess.run(probe).returncode == 0, user=self._user)

    def new_database(self):
        import psycopg

        name, server = f"test_{uuid.uuid4().hex}", f"postgresql://loramux@127.0.0.1:{self.port}"
        with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{server}/{name}"


class S3(Service):
    def __init__(self):
        self._weed = find("weed", "boto3")
        super().__init__()
        self.endpoint = f"http://127.0.0.1:{self.port}"
        # With these, boto3 looks nowhere else for anything.
        self.variables = {
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test-secret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "127.0.0.1",
        }
        keys = {"accessKey": "test", "secretKey": "test-secret"}
        identity = {"name": "test", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        ports = ["master.port", "volume.port", "filer.port"]
        self._flags = {
            **{name: free_port() for name in [*ports, *(f"{name}.grpc" for name in [*ports, "s3.port"])]},
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "dir": self.folder,
            "s3": "true",
            "s3.port": self.port,
            "s3.config": self.folder / "s3.json",
            "s3.iam": "false",
            "s3.port.iceberg": 0,
            **{f"{part}.localSocket": self.folder / f"{part}.sock" for part in ("filer", "s3")},
            "master.volumeSizeLimitMB": 64,
            "volume.max": 64,
            "volume.minFreeSpace": "0",
            "master.raftHashicorp": "true",
            "master.electionTimeout": "1s",
        }

    def start(self):
        import boto3
        from botocore.config import Config
        from botocore.exceptions import BotoCoreError, ClientError

        settings = Config(connect_timeout=1, read_timeout=5, retries={"total_max_attempts": 1}, proxies={})
        session = boto3.Session("test", "test-secret", region_name="us-east-1")
        client = session.client("s3", endpoint_url=self.endpoint, config=settings)

        def stores():
            try:
                if not client.list_buckets()["Buckets"]:
                    client.create_bucket(Bucket="adapters")
                return client.put_object(Bucket="adapters", Key="probe", Body=bytes(100_000))
            except (BotoCoreError, ClientError):
                return False

        self._run(
            [self._weed, "server", *(f"-{name}={value}" for name, value in self._flags.items())], stores
        )

    def new_prefix(self):
        return f"s3://adapters/{uuid.uuid4().hex}"
