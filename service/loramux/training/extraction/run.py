"""One extraction, from two checkpoints to a saved adapter."""

import itertools
import math
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from loramux.adapter_names import WEIGHTS
from loramux.datafiles.examples import Example
from loramux.datafiles.inputs import InputTask
from loramux.datafiles.rows import Notify
from loramux.engine.models.checkpoint import Checkpoint
from loramux.engine_settings import EngineSettings
from loramux.errors import InvalidInput
from loramux.training.extraction import folder, ranks
from loramux.training.extraction.agreement import Judge, Tally, allowed_disagreements, predictions_needed
from loramux.training.extraction.batches import Batch, Parts, make_batches
from loramux.training.extraction.changes import Changes, find_changes
from loramux.training.extraction.factors import Activations, Difference, Factors, factor
from loramux.training.extraction.pair import Pair, choose_task, load_pair, open_source
from loramux.training.output import Output
from loramux.uploads import replace_adapter

Track = Callable[[Sequence[Any], str], Iterable[Any]]  # Yields the items, and shows progress under that name.
GRAM_BYTES = 2 << 30  # for the layers that one pass over the data records


@dataclass(frozen=True, slots=True)
class Extracted:
    task: InputTask
    bytes: int  # of the weights file
    model_bytes: int
    parameters: int
    model_parameters: int
    ranks: dict[str, int]  # by layer
    change_kept: float  # the share of the matrices' squared change, weighted by the data if there is any
    agreement: float | None
    entity_agreement: float | None  # on the tokens that either model puts in an entity
    predictions: int  # held out


@torch.no_grad()
def extract(
    model: str,
    base: str,
    out: Path,
    *,
    rank: int | None,
    agreement: float,
    read_data: Callable[[InputTask], Sequence[Example]] | None,
    task: InputTask | None,
    overwrite: bool,
    notify: Notify,
    track: Track,
) -> Extracted:
    """With no `rank`, the ranks are the smallest that reach `agreement` on the data."""
    if Checkpoint(out, None).weight_files:
        raise InvalidInput(f"--out {out} holds a model, whose settings would be replaced. Name another.")
    Output(out, (), overwrite)  # refuses a folder that is in use
    tuned = open_source(model)
    task = choose_task(tuned, task)
    examples = read_data(task) if read_data else None
    pair = load_pair(tuned, open_source(base), task, notify)
    parts = make_batches(pair, examples, rank is None, notify) if examples else Parts([], [], [])

    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out if out.exists() else out.parent) as scratch:
        staged = Path(scratch)
        folder.write_settings(pair, staged, notify)
        changes = find_changes(pair)
        if changes.lost:
            notify(f"No adapter can change {_some(changes.lost)}, so the base's values are used there.")
        chosen = every = _factor_all(pair, changes, rank or EngineSettings.max_rank, parts.fitting, track)
        if parts.choosing:
            trials = _Trials(pair, changes, parts.choosing, track)
            allowed = _allowed(trials.judge.predictions, agreement, notify)
            chosen = ranks.smallest(every, lambda some: trials.run(some, allowed).disagreements <= allowed)
        tally = _Trials(pair, changes, parts.held_out, track).run(chosen) if parts.held_out else None
        parameters = folder.write_weights(pair, changes, chosen, staged)
        out.mkdir(exist_ok=True)
        replace_adapter(staged, out)

    error = sum(own.error for own in every.values())
    removed = sum(float(own.gains.sum()) for own in chosen.values())
    return Extracted(
        task=task,
        bytes=(out / WEIGHTS).stat().st_size,
        model_bytes=sum(file.stat().st_size for file in tuned.checkpoint.weight_files),
        parameters=parameters,
        model_parameters=sum(weight.numel() for weight in set(pair.network.weights.values())),
        ranks={name: own.rank for name, own in chosen.items()},
        change_kept=min(1.0, removed / error) if error else 1.0,
        agreement=tally.agreement if tally else None,
        entity_agreement=tally.entity_agreement if tally else None,
        predictions=tally.predictions if tally else 0,
    )


def _factor_all(
    pair: Pair, changes: Changes, max_rank: int, fitting: list[Batch], track: Track
) -> dict[str, Factors]:
    groups = _groups(changes.factored) if fitting else [list(changes.factored)]
    factors = {}
    for number, group in enumerate(groups, start=1):
        part = f", part {number} of {len(groups)}" if len(groups) > 1 else ""
        seen = {}
        if fitting:
            seen = {name: Activations(changes.factored[name]) for name in group}
            with pair.network.changed({}, {name: own.record for name, own in seen.items()}):
                for batch in track(fitting, f"Recording activations{part}"):
                    pair.network(batch.inputs)
        for name in track(group, f"Factoring layers{part}"):
            factors[name] = factor(changes.factored[name], max_rank, seen.pop(name, None))
    return {name: own for name, own in factors.items() if own.rank}


def _groups(differences: Mapping[str, Difference]) -> list[list[str]]:
    """Runs of layers whose Gram matrices fit in memory together."""
    totals = itertools.accumulate(4 * own.short_side**2 for own in differences.values())
    groups = itertools.groupby(zip(differences, totals, strict=True), lambda item: item[1] // GRAM_BYTES)
    return [[name for name, _ in group] for _, group in groups]


class _Trials:
    """Runs the base with some factors, as the saved adapter will run, and compares it with the fine-tune."""

    def __init__(self, pair: Pair, changes: Changes, batches: list[Batch], track: Track) -> None:
        self._network, self._frozen, self._batches, self._track = pair.network, changes.frozen, batches, track
        self.judge = Judge(pair, track(batches, "Running the original"))

    def run(self, factors: Mapping[str, Factors], give_up_after: float = math.inf) -> Tally:
        batches = self._track(self._batches, f"Running {ranks.parameters(factors):,} low-rank parameters")
        with self._network.changed(self._frozen, {name: own.apply for name, own in factors.items()}):
            return self.judge.compare(batches, give_up_after)


def _allowed(predictions: int, agreement: float, notify: Notify) -> int:
    allowed = allowed_disagreements(predictions, agreement)
    if allowed is None and agreement < 1:
        notify(
            f"Only {predictions:,} predictions choose the ranks, and it takes {predictions_needed(agreement):,} to "
            f"show an agreement of {agreement:g}. New text may agree less: give more data."
        )
    return allowed or 0


def _some(names: Sequence[str]) -> str:
    return " or ".join(names) if len(names) < 3 else f"{len(names)} of its tensors, such as {names[0]}"
