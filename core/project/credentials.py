"""What looks like a credential. A false alarm costs the owner one --ship, so these err on that side."""

import re
from pathlib import PurePosixPath

_NAME = re.compile(
    r"(^|[/_.-])(secrets?|credentials?|creds|passwords?|passwd|api_?keys?|id_rsa|id_ecdsa|id_ed25519|netrc|pgpass)"
    r"([/_.-]|$)|(^|/)(\w*_)?(token|keys?)\.(txt|json|ya?ml|toml|ini|cfg)$|(^|/)(token|kaggle\.json)$"
    r"|\.(pem|key|p12|pfx|jks|env)$|(^|/)\.env\.",
    re.IGNORECASE,
)
_KNOWN_FORMS = re.compile(
    rb"PRIVATE KEY( BLOCK)?-----|gradwire-(server-key|user-secret)-|\bgw1[a-z2-7]{100}"
    rb"|\b(hf_[A-Za-z]{30}|A[KS]IA[A-Z0-9]{16}|gh[opsur]_\w{30}|github_pat_\w{20}|glpat-[\w-]{20}|xox[a-z]-[\w-]{10})"
    rb"|\b(sk-[\w-]{20}|[rs]k_live_\w{16}|AIza[\w-]{35}|eyJ[\w-]{10,200}\.eyJ)|hooks\.slack\.com/services/"
    rb"|://[^\s/:@'\"]{0,100}:(?![$%{<])[^\s/@'\"]{1,200}@"  # a password in a URL, unless it is filled in later
)
# A bare "token" or "key" is more often a model's than a service's, so it counts only with a value that looks random.
_LABEL = (
    rb"(?:password|passwd|passphrase|pwd|(?<![a-z])(?:db|user|smtp)_?pass|secret"
    rb"|(?:api|access|account|secret|private|wandb)[_-]?key|(?:api|auth|access|bot|hf|hub|refresh)[_-]?token)"
)
_IS = rb"""["']?\]?[ \t]*(?::[ \t]*str[ \t]*)?[:=][ \t]*"""
_QUOTED = re.compile(
    _LABEL + _IS + rb"""[rb]?["'](?![$%{<])[^"'\n]{3,500}["']"""
    rb"|(?:token|key)" + _IS + rb"""["'](?=[\w+=-]{0,500}\d)[A-Za-z0-9+=-]{24,500}["']"""
    rb"""|["' ;](?:password|pwd)=[^\s"';$%{<,)(\[]{3,200}(?:;|["'][,)\s])|Bearer [\w.-]{20}""",
    re.IGNORECASE,
)
_UNQUOTED = re.compile(
    _LABEL
    + _IS
    + rb"""(?!null|none|false|true)[^\s"'$%{<\[#]{3}|(?:token|key)"""
    + _IS
    + rb"(?=\w{0,500}\d)[A-Za-z0-9]{24}",
    re.IGNORECASE,
)
_SCANNED_BYTES = 2**20


def has_secret_name(name: str) -> bool:
    return bool(_NAME.search(name))


def holds_secret(name: str, content: bytes) -> bool:
    """In code, a value with no quotes is a variable."""
    text = content[:_SCANNED_BYTES].replace(b"\0", b"")  # so that UTF-16 reads as ASCII
    forms = (_KNOWN_FORMS, _QUOTED) if PurePosixPath(name).suffix == ".py" else (_KNOWN_FORMS, _QUOTED, _UNQUOTED)
    return any(form.search(text) for form in forms)
