"""One generated sequence: its random draws, its text so far, and when it ends."""

import random
import secrets
from array import array
from collections.abc import Sequence

import numpy as np

from loramux.errors import LoramuxError
from loramux.jobs import FinishReason, Generation, Token
from loramux.parameters import GenerationParameters
from loramux.tasks.budget import ITEM_BYTES
from loramux.tasks.decoding import Decoding
from loramux.tasks.grammar import Grammar
from loramux.tasks.work import Choice, Line, NewToken, TaskModel
from loramux.text.stream import TextStream
from loramux.text.vocabulary import Vocabulary


def affordable_tokens(parameters: GenerationParameters, model: TaskModel) -> int:
    """The most that each of an input's sequences can write, within its share of the request's answer."""
    token_bytes = ITEM_BYTES * parameters.num_return_sequences * (1 + parameters.top_logprobs)
    return max(
        model.budget.max_answer_bytes // model.budget.inputs // token_bytes,
        parameters.default_new_tokens or 1,
    )


def make_states(
    prompt: list[int], lead: list[int], decoding: Decoding, parameters: GenerationParameters, model: TaskModel
) -> list["SequenceState"]:
    """One for each sequence that is asked for. `lead` is what the decoder is given before it writes."""
    count = parameters.num_return_sequences
    model.budget.run(max(count, decoding.beams), len(prompt))
    tokens = decoding.rules.limit + len(prompt) * parameters.prompt_logprobs
    model.budget.answer(ITEM_BYTES * count * (1 + parameters.top_logprobs) * tokens)
    seed = None
    if decoding.sampling.temperature:  # JSON keeps 53 bits exactly.
        seed = secrets.randbits(53) if parameters.seed is None else parameters.seed
    return [
        SequenceState(prompt, lead, decoding, parameters, model.vocabulary, seed, index)
        for index in range(count)
    ]


class SequenceState:
    width, candidates = 1, 0

    def __init__(
        self,
        prompt: list[int],
        lead: list[int],
        decoding: Decoding,
        parameters: GenerationParameters,
        vocabulary: Vocabulary,
        seed: int | None,
        index: int,
    ) -> None:
        sampling, rules = decoding.sampling, decoding.rules
        grammar = decoding.grammar and decoding.grammar.fork()
        self.parameters, self.prompt = parameters, prompt
        self.ids: list[int] = []
        self.result: Generation | None = None
        self._rules, self._stop, self._vocabulary = rules, decoding.stop, vocabulary
        self._seed, self._grammar = seed, grammar
        # A generator for each sequence, so that other sequences in the batch cannot change its draws.
        self._random = None if seed is None else random.Random(f"{seed} {index}")
        self._draws: list[float] = []  # for the next tokens, as far as any has been asked for
        self.limit, self.prepares = rules.limit, grammar is not None
        self.runs_ahead = not (
            grammar or rules.read_text or sampling.presence_penalty or sampling.frequency_penalty
        )
        self._line, self._constrained = (
            Line(sampling, array("i", lead), len(lead)),
            bool(grammar) or rules.constrain,
        )
        self._stream = TextStream(vocabulary, lead, decoding.stop, decoding.reply)
        self._tokens: list[Token] = []

    @property
    def done(self) -> bool:
        return self.result is not None

    @property
    def generated(self) -> int:
        return len(self.ids)

    def lines(self, ahead: int) -> list[Line]:
        return [self._fill(self._line, ahead, self._grammar)]

    def lines_after(self, draft: Sequence[int]) -> list[Line]:
        grammar, lines = self._grammar and self._grammar.fork(), []
        text = self._line.text
        for ahead, id in enumerate(draft, 1):
            if grammar and (id in self._vocabulary.end_ids or not grammar.try_draft(id)):
                break
            text = text + array("i", [id])
            lines.append(self._fill(Line(self._line.sampling, text, self._line.lead), ahead, grammar))
        return lines

    def _fill(self, line: Line, ahead: int, grammar: Grammar | None) -> Line:
        """A token's draw depends only on its position, so a draft changes no sampled text."""
        if self._random:
            while len(self._draws) <= ahead:
                self._draws.append(self._random.random())
            line.draw = self._draws[ahead]
        if self._constrained:
            written = len(self.ids) + ahead
            line.banned, line.forced = self._rules.banned(line.text, written), self._rules.forced(written)
            line.allowed = grammar.allowed() if grammar else None
        return line

    def accept(self, rows: list[list[float]], read: np.ndarray | None) -> list[NewToken]:
        token = self.add(Choice.from_row(rows[0], self.parameters.top_logprobs), read)
        return [(0, token, self.result)]

    def add(self, choice: Choice, read: np.ndarray | None) -> Token:
        vocabulary, parameters = self._vocabulary, self.parameters
        self.ids.append(choice.id)
        self._line.text.append(choice.id)
        del self._draws[:1]
        last, may_stop = len(self.ids) >= self._rules.limit, len(self.ids) > parameters.tokens_before_stop
        token, parser = describe(choice, vocabulary), self._stream.parser
        may_stop = may_stop and not (parser and parser.calling)
        reason: FinishReason | None = None
        if choice.id in vocabulary.end_ids and (self._grammar or not parameters.ignore_eos):
            token.text, reason = (
                self._stream.flush(),
                "length" if last and self._rules.last is not None else "eos_token",
            )
        elif may_stop and (
            choice.id in parameters.stop_token_ids or (token.special and token.piece.decode() in self._stop)
        ):
            token.text, reason = self._stream.flush(), "stop_sequence"
        else:
            token.text = self._stream.add(choice.id, last, may_stop)
            reason = "stop_sequence" if self._stream.stopped else "length" if last else None
            if self._grammar:
                self._grammar.accept(choice.id)
                if parser and parser.calling:
                    self._grammar.keep_first()
        if parser:
            token.reasoning, token.tool_calls = parser.take()
            if reason == "eos_token" and parser.cut_off:
                raise LoramuxError("The model ended its reply inside a tool call.")
        self._tokens.append(token)
        if reason:
            self.finish(reason, read)
        return token

    def finish(self, reason: FinishReason, read: np.ndarray | None) -> Generation:
        text = "".join(token.text for token in self._tokens)
        self.result = Generation(text, reason, self._tokens, len(self.prompt), self._seed)
        if self.parameters.prompt_logprobs:
            self.result.prompt = self._describe_prompt([] if read is None else read.tolist())
        return self.result

    def _describe_prompt(self, rows: list[list[float]]) -> list[Token]:
        stream = TextStream(self._vocabulary)
        tokens = []
        for index, id in enumerate(self.prompt):
            token = describe(Choice.from_row([id, *rows[index - 1]] if index else [id, 0]), self._vocabulary)
            token.text = (
                token.piece.decode() if token.special else stream.add(id, index == len(self.prompt) - 1)
            )
            tokens.append(token)
        tokens[0].logprob = None
        return tokens


def describe(choice: Choice, vocabulary: Vocabulary) -> Token:
    chosen = _token(choice.id, choice.logprob, vocabulary)
    if choice.alternatives:
        chosen.alternatives = tuple(_token(id, logprob, vocabulary) for id, logprob in choice.alternatives)
    return chosen


def _token(id: int, logprob: float, vocabulary: Vocabulary) -> Token:
    piece = vocabulary.piece(id)
    return Token(id, piece.decode("utf-8", "replace"), logprob, id in vocabulary.special_ids, piece)
