"""This module checks the API keys that requests carry as bearer tokens."""

import hashlib
import hmac
from collections.abc import Iterable

from pydantic import SecretStr

from .refusals import RefusalWithHeader

OPEN_PATHS = frozenset(
    {"/", "/docs", "/openapi.json", "/health", "/health/live", "/health/ready", "/v2/health/live", "/v2/health/ready"}
)
OPEN_PREFIX = "/assets/"


class ApiKeys:
    def __init__(self, keys: Iterable[SecretStr]) -> None:
        # Digests are all of one length, so comparing them does not even reveal a key's length.
        self._digests = [hashlib.sha256(key.get_secret_value().encode()).digest() for key in keys]

    def check(self, path: str, authorization: bytes) -> bytes:
        """Refuse a request without a valid key. Return the key's digest, which is empty where none is needed."""
        if not self._digests or path in OPEN_PATHS or path.startswith(OPEN_PREFIX):
            return b""
        scheme, _, token = authorization.partition(b" ")
        digest = hashlib.sha256(token.strip()).digest()
        matches = sum(hmac.compare_digest(digest, known) for known in self._digests)
        bearer = scheme.lower() == b"bearer"
        if not (bearer and matches):
            message = "the API key is wrong" if bearer else "send an API key, as 'Authorization: Bearer KEY'"
            raise RefusalWithHeader("unauthorized", message, b"www-authenticate", b"Bearer")
        return digest
