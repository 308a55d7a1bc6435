"""The most that one request may ask for. docs/api.md or docs/configuration.md states each of these."""

HEADER_BYTES = 64 << 10
HEADER_SECONDS = 30
BODY_BYTES = 32 << 20
BODY_SECONDS = 120
BODY_COMMAS = 4_000_000
BODY_BRACKETS = 1_000_000  # with colons
PENDING_BODY_BYTES = 256 << 20  # for each key
QUEUED_TOKENS = 16_000_000
READER_SECONDS = 30
UNSENT_VALUES = 2_000_000  # tokens and their alternatives, beside an echo's
ECHOED_LOGPROBS = 2_000_000
ECHOED_CHARACTERS = 64_000_000
MESSAGES = 20_000
TEMPLATE_SECONDS = 10  # of processor time, to render a conversation
FUNCTIONS = 1024
CHOICES = 128
SEQUENCES = 1024  # prompts times choices
STOP_STRINGS = 64
STOP_CHARACTERS = 1000
STOP_TOKENS = 256
BIASED_TOKENS = 1024
GRAMMAR_BYTES = 1 << 20
GRAMMAR_COPIES_BYTES = 32 << 20  # its size times the sequences that follow it
GBNF_CHARACTERS = 64_000
GRAMMAR_SECONDS = 5  # of processor time, to compile one
GRAMMAR_MEMORY_BYTES = 2 << 30
GRAMMARS_AT_ONCE = 2  # being compiled; others wait their turn
DETOKENIZED_TOKENS = 1_000_000


def prompt_characters(context: int) -> int:
    """Longer text is refused unread, because tokenizing it would take seconds only to show that it cannot fit."""
    return max(1_000_000, 16 * context)
