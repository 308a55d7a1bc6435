"""The most that one request may ask for. docs/api.md states each of these."""

BODY_BYTES = 32 << 20
MESSAGES = 20_000
CHOICES = 128
SEQUENCES = 1024  # prompts times choices
STOP_STRINGS = 64
STOP_CHARACTERS = 1000
STOP_TOKENS = 256
BIASED_TOKENS = 1024
ECHOED_LOGPROBS = 2_000_000
DETOKENIZED_TOKENS = 1_000_000


def prompt_characters(context: int) -> int:
    """Longer text is refused unread, because tokenizing it would take seconds only to show that it cannot fit."""
    return max(1_000_000, 16 * context)
