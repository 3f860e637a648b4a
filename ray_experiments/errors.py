"""User-facing errors, and the exit statuses that commands map them to."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

# difflib's ratio. It admits a transposition in three letters, but not just a shared word.
MIN_SIMILARITY = 0.65

EXIT_SUCCESS = 0
EXIT_FAILURE = 1  # A trial failed, or a file could not be written.
EXIT_BAD_INPUT = 2  # Nothing was run.


class InputError(ValueError):
    """The user's input is invalid. The message names the cause."""


class DirectoryInUseError(InputError):
    """Another command holds the lock on a results directory."""


class StoreError(Exception):
    """A results directory cannot be written or read. Its existing contents are intact."""


def make_unknown_name_error(
    category: str, name: object, choices: Iterable[str], synonyms: Iterable[str] = ()
) -> InputError:
    """Build the error for a `name` that is not among `choices`, suggesting the closest choice.

    Args:
        category: What `name` names, such as "algorithm".
        synonyms: Other names for `name`, which are suggested before any similar spelling.
    """
    by_lowercase = {choice.lower(): choice for choice in choices}
    suggestions = [synonym for synonym in synonyms if synonym in by_lowercase]
    suggestions += difflib.get_close_matches(str(name).lower(), by_lowercase, 1, MIN_SIMILARITY)
    hint = f" Did you mean {by_lowercase[suggestions[0]]!r}?" if suggestions else ""
    formatted_choices = ", ".join(by_lowercase.values()) or "none"
    return InputError(f"unknown {category} {name!r}.{hint} Choices: {formatted_choices}.")


@contextmanager
def prefix_input_errors(location: object) -> Iterator[None]:
    """Prefix `location`, such as a file or a study key, to any InputError raised in the block."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{location}: {error}") from error.__cause__
