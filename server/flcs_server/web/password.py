"""The dashboard's password."""

import hashlib
import hmac
import json
import secrets
import unicodedata
from dataclasses import asdict, dataclass
from pathlib import Path

from flcs_server.access.roster import Access
from flcs_shared.errors import InputError
from flcs_shared.storage.files import make_private_folder, read_text, write_private

VERSION = 1
SHORTEST, LONGEST = 8, 256


@dataclass(frozen=True)
class Record:
    """`key` signs the sessions. It is new with each password, so a change signs everybody out."""

    salt: str
    scrypt: str
    key: str

    def admits(self, password: str) -> bool:
        return hmac.compare_digest(self.scrypt, _hash(password, self.salt))

    def sign(self, text: str) -> str:
        return hmac.new(self.key.encode(), text.encode(), "sha256").hexdigest()


class Password:
    def __init__(self, data: Path) -> None:
        self._path = Access(data).folder / "dashboard.json"

    def is_set(self) -> bool:
        return self._path.exists()

    def read(self) -> Record | None:
        if not self.is_set():
            return None
        try:
            fields = json.loads(read_text(self._path, 4096))
            if fields.pop("version") == VERSION and all(map(str.isalnum, fields.values())):
                return Record(**fields)
        except (ValueError, KeyError, TypeError, AttributeError, InputError):
            pass
        raise InputError("The dashboard's password cannot be read. Set it again with `flcs-server password`.")

    def set(self, password: str) -> None:
        if not SHORTEST <= len(password) <= LONGEST:
            raise InputError(f"A password needs {SHORTEST} to {LONGEST} characters. Nothing was changed.")
        if any(unicodedata.category(character) in ("Cc", "Cs") for character in password):
            raise InputError("The password holds a character that cannot be typed in a browser. Use another.")
        salt = secrets.token_hex(16)
        record = Record(salt, _hash(password, salt), secrets.token_hex(32))
        make_private_folder(self._path.parent.parent)
        make_private_folder(self._path.parent)
        write_private(self._path, json.dumps({"version": VERSION, **asdict(record)}).encode())

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)


def _hash(password: str, salt: str) -> str:
    """Keyboards differ in how they compose an accent, hence the normal form."""
    typed = unicodedata.normalize("NFKC", password).encode()
    return hashlib.scrypt(typed, salt=salt.encode(), n=2**14, r=8, p=2, dklen=32).hex()
