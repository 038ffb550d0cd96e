"""One generated sequence: its random draws, its text so far, and when it ends."""

import random
import secrets

import numpy as np

from loramux.errors import InvalidInput
from loramux.jobs import FinishReason, Generation, Token
from loramux.parameters import GenerationParameters
from loramux.tasks.grammar import JsonGrammar
from loramux.tasks.inputs import check_ids
from loramux.tasks.rules import Rules
from loramux.tasks.work import Choice, Line, Model, Written
from loramux.text.stream import TextStream
from loramux.text.vocabulary import Vocabulary


def make_writers(
    prompt: list[int], rules: Rules, parameters: GenerationParameters, model: Model, lead: list[int]
) -> list["SequenceWriter"]:
    """One for each sequence that is asked for. `lead` is what the decoder is given before it writes."""
    check_ids("`logit_bias`", list(parameters.logit_bias), model)
    grammar = None
    if parameters.json_schema is not None:
        if parameters.min_new_tokens or parameters.no_repeat_ngram_size:
            raise InvalidInput(
                "A JSON schema cannot be combined with `min_new_tokens` or `no_repeat_ngram_size`."
            )
        grammar = JsonGrammar(parameters.json_schema, model)
    seed = None
    if parameters.temperature:  # JSON keeps 53 bits exactly.
        seed = secrets.randbits(53) if parameters.seed is None else parameters.seed
    return [
        SequenceWriter(
            prompt, lead, rules, parameters, model.vocabulary, seed, index, grammar and grammar.fork()
        )
        for index in range(parameters.num_return_sequences)
    ]


class SequenceWriter:
    width, candidates = 1, 0

    def __init__(
        self,
        prompt: list[int],
        lead: list[int],
        rules: Rules,
        parameters: GenerationParameters,
        vocabulary: Vocabulary,
        seed: int | None,
        index: int,
        grammar: JsonGrammar | None,
    ) -> None:
        self.parameters, self.prompt = parameters, prompt
        self.ids: list[int] = []
        self.result: Generation | None = None
        self._lead, self._rules, self._vocabulary = lead, rules, vocabulary
        self._seed, self._grammar = seed, grammar
        self._random = random.Random(f"{seed} {index}")  # Its own, so that neighbours cannot change its text.
        self._draws = [self._random.random(), self._random.random()]  # for the next token, and the one after
        self.limit = rules.limit
        self.runs_ahead = not (
            grammar
            or rules.no_repeat_ngram_size
            or parameters.presence_penalty
            or parameters.frequency_penalty
        )
        self._line, self._constrained = Line(parameters, lead, self.ids), bool(grammar) or rules.constrain
        self._stream = TextStream(vocabulary, lead, parameters.stop)
        self._tokens: list[Token] = []

    @property
    def done(self) -> bool:
        return self.result is not None

    @property
    def generated(self) -> int:
        return len(self.ids)

    def lines(self, ahead: int) -> list[Line]:
        line = self._line
        line.draw = self._draws[ahead]
        if self._constrained:
            written = len(self.ids) + ahead
            line.banned, line.forced = (
                self._rules.banned(self._lead, self.ids, written),
                self._rules.forced(written),
            )
            line.allowed = self._grammar.allowed() if self._grammar else None
        return [line]

    def accept(self, rows: list[list[float]], read: np.ndarray | None) -> list[Written]:
        token = self.add(Choice.from_row(rows[0], self.parameters.top_logprobs), read)
        return [(0, token, self.result)]

    def add(self, choice: Choice, read: np.ndarray | None) -> Token:
        vocabulary, parameters = self._vocabulary, self.parameters
        self.ids.append(choice.id)
        if self._seed is not None:
            self._draws = [self._draws[1], self._random.random()]
        last = len(self.ids) >= self._rules.limit
        token = describe(choice, vocabulary)
        reason: FinishReason | None = None
        if choice.id in vocabulary.end_ids and (self._grammar or not parameters.ignore_eos):
            token.text, reason = (
                self._stream.flush(),
                "length" if last and self._rules.last is not None else "eos_token",
            )
        elif token.special and token.piece.decode() in parameters.stop:
            token.text, reason = self._stream.flush(), "stop_sequence"
        else:
            token.text = self._stream.add(choice.id, last)
            reason = "stop_sequence" if self._stream.stopped else "length" if last else None
            if self._grammar:
                self._grammar.accept(choice.id)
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
