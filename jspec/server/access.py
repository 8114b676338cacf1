"""Who may use the server: those with a key or, if it has none, those who call it by its name."""

import contextlib
import ipaddress
import secrets
from collections.abc import Sequence

from fastapi import Request
from starlette.exceptions import HTTPException


class Access:
    def __init__(self, api_keys: Sequence[str], allowed_hosts: Sequence[str]) -> None:
        self._keys = [key.encode() for key in dict.fromkeys(api_keys)]
        self._hosts = {"localhost", *map(str.lower, allowed_hosts)}

    async def check_host(self, http: Request) -> None:
        """A web page can point its own name at a local port. It cannot do so with an address."""
        host = http.headers.get("host", "localhost").lower()
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if self._keys or {"*", name.removesuffix(".")} & self._hosts:
            return
        with contextlib.suppress(ValueError):
            ipaddress.ip_address(name)
            return
        raise HTTPException(
            403,
            f"A server with no key does not answer to the name {name!r:.80}. Use localhost, or "
            "start it with --api-key or --allowed-hosts.",
        )

    async def client(self, http: Request) -> str:
        """What tells one key's requests from another's. It is empty if there is only one."""
        scheme, _, key = http.headers.get("authorization", "").partition(" ")
        given = key.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        matches = [secrets.compare_digest(given, key) for key in self._keys]
        if matches and not any(matches):
            raise HTTPException(401, "The API key is missing or wrong. Send it as a Bearer token.")
        return f"{matches.index(True)}:" if len(matches) > 1 else ""
