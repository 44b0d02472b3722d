"""`forge token`: makes, lists and revokes the tokens with which applications use the HTTP API."""

import hashlib
import re
import secrets
from datetime import datetime

from forge_dagster.build.workspace import Workspace
from forge_dagster.config.spec import parse_duration
from forge_dagster.core.errors import ErrorCode, InvalidError
from forge_dagster.core.table_names import find_name
from forge_dagster.core.wording import suggest
from forge_dagster.services.access.role import find_role
from forge_dagster.services.point_in_time import to_utc
from forge_dagster.store.records import Token, now

#: It lets scanners for leaked secrets recognise a token.
_PREFIX = "forge_"
_EXPIRY_HINT = "Write it as in 90d or 2099-01-31."
_NAME = re.compile(r"\w[\w.@-]{0,99}")


def digest_of(secret: str) -> str:
    """Return what is stored of a secret. It is random and long, so a fast hash is safe."""
    return hashlib.sha256(secret.encode()).hexdigest()


def create_token(workspace: Workspace, name: str, role: str, expires: str | None) -> tuple[Token, str]:
    """Record a new token, and return it with its secret. `expires` is a time, or a duration from now."""
    if not _NAME.fullmatch(name):
        raise InvalidError(f'"{name}" cannot be a token\'s name.', hint="Use up to 100 letters, digits and _ . @ -")
    role = find_role(workspace.access_rules(workspace.store.ledger.head()), role).name
    tokens = workspace.store.tokens.all()
    if find_name(name, (token.name for token in tokens if token.status == "active")):
        hint = f"Choose another name, or run forge token revoke {name}."
        raise InvalidError(f'There is a token "{name}" already.', hint=hint, code=ErrorCode.DUPLICATE_NAME)
    secret = _PREFIX + secrets.token_urlsafe(32)
    token = Token(len(tokens) + 1, name, role, digest_of(secret), workspace.user_name, now(), _expiry(expires))
    workspace.store.tokens.add(token)
    return token, secret


def _expiry(given: str | None) -> datetime | None:
    if given is None:
        return None
    moment = now()
    try:
        expiry = to_utc(given) or moment + parse_duration(given)
    except (ValueError, OverflowError):
        raise InvalidError(f'"{given}" is neither a time nor a duration.', hint=_EXPIRY_HINT) from None
    if expiry <= moment:
        raise InvalidError(f"{given} is not in the future.", hint=_EXPIRY_HINT)
    return expiry


def revoke_token(workspace: Workspace, name: str) -> Token:
    """Revoke the active token with this name. A running server refuses it from its next request on."""
    active = {token.name: token for token in workspace.store.tokens.all() if token.status == "active"}
    if (found := find_name(name, active)) is None:
        hint = suggest(name, active) or "forge token list shows them all."
        raise InvalidError(f'There is no active token "{name}".', hint=hint, code=ErrorCode.UNKNOWN_NAME)
    workspace.store.tokens.revoke(active[found], now())
    return active[found]
