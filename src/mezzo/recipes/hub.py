"""Models and tokenizers from the Hugging Face hub, or from a folder in its layout."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mezzo.errors import UsageError
from mezzo.extras import import_extra


def from_pretrained(kind: str, source: str, **options: Any) -> Any:
    """Load one of transformers' classes from a hub name or a folder, without running its code."""
    transformers = import_extra("transformers", "A pretrained model or tokenizer")
    if Path(source).is_absolute() and not Path(source).exists():
        raise UsageError(f"Cannot load {source}: it does not exist. Give a hub name or a model's folder.")
    try:
        with _quiet(transformers.logging):
            return getattr(transformers, kind).from_pretrained(source, trust_remote_code=False, **options)
    except Exception as error:  # The hub, the file readers and transformers share no narrower base.
        raise UsageError(f"Cannot load {source}: {first_line(error)}. Give a hub name or a model's folder.") from error


def complete_model(kind: str, source: str, family: str) -> Any:
    """Refuses a model with missing weights, which transformers would fill at random."""
    model, report = from_pretrained(kind, source, output_loading_info=True)
    if report["missing_keys"]:
        raise UsageError(f"{source} lacks the weight {min(report['missing_keys'])}. Use a complete {family}.")
    return model


def first_line(error: Exception) -> str:
    """Errors from transformers go on for paragraphs."""
    return str(error).strip().partition("\n")[0].rstrip(".")


@contextmanager
def _quiet(logging: Any) -> Iterator[None]:
    """`complete_model` checks for missing weights, and unused ones, such as a T5's decoder, are expected."""
    verbosity = logging.get_verbosity()
    had_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def pretrained_tokenizer(source: str) -> Any:
    tokenizer = from_pretrained("AutoTokenizer", source)
    # Given a model's folder with no tokenizer files, transformers makes an empty one without complaint.
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise UsageError(f"{source} has no usable tokenizer. Use a hub name, or a folder with the tokenizer's files.")
    return tokenizer
