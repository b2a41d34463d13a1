"""Who may ask for inference, and who may change the fleet."""

import hashlib
import ipaddress
import logging
import os
import secrets
from collections.abc import Iterable, Mapping
from pathlib import Path

from kvferry_router.errors import GatewayError, StartupError
from kvferry_router.settings import Settings

_log = logging.getLogger(__name__)


class Keys:
    """A set of secrets. With none, everyone is let in."""

    _noun = "key"

    def __init__(self, keys: Iterable[str]) -> None:
        self._digests = frozenset(_digest(os.fsencode(key)) for key in keys)

    def check(self, headers: Mapping[bytes, bytes]) -> None:
        if not self._digests:
            return
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        offered = [token if scheme.lower() == b"bearer" else None, headers.get(b"x-api-key")]
        # Comparing digests takes no longer for a nearly right key.
        if not any(key and _digest(key) in self._digests for key in offered):
            problem = f"The {self._noun} is wrong" if any(offered) else f"No {self._noun} was sent"
            message = f"{problem}. Send it as `Authorization: Bearer KEY`."
            raise GatewayError(401, "invalid_api_key", message)


class ControlToken(Keys):
    """Without a token, nobody is let in."""

    _noun = "control token"

    def __init__(self, settings: Settings) -> None:
        token = settings.control_token.get_secret_value().strip() if settings.control_token else ""
        super().__init__([token] if token else [])

    def check(self, headers: Mapping[bytes, bytes]) -> None:
        if not self._digests:
            message = "This needs a control token; give the router one as KVFERRY_CONTROL_TOKEN."
            raise GatewayError(403, "control_is_off", message)
        super().check(headers)


class _Held(ControlToken):
    def check(self, headers: Mapping[bytes, bytes]) -> None:
        try:
            super().check(headers)
        except GatewayError:
            message = "The deployment is not open yet: its gate has not passed."
            raise GatewayError(503, "held", message) from None


def client_keys(settings: Settings) -> Keys:
    if settings.hold:
        return _Held(settings)
    given = settings.api_key.get_secret_value().split(",") if settings.api_key else []
    if keys := [key for key in given if key.strip()]:
        return Keys(keys)
    if settings.auth == "none" or is_loopback(settings.host):
        return Keys(())
    return Keys([_generated_key(settings.port)])


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key.strip()).digest()


def _generated_key(port: int) -> str:
    """It goes to a private file, not to the log, and stays the same over a restart."""
    state = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser()
    path = state / "kvferry" / f"router-{port}.key"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(mode=0o600)
        if not path.read_text().strip():
            path.write_text(f"kvf-{secrets.token_urlsafe(32)}\n")
        key = path.read_text()
    except OSError as error:
        message = (
            f"cannot keep a generated API key in {path} ({error.strerror}); set KVFERRY_API_KEY"
        )
        raise StartupError(message) from None
    _log.warning("Off loopback, clients need an API key. It is in %s", path)
    return key
