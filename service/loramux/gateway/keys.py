"""Making keys, and reading them from a header."""

import hashlib
import hmac
import secrets
from datetime import UTC, datetime

from loramux.gateway.types import IssuedKey
from loramux.store.records import Key


def issue_key(
    tenant_id: str, scopes: tuple[str, ...], name: str | None = None, expires_at: datetime | None = None
) -> IssuedKey:
    secret = f"lmx_{secrets.token_urlsafe(32)}"
    key_id, now = f"key_{secrets.token_hex(8)}", datetime.now(UTC)
    return IssuedKey(Key(key_id, tenant_id, scopes, now, hash_secret(secret), name, expires_at), secret)


def bearer_secret(authorization: str | None) -> str:
    """The key in an `Authorization` value, or "" if it has none."""
    scheme, _, secret = (authorization or "").strip().partition(" ")
    return secret.strip() if scheme.lower() == "bearer" else ""


def same_secret(given: str, known: str) -> bool:
    return hmac.compare_digest(hash_secret(given), hash_secret(known))


def hash_secret(secret: str) -> str:
    # A key is 256 random bits, so a slow or salted hash would add nothing.
    return hashlib.sha256(secret.encode(errors="surrogatepass")).hexdigest()
