"""Detects credentials, and masks them and absolute paths in values that are meant for sharing."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

MASK = "***"
MIN_CREDENTIAL_LENGTH = 6  # Searches for a literal credential ignore anything shorter.
_MAX_TESTED_LENGTH = 128


def _parse_word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


_SECRET_WORDS = _parse_word_set(
    "pwd secrets credential credentials auth authorization cookie bearer"
)
_SECRET_SUFFIXES = ("token", "password", "passwd", "passphrase", "secret")
# `key` alone is an ordinary name. It denotes a credential together with one of these words.
_SECRET_KEY_QUALIFIERS = _parse_word_set("""
    api access private secret auth license licence ssh app account client service subscription
    signing encryption master admin deploy wandb openai anthropic claude gemini google gcp azure
    aws s3 hf huggingface cohere mistral groq openrouter comet neptune mlflow github gitlab slack
""")
# An upper-case X_KEY is taken for an environment variable with a credential, unless X is here.
_ORDINARY_KEY_QUALIFIERS = _parse_word_set("""
    rng prng random seed init sort group cache hash dict index primary obs observation state action
    reward return goal done info value policy metric score loss step image pixel input output
""")
# A name that ends in one of these describes its subject, as `token_dim` and `password_file` do.
_PROPERTY_WORDS = _parse_word_set("""
    dim dims size len length count budget limit dropout rate prob penalty reward bonus cost weight
    loss embedding level type mode file path dir name var index ids
