"""Who may use the server.

Bodies are read whatever their Content-Type, so any web page could send one. The Origin header gives
such a page away, and the Host header one that has pointed its own name at this machine.
"""

import base64
import contextlib
import functools
import hmac
import ipaddress
import re
import socket
from collections.abc import Mapping, Sequence

from rnnlm.errors import UserError

MIN_TOKEN = 16

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d{1,5})?")


class RefusedError(Exception):
    def __init__(self, status: int, cause: str) -> None:
        super().__init__(cause)
        self.status = status


class Access:
    def __init__(self, address: str, token: str | None, names: Sequence[str]) -> None:
        self._is_local = _is_loopback(address)
        if token is None and (names or not self._is_local):
            raise UserError(
                f"{'--allow-host' if self._is_local else f'--host {address}'} opens the server to "
                "other machines, so it needs a token; set RNNLM_TOKEN, or give --token"
            )
        if token is not None and not re.fullmatch(f"[!-~]{{{MIN_TOKEN},}}", token):
            raise UserError(
                f"the token must be {MIN_TOKEN} or more ASCII characters, with no space"
            )
        self._token = token and token.encode()
        machine = socket.gethostname()
        own = [] if self._is_local else [address, machine, f"{machine}.local"]
        self._names = {name.lower() for name in (*own, *names)}

    def check(self, headers: Mapping[str, str]) -> None:
        host, origin = headers.get("Host", "localhost").lower(), headers.get("Origin")
        if not self._is_own(host):
            raise RefusedError(403, "the Host header names another server; see --allow-host")
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            raise RefusedError(403, "the Origin header names another site")
        if self._token and not hmac.compare_digest(_offered(headers), self._token):
            raise RefusedError(
                401, "the token is missing or wrong; send Authorization: Bearer TOKEN"
            )

    def _is_own(self, host: str) -> bool:
        match = _HOST.fullmatch(host)
        name = (match[1] or match[2]) if match else ""
        # No page can claim an address as its name.
        is_address = not self._is_local and _address(name) is not None
        return bool(name) and (_is_loopback(name) or is_address or name in self._names)


@functools.lru_cache(64)
def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(name)
    return None


def _is_loopback(name: str) -> bool:
    address = _address(name)
    return name == "localhost" if address is None else address.is_loopback


def _offered(headers: Mapping[str, str]) -> bytes:
    """A bearer token, or the password that browsers and `http://user:TOKEN@host` send."""
    scheme, _, value = headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            return base64.b64decode(value).partition(b":")[2]
    return value.strip().encode(errors="replace") if scheme.lower() == "bearer" else b""
