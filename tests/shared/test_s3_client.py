"""Credentials and broken transfers, against stand-ins on loopback for S3, STS and the metadata services."""

import os
import re
from datetime import UTC, datetime, timedelta

import pytest
from projects import Scratch
from stand_in import Reply, StandIn

from forge_dagster import ForgeError
from forge_dagster.store.warehouse.s3 import S3
from forge_dagster.store.warehouse.s3_client import MAX_ATTEMPTS

pytestmark = pytest.mark.shared

CONTENT = b"n\n1\n2\n3\n"
OBJECT = {"ETag": '"1"', "Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}
LISTING = f"""<ListBucketResult><Contents><Key>s.csv</Key><Size>{len(CONTENT)}</Size><ETag>"1"</ETag>
    <LastModified>2024-01-01T00:00:00Z</LastModified></Contents></ListBucketResult>""".encode()
KEYS = {"AWS_ACCESS_KEY_ID": "FROMENV", "AWS_SECRET_ACCESS_KEY": "hush"}


class Cloud:
    """One server that plays all parts. `faults` holds changes to the next replies to GET from the bucket."""

    def __init__(self):
        self.faults, self.lifetime, self.issued = [], timedelta(hours=1), 0

    def __call__(self, request):
        if request.path.startswith("/lake"):
            reply = Reply(LISTING if "list-type" in request.path else CONTENT, headers=OBJECT)
            changes = self.faults.pop(0) if self.faults and request.method == "GET" else {}
            return Reply(**{**vars(reply), **changes})
        if request.path.endswith(("/api/token", "/security-credentials/")):
            return Reply(b"role")
        self.issued += 1
        expiry = f"{datetime.now(UTC) + self.lifetime:%Y-%m-%dT%H:%M:%SZ}"
        keys = {"AccessKeyId": f"ROLE{self.issued}", "SecretAccessKey": "hush", "Expiration": expiry}
        if request.method != "POST":
            return Reply({**keys, "Token": "hush", "Code": "Success"})
        if b"WebIdentityToken=valid" not in request.body:
            error = b"<ErrorResponse><Error><Code>AccessDenied</Code><Message>hush</Message></Error></ErrorResponse>"
            return Reply(error, 403)
        fields = "".join(f"<{name}>{value}</{name}>" for name, value in {**keys, "SessionToken": "hush"}.items())
        result = "AssumeRoleWithWebIdentityResult"
        return Reply(f"<Response><{result}><Credentials>{fields}</Credentials></{result}></Response>".encode())


@pytest.fixture
def cloud(monkeypatch, tmp_path):
    """Every address that botocore might use leads to the stand-in, and its files are in the test's folder."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    with StandIn(Cloud()) as server:
        server.set = lambda **variables: [monkeypatch.setenv(name, str(value)) for name, value in variables.items()]
        server.set(AWS_EC2_METADATA_DISABLED="true", AWS_EC2_METADATA_SERVICE_ENDPOINT=server.url)
        server.set(AWS_ENDPOINT_URL=server.url, AWS_ENDPOINT_URL_STS=server.url, BOTO_CONFIG=tmp_path / "boto")
        server.set(AWS_CONFIG_FILE=tmp_path / "config", AWS_SHARED_CREDENTIALS_FILE=tmp_path / "credentials")
        yield server


def project(cloud, tmp_path, settings=""):
    s3 = f"s3: {{endpoint: '{cloud.url}', region: eu-west-1{settings}}}"
    return Scratch(tmp_path / "p").write({"forge.yaml": f"name: t\n{s3}\nsources: {{s: {{path: 's3://lake/s.csv'}}}}"})


def keys_used(cloud):
    signed = (each.headers["Authorization"] for each in cloud.requests if each.path.startswith("/lake"))
    return list(dict.fromkeys(re.search(r"Credential=(\w+)", each)[1] for each in signed))


def read(cloud, credentials="keys"):
    s3 = S3(cloud.url, "eu-west-1", credentials)
    return s3.open(s3.require("s3://lake/s.csv")).read()


@pytest.mark.parametrize("fault", [{"cut_at": 3}, {"cut_at": 3, "headers": {"Content-Length": None}}], ids=str)
def test_a_body_that_breaks_off_is_fetched_again(cloud, fault):
    cloud.set(**KEYS)
    cloud.answer.faults = [fault] * (MAX_ATTEMPTS - 1)
    assert read(cloud) == CONTENT
    cloud.answer.faults = [fault] * MAX_ATTEMPTS
    with pytest.raises(ForgeError, match=r"sent s3://lake/s\.csv incompletely"):
        read(cloud)


def test_a_listing_that_breaks_off_is_fetched_again(cloud):
    cloud.set(**KEYS)
    cloud.answer.faults = [{"cut_at": 30}]
    assert [each.url for each in S3(cloud.url, "eu-west-1").list_objects("s3://lake/")] == ["s3://lake/s.csv"]


@pytest.mark.parametrize("variable", ["AWS_PROFILE", "AWS_DEFAULT_PROFILE"])
def test_keys_need_no_profile_and_no_other_server(cloud, tmp_path, variable):
    cloud.set(**KEYS, **{variable: "gone"}, AWS_DEFAULTS_MODE="auto", AWS_EC2_METADATA_DISABLED="false")
    assert project(cloud, tmp_path).build()["s"].rows == 3
    assert (keys_used(cloud), [each for each in cloud.requests if not each.path.startswith("/lake")]) == (
        ["FROMENV"],
        [],
    )


def test_no_role_is_looked_for_unless_the_project_asks_for_it(cloud, tmp_path):
    cloud.set(AWS_CONTAINER_CREDENTIALS_FULL_URI=f"{cloud.url}/container", AWS_EC2_METADATA_DISABLED="false")
    with pytest.raises(ForgeError, match=r"AWS_ACCESS_KEY_ID is not set.*s3\.credentials: chain"):
        project(cloud, tmp_path).build()
    assert cloud.requests == []


@pytest.mark.parametrize("source", ["environment", "profile", "container", "machine", "web identity"])
def test_the_chain_finds_credentials(cloud, tmp_path, source):
    (tmp_path / "credentials").write_text("[etl]\naws_access_key_id = FROMFILE\naws_secret_access_key = hush\n")
    (tmp_path / "token").write_text("valid")
    identity = {"AWS_ROLE_ARN": "arn:aws:iam::123456789012:role/etl", "AWS_WEB_IDENTITY_TOKEN_FILE": tmp_path / "token"}
    variables, key = {
        "environment": (KEYS, "FROMENV"),
        "profile": ({"AWS_PROFILE": "etl"}, "FROMFILE"),
        "container": ({"AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{cloud.url}/container"}, "ROLE1"),
        "machine": ({"AWS_EC2_METADATA_DISABLED": "false"}, "ROLE1"),
        "web identity": (identity, "ROLE1"),
    }[source]
    cloud.set(**variables)
    assert project(cloud, tmp_path, ", credentials: chain").build()["s"].rows == 3
    assert keys_used(cloud) == [key]


def test_credentials_are_renewed_before_they_expire(cloud):
    cloud.set(AWS_CONTAINER_CREDENTIALS_FULL_URI=f"{cloud.url}/container")
    cloud.answer.lifetime = timedelta(minutes=5)
    assert read(cloud, "chain") == CONTENT
    assert len(keys_used(cloud)) == 2


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({}, "found no credentials"),
        ({"AWS_PROFILE": "gone"}, r"profile \(gone\) could not be found.*Check AWS_PROFILE"),
        ({"AWS_CONFIG_FILE": "{}/token"}, "Unable to parse config file"),
        ({"AWS_ROLE_ARN": "arn:aws:iam::123456789012:role/etl", "AWS_WEB_IDENTITY_TOKEN_FILE": "{}/token"}, "Denied"),
        ({"AWS_ROLE_ARN": "arn:aws:iam::123456789012:role/etl", "AWS_WEB_IDENTITY_TOKEN_FILE": "{}/no"}, "NotFound"),
    ],
)
def test_a_chain_that_fails_says_why(cloud, tmp_path, variables, message):
    (tmp_path / "token").write_text("stale")
    cloud.set(**{name: value.format(tmp_path) for name, value in variables.items()})
    with pytest.raises(ForgeError, match=message) as raised:
        project(cloud, tmp_path, ", credentials: chain").build()
    assert "hush" not in str(raised.value)
