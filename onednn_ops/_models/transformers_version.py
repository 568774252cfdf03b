"""Refuses a transformers that is missing or too old."""

# The oldest whose loader our quantizer has been tested with.
_OLDEST = (5, 17)


def require_transformers(needed_by: str) -> None:
    oldest = ".".join(map(str, _OLDEST))
    advice = f"{needed_by} needs transformers {oldest} or later: "
    advice += f'pip install "transformers>={oldest}"'
    try:
        from transformers import __version__ as version
    except ImportError as error:
        raise ImportError(advice) from error
    if tuple(int(part) for part in version.split(".")[:2]) < _OLDEST:
        raise ImportError(f"{advice} (found {version})")
