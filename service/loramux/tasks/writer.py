"""One generated sequence: its random draws, its text so far, and when it ends."""

import random
import secrets

import numpy as np

from loramux.jobs import FinishReason, Generation, Token
from loramux.parameters import GenerationParameters
from loramux.tasks.grammar import JsonGrammar
from loramux.tasks.work import Choice
from loramux.text.stream import TextStream
from loramux.text.vocabulary import Vocabulary


def choose_seed(parameters: GenerationParameters) -> int | None:
    if not parameters.temperature:
        return None
    return secrets.randbits(53) if parameters.seed is None else parameters.seed  # JSON keeps 53 bits exactly


class SequenceWriter:
    def __init__(
        self,
        prompt: list[int],
        limit: int,
        parameters: GenerationParameters,
        vocabulary: Vocabulary,
        seed: int | None,
        index: int,
        grammar: JsonGrammar | None,
        continues_prompt: bool = True,
    ) -> None:
        self.parameters, self.prompt = parameters, prompt
        self.ids: list[int] = []
        self.result: Generation | None = None
        self._limit, self._vocabulary, self._seed, self._grammar = limit, vocabulary, seed, grammar
        self._random = random.Random(f"{seed} {index}")  # Its own, so that neighbours cannot change its text.
        self.draw = self._random.random()
        self._stream = TextStream(vocabulary, prompt if continues_prompt else (), parameters.stop)
        self._tokens: list[Token] = []

    def allowed(self) -> np.ndarray | None:
        return self._grammar.allowed() if self._grammar else None

    def accept(self, choice: Choice, read: np.ndarray | None) -> Token:
        vocabulary, parameters = self._vocabulary, self.parameters
        self.ids.append(choice.id)
        self.draw = self._random.random()
        token = describe(choice, vocabulary)
        reason: FinishReason | None = None
        if choice.id in vocabulary.end_ids and (self._grammar or not parameters.ignore_eos):
            token.text, reason = self._stream.flush(), "eos_token"
        elif token.special and token.piece.decode() in parameters.stop:
            token.text, reason = self._stream.flush(), "stop_sequence"
        else:
            last = len(self.ids) >= self._limit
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
    def token(id: int, logprob: float) -> Token:
        piece = vocabulary.piece(id)
        return Token(id, piece.decode(errors="replace"), logprob, id in vocabulary.special_ids, piece)

    chosen = token(choice.id, choice.logprob)
    chosen.alternatives = [token(*alternative) for alternative in choice.alternatives]
    return chosen
