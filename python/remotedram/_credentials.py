import os
from dataclasses import KW_ONLY, dataclass, field, fields

from ._errors import InvalidError


@dataclass(frozen=True, slots=True)
class Credentials:
    """What a secured cluster asks for. Each that is not given comes from the variable of its name, such as RDRAM_TOKEN_FILE."""

    _: KW_ONLY
    token: str | None = field(default=None, repr=False)
    token_file: str | os.PathLike[str] | None = None
    tls_ca: str | os.PathLike[str] | None = None
    """Turns TLS on, and has the certificate that signs the nodes'. "none" turns it off."""
    client_cert: str | os.PathLike[str] | None = None
    client_key: str | os.PathLike[str] | None = None
    require_encryption: bool = False
    """Allows only the transports "tcp" and "grpc", with TLS."""
    plain_token: bool = False
    """Lets the token leave the host without TLS."""


def options_of(credentials: Credentials | None) -> list[bytes]:
    """Returns the credentials as options of rdram_connect."""
    if not isinstance(credentials, Credentials | None):
        raise TypeError(f"credentials must be remotedram.Credentials, not {type(credentials).__name__}")
    given = {f.name: getattr(credentials, f.name) for f in fields(credentials)} if credentials else {}
    options = [name.encode() + b"=" + (b"1" if value is True else os.fsencode(value)) for name, value in given.items() if value]
    if any(b"\0" in option for option in options):
        raise InvalidError("a token or a path has a zero byte")
    return options