""")
_TOKENIZER_NAME = re.compile(r"\b(?:pad|eos|bos|cls|sep|unk|mask|stop|start|end|per|next) token\b")

_RANDOM_VALUE = re.compile(r"(?<![a-z\d])(?=[a-z]*+\d)(?=\d*+[a-z])[a-z\d]{12}", re.IGNORECASE)
# Text that is a credential whatever name it has. Each match is the part to mask.
_CREDENTIAL_FORMAT = re.compile(
    r"""
      (?<=://) [^/\s:@]*+ : (?!\d{1,5}/[^\s@]*\.git@) [^\s"']{0,512} (?<!\.git) (?=@)  # URL login
    | (?<=://) [^/\s]+ (?=@)
    | (?: (?<=[?&]key=) | (?<=[?&]sig=) | (?<=[Ss]ignature=) ) [^\s&\#"']+
    | (?<=\bBearer\ ) (?!tokens?\b) [\w.~+/=-]+
    | (?<![\w-]) (?: sk- | gh[pousr]_ | github_pat_ | glpat- | xox[abp]- | AIza ) [\w-]{20,}
    | \b hf_ [A-Za-z\d]{30,} | \b (?:AKIA|ASIA) [A-Z\d]{16} \b
    | -----BEGIN\ [A-Z\ ]*PRIVATE\ KEY----- (?s:.*?) (?:-----END\ [A-Z\ ]*-----|\Z)
    """,
    re.VERBOSE,
)
# What precedes a named value: `NAME=`, `NAME:`, or a flag or header followed by a space or comma.
_NAME_PREFIX = re.compile(
    r"""
    (?<![\w.-]) (?:
        (?P<name> [\w.-]++ ) ["']? \]? \s*+ [=:] \s*+
      | (?P<flag> -[\w.-]++ ) (?: ["']? , \s*+ | \s++ )
      | (?P<header> (?i:authorization) ) ["']? , \s*+
    )
    """,
    re.VERBOSE,
)
_VALUE = re.compile(
    r""" "[^"]*"? | '[^']*'? | (?i:(?:basic|bearer|digest|token|apikey)\ +)? [^\s&,}\]"']+ """,
    re.VERBOSE,
)
# A flag, a template's field, a nested YAML key or a boolean.
_NON_SECRET_VALUE = re.compile(r"""--.*|["']?(?:\w+ )?\$?\{.*|\w+:|true|false|null|none""", re.I)
_ABSOLUTE_PATH = re.compile(r"""(?:(?<![^\s"'=,(\[{])|(?<=file://))(?:/[^\s"',:)\]}/]+){2,}/?""")


@functools.lru_cache(maxsize=4096)
def _split_name(name: str) -> tuple[str, ...]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return tuple(re.findall(r"s3|[a-z]+", re.sub(r"(?<=[a-z])key\b", " key", spaced)))


def is_secret(name: object, value: object = None) -> bool:
    """Whether a key's or flag's `name`, such as `api_key` or `--hfToken`, denotes a credential.

    An ambiguous name, such as `key` or `acme_key`, does so only if `value` is a random string.
    """
    words = _split_name(str(name))
    if not words or words[-1] in _PROPERTY_WORDS or _TOKENIZER_NAME.search(" ".join(words)):
        return False
    if any(word in _SECRET_WORDS or word.endswith(_SECRET_SUFFIXES) for word in words):
        return True
    if "apikey" in words or ("key" in words and _SECRET_KEY_QUALIFIERS.intersection(words)):
        return True
    if words[-1] != "key":
        return False
    if re.fullmatch(r"[A-Z\d_]+_KEY", str(name).rpartition(".")[2]):
        return words[-2:-1] != () and words[-2] not in _ORDINARY_KEY_QUALIFIERS
    return isinstance(value, str) and _RANDOM_VALUE.search(value) is not None


def is_secret_argument(previous: object, value: object) -> bool:
    """Whether a list's item `value` is a credential, given the item before it.

    That holds after a flag, as in `[--api-key, X]`, and after a header's or variable's name, as in
    `[Authorization, X]`. It does not hold in a list of plain choices, such as `[token, char]`.
    """
    if not isinstance(previous, str) or not re.fullmatch(r"[\w.-]+:?", previous):
        return False
    if not isinstance(value, str | int) or _NON_SECRET_VALUE.fullmatch(str(value)):
        return False
    is_label = "-" in previous or previous.isupper() or "authorization" in previous.lower()
    return is_secret(previous, value) and bool(is_label or _RANDOM_VALUE.search(str(value)))


def find_credentials(text: str) -> Iterator[tuple[int, int]]:
    """Yield the start and end index of each credential in `text`. The spans may overlap."""
    for match in _CREDENTIAL_FORMAT.finditer(text):
        yield match.span()
    position = 0
    while prefix := _NAME_PREFIX.search(text, position):
        position = prefix.end()
        name = prefix["name"] or prefix["flag"] or prefix["header"]
        # Testing only a value's start keeps the time linear in the length of `text`.
        value_start = _VALUE.match(text, position, position + _MAX_TESTED_LENGTH)
        if not value_start or _NON_SECRET_VALUE.fullmatch(value_start[0]):
            continue
        if is_secret(name, value_start[0]) and (value := _VALUE.match(text, position)):
            yield value.span()
            position = value.end()


def mask_quoted_credentials(text: str, context: Any) -> str:
    """As `mask_text`, and also mask wherever `text` quotes a credential that `context` holds.

    An error message may quote a credential without its name, as in "invalid login X".
    """
    for credential in sorted(set(_iter_credentials("", context)), key=len, reverse=True):
        if len(credential) >= MIN_CREDENTIAL_LENGTH and not credential.startswith("/"):
            text = text.replace(credential, MASK)
    return mask_text(text)


def _iter_credentials(name: object, value: Any, is_credential: bool = False) -> Iterator[str]:
    is_credential = is_credential or is_secret(name, value)
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _iter_credentials(key, item)
    elif isinstance(value, list | tuple):
        for previous, item in zip([None, *value], value, strict=False):
            is_argument = is_secret_argument(previous, item)
            yield from _iter_credentials(name, item, is_credential or is_argument)
    elif isinstance(value, str):
        if is_credential:
            yield value
        for start, end in find_credentials(value):
            yield value[start:end].strip("\"'").rpartition(" ")[2]


def mask_credentials(value: Any, name: object = "") -> Any:
    """Copy `value`, which is stored under `name`, with its credentials masked and paths intact."""
    return _mask_recursively(name, value, _mask_credentials_in_text)


def mask_value(value: Any) -> Any:
    """Copy `value`, however nested, with credentials masked and absolute paths shortened."""
    return mask_entry("", value)


def mask_entry(name: object, value: Any) -> Any:
    """As `mask_value`, for a value that is stored under `name`."""
    return _mask_recursively(name, value, _mask_string)


def mask_text(text: str) -> str:
    """Mask the credentials in `text`, such as a command line, and shorten its absolute paths."""
    text = _mask_credentials_in_text(text)
    return _ABSOLUTE_PATH.sub(lambda match: _shorten_path(Path(match[0])), text)


def _mask_recursively(name: object, value: Any, mask_string: Callable[[str], str]) -> Any:
    if is_secret(name, value) and not isinstance(value, bool | None):
        return MASK
    if isinstance(value, Mapping):
        return {key: _mask_recursively(key, item, mask_string) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [
            MASK
            if is_secret_argument(previous, item)
            else _mask_recursively(name, item, mask_string)
            for previous, item in zip([None, *value], value, strict=False)
        ]
    if isinstance(value, Path):
        return _shorten_path(value)
    return mask_string(value) if isinstance(value, str) else value


def _mask_credentials_in_text(text: str) -> str:
    parts, copied_until = [], 0
    for start, end in sorted(find_credentials(text)):
        if start >= copied_until:
            parts += [text[copied_until:start], MASK]
        copied_until = max(copied_until, end)
    return "".join(parts) + text[copied_until:]


def _mask_string(text: str) -> str:
    """Mask `text`. A path that contains spaces is recognised by checking that it exists."""
    is_path = text.startswith("/") and Path(text).exists()
    return _shorten_path(Path(text)) if is_path else mask_text(text)


def _shorten_path(path: Path) -> str:
    """Make `path` relative to the working directory if it is inside that, or keep its last part."""
    if not path.is_absolute():
        return path.as_posix()
    working_directory = Path.cwd()
    if path.is_relative_to(working_directory) and not Path.home().is_relative_to(working_directory):
        return path.relative_to(working_directory).as_posix()
    return "~" if path == Path.home() else path.name
