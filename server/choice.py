"""Turns one sequence's tokens into events. This runs for every token, so it does as little as it can."""

from codecs import getincrementaldecoder
from collections import deque

from scheduler.messages import Logprob, Output
from server.conversation.parser import ReplyParser
from server.events import Event, Finish, GenerationRequest, Text, TokenLogprob
from server.stops import StopStrings
lazy from server.vocabulary import Vocabulary

Utf8Decoder = getincrementaldecoder("utf-8")
ECHO_TOKENS = 128  # in one event, so that a long prompt's logprobs can be written a part at a time


class LogprobQueue:
    """Holds each token's logprob until its bytes are shown, so that logprobs never run ahead of the text."""

    def __init__(self, offset: int) -> None:
        self._waiting: deque[tuple[int, bytes, Logprob | None]] = deque()
        self._shown = b""  # released, but not yet given to a token
        self._decoder = Utf8Decoder("replace")
        self.offset = offset

    def add(self, token: int, piece: bytes, logprob: Logprob | None) -> None:
        self._waiting.append((token, piece, logprob))

    def release(self, shown: bytes, final: bool) -> list[TokenLogprob]:
        shown = self._shown + shown
        entries = []
        start = 0
        while self._waiting and (final or start + len(self._waiting[0][1]) <= len(shown)):
            token, piece, logprob = self._waiting.popleft()
            share = shown[start : start + len(piece)]
            value, top = (logprob.value, logprob.top) if logprob else (None, [])
            entries.append(TokenLogprob(token, value, top, share, self.offset))
            self.offset += len(self._decoder.decode(share))
            start += len(piece)
        self._shown = shown[start:]
        return entries


class Choice:
    def __init__(self, index: int, request: GenerationRequest, stops: StopStrings, vocabulary: Vocabulary) -> None:
        self.index = index
        self.prompt = request.prompts[index // request.choices]
        self.token_count = 0
        self.echoed = 0  # of the prompt's tokens
        self._vocabulary = vocabulary
        self.parser = ReplyParser(index, request.markup) if request.markup else None
        tags = request.markup.tags if request.markup else ()
        self._bytes_of = vocabulary.showing(tags) if request.skip_special_tokens else vocabulary.bytes_of
        self._stop_strings = request.stop_strings
        self._show_stop_token = request.include_stop
        self._echo_due = request.echo
        self._stops = stops if request.stop_strings else None
        self._held = b""  # may be the start of a stop string
        self._logprobs = None if self.prompt.sampling.logprobs is None else LogprobQueue(-self.prompt.text_start)
        self._decode = Utf8Decoder("replace").decode

    @property
    def reasoning_tokens(self) -> int:
        return self.parser.reasoning_tokens if self.parser else 0

    def advance(self, output: Output, events: list[Event]) -> bool:
        """Appends the output's events, and says whether the choice has ended."""
        if self._echo_due:
            events += self._echo(output.prompt_logprobs or [])
            self._echo_due = self.echoed < len(self.prompt.tokens)
        finish, stops, logprobs, parser = output.finish, self._stops, self._logprobs, self.parser
        hidden = len(output.tokens) - 1 if finish == "stop" and not self._show_stop_token else -1
        shown, stop_string, earlier_events = b"", None, len(events)
        # Token by token, so that the result is the same however the engine grouped them.
        for position, token in enumerate(output.tokens):
            self.token_count += 1
            piece = b"" if position == hidden else self._bytes_of(token)
            if logprobs and output.logprobs:
                logprobs.add(token, piece, output.logprobs[position])
            if stops:
                piece, stop_string = self._look_for_stop(stops, piece)
            shown += piece
            if parser:
                parser.feed(self._decode(piece), events)
            if stop_string:
                finish = "stop"
                break
        ended = finish is not None
        if ended:
            shown += self._held
        entries = logprobs.release(shown, ended) if logprobs else None
        if not parser:
            if (text := self._decode(shown, ended)) or entries:
                events.append(Text(self.index, text, entries))
        else:
            if ended:
                parser.end(self._decode(self._held, True), events)
            if entries and len(events) > earlier_events and isinstance(events[-1], Text):
                events[-1].logprobs = entries
            elif entries:
                events.append(Text(self.index, "", entries))
        if finish == "length":
            events.append(Finish(self.index, "length"))
        elif ended:
            stop_string = stop_string or self._spelled_stop(output)
            events.append(Finish(self.index, "tool_calls" if parser and parser.called else "stop", stop_string))
        return ended

    def _look_for_stop(self, stops: StopStrings, piece: bytes) -> tuple[bytes, str | None]:
        """The bytes to show, and the stop string if one has ended the text."""
        before, parser = self._held, self.parser
        may_stop = self.token_count > self.prompt.sampling.min_tokens and (not parser or parser.may_stop_at(piece))
        shown, held = stops.scan(before, piece, may_stop)
        self._held = held or b""
        return shown, stops.found(before, piece) if held is None else None

    def _spelled_stop(self, output: Output) -> str | None:
        """A stop string that spells a special token ends the reply as a stop token."""
        name = self._vocabulary.name_of(output.tokens[-1]) if output.tokens else None
        return name if name in self._stop_strings else None

    def _echo(self, prompt_logprobs: list[Logprob]) -> list[Text]:
        """As much more of the prompt as these logprobs cover."""
        tokens, text, queue = self.prompt.tokens, self.prompt.text, self._logprobs
        if not queue:
            self.echoed = len(tokens)
            return [Text(self.index, text)]
        scores = prompt_logprobs if self.echoed else [None, *prompt_logprobs]
        parts = []
        for first in range(0, len(scores), ECHO_TOKENS):
            pieces = []
            for score in scores[first : first + ECHO_TOKENS]:
                pieces.append(self._vocabulary.bytes_of(tokens[self.echoed]))
                queue.add(tokens[self.echoed], pieces[-1], score)
                self.echoed += 1
            entries = queue.release(b"".join(pieces), final=True)
            for entry in entries:
                entry.offset = min(max(0, entry.offset), len(text))
            end = max(0, queue.offset)
            if self.echoed == len(tokens):
                end, self._logprobs = len(text), LogprobQueue(len(text))
            parts.append(Text(self.index, text[entries[0].offset : end], entries))
        return parts
