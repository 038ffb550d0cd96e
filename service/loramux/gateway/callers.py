"""Keys, and who they belong to."""

import hashlib
import hmac
import secrets
from datetime import UTC, datetime

from pydantic import SecretStr

from loramux.errors import Unauthenticated, Unavailable
from loramux.gateway.directory import Directory
from loramux.gateway.types import TENANT_SCOPES, Caller, IssuedKey
from loramux.store.records import DEFAULT_TENANT, Key

_ADMIN = Caller(None, ("admin",), "admin")


def issue_key(tenant_id: str, scopes: tuple[str, ...]) -> IssuedKey:
    secret = f"lmx_{secrets.token_urlsafe(32)}"
    key = Key(f"key_{secrets.token_hex(8)}", tenant_id, scopes, datetime.now(UTC), _hash(secret))
    return IssuedKey(key, secret)


def bearer_secret(authorization: str | None) -> str:
    """The key in an `Authorization` value, or "" if it has none."""
    scheme, _, secret = (authorization or "").strip().partition(" ")
    return secret.strip() if scheme.lower() == "bearer" else ""


def same_secret(given: str, known: str) -> bool:
    return hmac.compare_digest(_hash(given), _hash(known))


def _hash(secret: str) -> str:
    # A key is 256 random bits, so a slow or salted hash would add nothing.
    return hashlib.sha256(secret.encode(errors="surrogatepass")).hexdigest()


class Authenticator:
    def __init__(self, admin_key: SecretStr | None, directory: Directory) -> None:
        self._admin_hash = _hash(admin_key.get_secret_value()) if admin_key else None
        self._directory = directory

    def identify(self, authorization: str | None) -> Caller:
        self._directory.check_fresh()
        if self._admin_hash is None:
            tenant = self._directory.tenants_by_name.get(DEFAULT_TENANT)
            if tenant is None:
                raise Unavailable(
                    f"Tenant `{DEFAULT_TENANT}` was deleted. Restart the server to make it again."
                )
            return Caller(tenant, TENANT_SCOPES, "anonymous")

        secret = bearer_secret(authorization)
        if not secret:
            raise Unauthenticated("A key is needed. Send it as `Authorization: Bearer KEY`.")
        digest = _hash(secret)
        key = self._directory.keys.get(digest)
        if key is not None:
            return Caller(self._directory.tenants[key.tenant_id], key.scopes, key.id)
        if hmac.compare_digest(digest, self._admin_hash):
            return _ADMIN
        raise Unauthenticated("The key is not known. It may have been deleted.")
