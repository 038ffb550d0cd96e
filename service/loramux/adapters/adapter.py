"""An adapter that is ready to run. Nothing changes one after it is built."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from loramux.text.vocabulary import Vocabulary


@dataclass(eq=False)
class Edit:
    """What an adapter does to one layer M:  y = out_scale * (M(in_scale * x) + x downᵀ up) + shift.

    Or, with `parameters`, M run with those instead of its own; then the other terms are None.
    """

    in_scale: Tensor | None = None  # [inputs]
    down: Tensor | None = None  # [rank, inputs]
    up: Tensor | None = None  # [rank, outputs], with the method's scaling in it
    out_scale: Tensor | None = None  # [outputs]
    shift: Tensor | None = None  # [outputs]
    parameters: dict[str, Tensor] = field(default_factory=dict)

    def terms(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}


@dataclass(eq=False)
class LowRankWeights:
    """The `down` and `up` of all the trunk's linear layers, in one buffer."""

    buffer: Tensor  # [floats]
    layout: np.ndarray  # [linear layers, 2]: where `down` starts, and the rank (0 for none). `up` follows it.
    rank: int  # the largest
    widest: int  # the largest input or output size among the trunk's linear layers


@dataclass(eq=False)
class Adapter:
    low_rank: LowRankWeights | None = None
    edits: dict[str, Edit] = field(default_factory=dict)  # by layer; the terms that `low_rank` doesn't hold
    prompt: Tensor | None = None  # [virtual tokens, embedding size]
    prefix: Tensor | None = None  # [layers, 2, virtual tokens, key heads, head size]

    head: str | None = None  # the kind of its classifier; None if it uses the base's heads
    projection: Tensor | None = None  # [labels, features + 1]: the classifier's last layer, bias last
    labels: tuple[str, ...] = ()
    problem_type: str | None = None
    reads_segments: bool = True  # the type ids that tell a pair's texts apart

    vocabulary: Vocabulary | None = None  # None if it is the base's
    embedding_rows: int | None = None  # None if as the base's

    @property
    def virtual_tokens(self) -> int:
        if self.prompt is not None:
            return len(self.prompt)
        return 0 if self.prefix is None else self.prefix.shape[2]

    @property
    def nbytes(self) -> int:
        return sum({id(tensor): tensor.nbytes for tensor in self.tensors()}.values())

    def tensors(self) -> Iterator[Tensor]:
        own = (self.low_rank and self.low_rank.buffer, self.prompt, self.prefix, self.projection)
        yield from (tensor for tensor in own if isinstance(tensor, Tensor))
        for edit in self.edits.values():
            yield from (edit.terms() | edit.parameters).values()

    def converted(self, convert: Callable[[Tensor], Tensor]) -> "Adapter":
        """A copy with every tensor converted, as to a device. Tied tensors stay tied."""
        new = {id(tensor): tensor for tensor in self.tensors()}
        new = {key: convert(tensor) for key, tensor in new.items()}

        def moved(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            return {name: new[id(tensor)] for name, tensor in tensors.items()}

        return dataclasses.replace(
            self,
            low_rank=self.low_rank
            and dataclasses.replace(self.low_rank, buffer=new[id(self.low_rank.buffer)]),
            edits={
                name: Edit(**moved(e.terms()), parameters=moved(e.parameters))
                for name, e in self.edits.items()
            },
            prompt=new.get(id(self.prompt)),
            prefix=new.get(id(self.prefix)),
            projection=new.get(id(self.projection)),
        )
