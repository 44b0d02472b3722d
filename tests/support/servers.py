"""Database servers and SeaweedFS on loopback, from the folder that FORGE_TEST_SERVERS names, or the PATH."""

import json
import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path

HOST, REGION = "127.0.0.1", "us-east-1"


def program(name):
    # Debian puts PgBouncer and MariaDB into /usr/sbin, which only root has on the PATH.
    folders = [os.environ.get("FORGE_TEST_SERVERS"), os.environ["PATH"], "/usr/sbin"]
    found = shutil.which(name, path=os.pathsep.join(filter(None, folders)))
    way_out = "Install your system's package." if name.startswith(("pgbouncer", "mariadb")) else "Run make test-shared."
    assert found, f"{name} is not installed. {way_out}"
    return os.path.realpath(found)


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


class Server:
    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="forge-server-"))
        self.secret = secrets.token_hex(12)
        self.user = {}

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def start(self):
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(self.command, cwd=self.folder, stdout=log, stderr=log, **self.user)
        deadline = time.monotonic() + 120
        while True:
            with suppress(Exception):
                return self.answer()
            assert self.process.poll() is None, (self.folder / "log").read_text()[-2000:]
            assert time.monotonic() < deadline, self.answer()
            time.sleep(0.2)

    def stop(self):
        """Without a chance to finish anything."""
        self.process.send_signal(self.end)
        self.process.wait()


class Postgres(Server):
    end = signal.SIGQUIT

    def __init__(self):
        super().__init__()
        [self.port] = free_ports(1)
        (self.folder / "password").write_text(self.secret)
        if os.geteuid() == 0:
            # PostgreSQL refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            self.user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
        made = ["-D", "data", "-U", "forge", "--pwfile", "password", "-A", "scram-sha-256", "-E", "UTF8", "--no-sync"]
        subprocess.run([program("initdb"), *made], cwd=self.folder, check=True, stdout=subprocess.DEVNULL, **self.user)
        self.command = [program("postgres"), "-D", "data", "-h", HOST, "-p", str(self.port), "-k", "", "-F"]

    def url(self, database="postgres"):
        return f"postgresql://forge@{HOST}:{self.port}/{database}"

    def run(self, statement, database="postgres"):
        import psycopg

        with psycopg.connect(self.url(database), password=self.secret, autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def answer(self):
        return self.run("SELECT 1")


class PgBouncer(Server):
    """A pooler in front of every database of a PostgreSQL server, with default settings apart from these."""

    end = signal.SIGKILL

    def __init__(self, postgres, **settings):
        super().__init__()
        [self.port] = free_ports(1)
        self.secret, self.user = postgres.secret, postgres.user
        own = {"listen_addr": HOST, "listen_port": self.port, "unix_socket_dir": "", "auth_file": "users"}
        lines = [f"{name} = {value}" for name, value in {**own, "auth_type": "scram-sha-256", **settings}.items()]
        (self.folder / "users").write_text(f'"forge" "{self.secret}"\n')
        (self.folder / "pgbouncer.ini").write_text(
            "\n".join(["[databases]", f"* = host={HOST} port={postgres.port}", "[pgbouncer]", *lines, ""])
        )
        if self.user:
            os.chown(self.folder, self.user["user"], self.user["group"])
        self.command = [program("pgbouncer"), "pgbouncer.ini"]

    url, run, answer = Postgres.url, Postgres.run, Postgres.answer


class MySql(Server):
    """With the database `erp`, and a time zone other than UTC."""

    end = signal.SIGKILL
    scheme = "mysql"

    def __init__(self):
        super().__init__()
        [self.port] = free_ports(1)
        (self.folder / "start.sql").write_text(
            f"CREATE USER IF NOT EXISTS forge@'{HOST}' IDENTIFIED BY '{self.secret}';\n"
            f"GRANT ALL ON *.* TO forge@'{HOST}';\nCREATE DATABASE IF NOT EXISTS erp;\n"
        )
        user = pwd.getpwuid(os.geteuid()).pw_name
        common = ["--no-defaults", f"--datadir={self.folder}/data", f"--user={user}"]
        subprocess.run(self.installer(common), check=True, capture_output=True)
        listening = [f"--bind-address={HOST}", f"--port={self.port}", f"--socket={self.folder}/socket"]
        settings = [f"--init-file={self.folder}/start.sql", "--default-time-zone=+05:30", "--skip-name-resolve"]
        self.command = self.server([*common, *listening, *settings])

    def installer(self, options):
        return [program("mysqld"), *options, "--initialize-insecure"]

    def server(self, options):
        return [program("mysqld"), *options, "--mysqlx=OFF"]

    def url(self):
        return f"{self.scheme}://forge@{HOST}:{self.port}/erp"

    def run(self, script):
        import pymysql

        login = {"host": HOST, "port": self.port, "user": "forge", "password": self.secret, "database": "erp"}
        with pymysql.connect(**login, autocommit=True) as connection, connection.cursor() as cursor:
            for statement in filter(str.strip, script.split(";")):
                cursor.execute(statement)
            return cursor.fetchall()

    answer = Postgres.answer


class MariaDb(MySql):
    scheme = "mariadb"

    def installer(self, options):
        return [program("mariadb-install-db"), *options, "--skip-test-db"]

    def server(self, options):
        return [program("mariadbd"), *options]


class Seaweed(Server):
    """S3 with the bucket `lake`, and a REST catalog."""

    end = signal.SIGKILL

    def __init__(self):
        super().__init__()
        names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
        self.ports = dict(zip([*names, "s3.port.iceberg"], free_ports(9), strict=True))
        self.endpoint, self.rest = (f"http://{HOST}:{self.ports[name]}" for name in ("s3.port", "s3.port.iceberg"))
        keys = [{"accessKey": "forge", "secretKey": self.secret}]
        identity = {"name": "forge", "credentials": keys, "actions": ["Admin", "Read", "Write", "List", "Tagging"]}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        self.command = [
            *(program("weed"), "server", "-dir=.", f"-ip={HOST}", f"-ip.bind={HOST}", "-s3", "-s3.config=s3.json"),
            *("-master.telemetry=false", "-master.peers=none", "-volume.max=200", "-master.volumeSizeLimitMB=200"),
            *(f"-{part}.localSocket={self.folder}/{part}.sock" for part in ("filer", "s3")),
            *(f"-{name}={port}" for name, port in self.ports.items()),
        ]

    @cached_property
    def client(self):
        import boto3

        return boto3.Session("forge", self.secret, region_name=REGION).client("s3", endpoint_url=self.endpoint)

    def answer(self):
        socket.create_connection((HOST, self.ports["s3.port"])).close()
        if not self.client.list_buckets()["Buckets"]:
            self.client.create_bucket(Bucket="lake")
        self.client.put_object(Bucket="lake", Key="ready", Body=b"ready" * 1000)
        self.client.get_object(Bucket="lake", Key="ready")["Body"].read()

    def keys(self, prefix):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket="lake", Prefix=prefix)
        return [each["Key"] for page in pages for each in page.get("Contents", ())]

    def add_table_bucket(self, name):
        master = f"-master={HOST}:{self.ports['master.port']}.{self.ports['master.port.grpc']}"
        command = f"s3tables.bucket -create -name {name} -account 000000000000"
        subprocess.run([program("weed"), "shell", master], input=command, text=True, check=True, capture_output=True)
