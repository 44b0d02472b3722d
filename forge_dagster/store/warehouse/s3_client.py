"""Makes the boto3 client for an S3 server, with the credentials that forge.yaml asks for.

By default these are the keys in the environment, and nothing but the S3 server is contacted. AWS's standard credential
chain may also ask STS and the metadata services of a container or machine, so a project has to choose it.
"""

import os
from functools import cache
from typing import Any

from forge_dagster.core.errors import InvalidError, OutageError, require_extra

#: How often a request is made before FORGE gives up.
MAX_ATTEMPTS = 3
_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
_CHECK_SETTINGS = "Check AWS_PROFILE, the other AWS_ variables and the files in ~/.aws."


class NoKeysError(InvalidError):
    """The environment lacks the keys. That is the machine's fault, so a dataset that fails for it is tried again."""

    systemic = True


def get_client(endpoint: str, region: str, credentials: str, url: str) -> Any:
    """A client whose credentials are valid now. `credentials` is `keys` or `chain`, and `url` is for messages."""
    if credentials == "keys":
        for name in _KEYS:
            if not os.environ.get(name):
                hint = "Set it in the environment. To use a profile or a role, set s3.credentials: chain in forge.yaml."
                raise NoKeysError(f"{url} needs keys, and {name} is not set.", hint=hint)
    variables = frozenset((name, os.environ[name]) for name in os.environ if name.startswith("AWS_"))
    client, session = _connect(endpoint, region, credentials, variables)
    _require_credentials(session)
    return client


@cache
def _connect(endpoint: str, region: str, credentials: str, variables: frozenset[tuple[str, str]]) -> tuple[Any, Any]:
    """A client and its session. They are made again when one of the AWS_ `variables` changes."""
    with require_extra("s3", "S3"):
        import boto3
        from botocore.config import Config
        from botocore.exceptions import BotoCoreError
        from botocore.session import Session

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
        core = Session()
        if credentials == "keys":
            # A profile may name a CA bundle or an addressing style. The keys do not need it, so it may be missing.
            if core.get_config_variable("profile") not in core.available_profiles:
                core = Session(session_vars={"profile": (None, None, None, None)})
            keys = (os.environ[name].strip() for name in _KEYS)
            core.set_credentials(*keys, os.environ.get("AWS_SESSION_TOKEN", "").strip() or None)
        session = boto3.Session(region_name=region, botocore_session=core)
        _require_credentials(session)
        return session.client("s3", endpoint_url=endpoint, config=config), session
    except (BotoCoreError, ValueError) as error:
        message = f"The client for the S3 server {endpoint} cannot be set up: {str(error).rstrip('.')}."
        raise OutageError(message, hint=f"Check s3 in forge.yaml. {_CHECK_SETTINGS}") from None


def _require_credentials(session: Any) -> None:
    """Fetch a role's credentials, or renew them, so that a failure to do so is not blamed on the S3 server."""
    try:
        found = session.get_credentials()
        if found is not None:
            found.get_frozen_credentials()
    # The chain's providers raise errors of many kinds. Their texts may quote a token or a program's output.
    except Exception as error:
        answer = getattr(error, "response", None)
        cause = answer["Error"].get("Code") if isinstance(answer, dict) else type(error).__name__
        message = f"The AWS credential chain could not provide credentials ({cause})."
        raise OutageError(message, hint=f"{_CHECK_SETTINGS} aws sts get-caller-identity tells more.") from None
    if found is None:
        hint = f"Give the machine or container a role, or name a profile. {_CHECK_SETTINGS}"
        raise OutageError("The AWS credential chain found no credentials.", hint=hint)
