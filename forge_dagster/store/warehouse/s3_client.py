"""Makes the boto3 client for an S3 server, with the credentials that forge.yaml asks for.

By default these are the keys in the environment, and nothing but the S3 server is contacted. AWS's standard credential
chain may also ask STS and the metadata services of a container or machine, so a project has to choose it.
"""

import os
from functools import cache
from typing import Any

from forge_dagster.core.errors import ErrorCode, InvalidError, OutageError, require_extra

#: How often FORGE fetches a body that breaks off. botocore retries a failed request as often.
MAX_ATTEMPTS = 3
_KEY_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
_CHECK_SETTINGS = "Check AWS_PROFILE, the other AWS_ variables and the files in ~/.aws."


class NoKeysError(InvalidError):
    """The environment lacks the S3 keys. That is the machine's fault, so a dataset that fails for it is tried again."""

    default_code = ErrorCode.UNAVAILABLE
    systemic = True


def get_client(endpoint: str, region: str, credentials: str, url: str) -> Any:
    """Return a boto3 client whose credentials are valid now.

    Args:
        credentials: `keys` or `chain`, as in forge.yaml.
        url: What the client is needed for. It is only used in messages.
    """
    if credentials == "keys":
        for name in _KEY_VARIABLES:
            if not os.environ.get(name):
                hint = "Set it in the environment. To use a profile or a role, set s3.credentials: chain in forge.yaml."
                raise NoKeysError(f"{url} needs keys, and {name} is not set.", hint=hint)
    aws_variables = frozenset((name, os.environ[name]) for name in os.environ if name.startswith("AWS_"))
    client, session = _connect(endpoint, region, credentials, aws_variables)
    _require_credentials(session)
    return client


def error_code(error: BaseException | None) -> str | None:
    """Return the code in a server's error reply, such as `AccessDenied`, or None if the error holds no reply.

    Messages show this code and never the reply's text, which may repeat the request with its token.
    """
    response = getattr(error, "response", None)
    return response["Error"].get("Code") if isinstance(response, dict) else None


@cache
def _connect(
    endpoint: str, region: str, credentials: str, aws_variables: frozenset[tuple[str, str]]
) -> tuple[Any, Any]:
    """Make a client and its session. `aws_variables` is part of the cache key, so a change to one takes effect."""
    with require_extra("s3", "S3"):
        import boto3
        from botocore.config import Config
        from botocore.exceptions import BotoCoreError

    config = Config(
        connect_timeout=10,
        retries={"mode": "standard", "max_attempts": MAX_ATTEMPTS},
        max_pool_connections=32,
        # AWS_DEFAULTS_MODE=auto would ask the machine's metadata service for its region.
        defaults_mode="legacy",
        # Not every server knows the checksums that came after MD5. The ledger holds its own.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    try:
        botocore_session = _session_with_keys() if credentials == "keys" else None
        session = boto3.Session(region_name=region, botocore_session=botocore_session)
        _require_credentials(session)
        return session.client("s3", endpoint_url=endpoint, config=config), session
    except (BotoCoreError, ValueError) as error:
        message = f"The client for the S3 server {endpoint} cannot be set up: {str(error).rstrip('.')}."
        raise OutageError(message, hint=f"Check s3 in forge.yaml. {_CHECK_SETTINGS}") from None


def _session_with_keys() -> Any:
    """Make a botocore session that uses the keys in the environment, and never searches for other credentials."""
    from botocore.session import Session

    session = Session()
    # A profile may name a CA bundle or an addressing style. The keys do not need it, so it may be missing.
    if session.get_config_variable("profile") not in session.available_profiles:
        session = Session(session_vars={"profile": (None, None, None, None)})
    access_key, secret_key = (os.environ[name].strip() for name in _KEY_VARIABLES)
    session.set_credentials(access_key, secret_key, os.environ.get("AWS_SESSION_TOKEN", "").strip() or None)
    return session


def _require_credentials(session: Any) -> None:
    """Fetch a role's credentials, or renew them, so that a failure to do so is not blamed on the S3 server."""
    try:
        credentials = session.get_credentials()
        if credentials is not None:
            credentials.get_frozen_credentials()
    # The chain's providers raise errors of many kinds. Their texts may quote a token or a program's output.
    except Exception as error:
        cause = error_code(error) or type(error).__name__
        message = f"The AWS credential chain could not provide credentials ({cause})."
        raise OutageError(message, hint=f"{_CHECK_SETTINGS} aws sts get-caller-identity tells more.") from None
    if credentials is None:
        hint = f"Give the machine or container a role, or name a profile. {_CHECK_SETTINGS}"
        raise OutageError("The AWS credential chain found no credentials.", hint=hint)
