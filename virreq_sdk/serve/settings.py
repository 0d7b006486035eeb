"""Who may reach a server, and how much it takes on."""

import ipaddress
import re
from dataclasses import dataclass
from pathlib import Path

from virreq_sdk.errors import InputError

MB = 1 << 20


@dataclass(frozen=True)
class Settings:
    host: str = "127.0.0.1"
    token: str | None = None
    allowed_hosts: tuple[str, ...] = ()  # further names under which clients reach it
    workers: int = 2  # requests in the models at once
    queue: int = 16  # requests that may wait for them
    max_upload_mb: int = 50
    max_megapixels: int = 120
    max_scenes: int = 500
    cache_mb: int = 1024  # decoded pixels and features
    trees_mb: int = 1024  # masks and their undo steps
    taught_folder: Path = Path("virreq-taught")

    def __post_init__(self) -> None:
        if self.token is None and (self.allowed_hosts or not is_loopback(self.host)):
            raise InputError("other machines could reach this server, so it needs a token: set VIRREQ_TOKEN or --token")
        if self.token is not None and not re.fullmatch(r"[!-~]+", self.token):
            raise InputError("a token is ASCII letters, digits and punctuation, without spaces")

    def answers_to(self, name: str) -> bool:
        """Any site can point a name of its own at this machine, so only known names pass. Numbers cannot be forged."""
        if is_loopback(name) or name in (known.lower() for known in (self.host, *self.allowed_hosts)):
            return True
        return self.token is not None and _address(name) is not None


def is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host == "localhost"


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
