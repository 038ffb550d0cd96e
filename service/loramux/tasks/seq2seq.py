"""Generation on an encoder-decoder, under the checkpoint's own settings unless the caller gives others."""

from typing import Any

from loramux.adapters.blueprint import LANGUAGE_MODEL
from loramux.errors import InvalidInput
from loramux.model_files.generation import Settings
from loramux.parameters import GenerationParameters, Seq2SeqParameters
from loramux.tasks.beams import searching
from loramux.tasks.decoding import choose_decoding
from loramux.tasks.inputs import check_text, encode, fit, need_for
from loramux.tasks.sequence_state import affordable_tokens, make_states
from loramux.tasks.work import Pass, Plan, TaskModel


def serves_task(model: TaskModel, task: str) -> bool:
    """A checkpoint that names its tasks does no others, unless an adapter has taught it."""
    if not model.encoder_decoder or LANGUAGE_MODEL not in model.heads:
        return False
    named = [name for name in model.generation_settings if name]
    return model.adapted or not named or any(name.startswith(task) for name in named)


def plan_text(
    text: Any,
    parameters: Seq2SeqParameters,
    model: TaskModel,
    settings: Settings,
    language: int | None = None,
) -> Plan:
    """`language` is the id of the source's code, for a model that is told it."""
    check_text(text, model)  # A prefix must not hide an empty text.
    prefix = (settings.get("prefix") or "") if parameters.prefix is None else parameters.prefix
    need = need_for(parameters.truncation, model)
    ids = encode(text if text.startswith(prefix) else prefix + text, model, need).ids
    framed, _, (start,) = fit([ids], model, "only_first" if parameters.truncation else None)
    if language is not None and (languages := model.vocabulary.languages):
        code = languages.framed_id  # It is before the text, or else the last token.
        framed[framed.index(code) if code in framed[:start] else -1] = language
    return plan_ids(framed, parameters.generation, model, settings)


def plan_ids(
    source: list[int], parameters: GenerationParameters, model: TaskModel, settings: Settings
) -> Plan:
    if parameters.prompt_logprobs or parameters.max_new_tokens == 0:
        raise InvalidInput("An encoder-decoder does not predict its prompt, so it cannot score one.")
    lead = [settings["decoder_start_token_id"]]
    decoding = choose_decoding(parameters, settings, model, len(lead), _limit(parameters, settings, model))
    sequences = make_states(source, lead, decoding, parameters, model)
    states = searching(decoding, parameters.ignore_eos, lead, sequences)
    passes = [Pass(source, LANGUAGE_MODEL, (), state=state) for state in states]
    return Plan(passes, lambda _: [sequence.result for sequence in sequences], prompt_tokens=len(source))


def _limit(parameters: GenerationParameters, settings: Settings, model: TaskModel) -> int:
    """`max_length` counts the decoder's start token."""
    limit = parameters.max_new_tokens or (parameters.max_length and parameters.max_length - 1)
    if limit is None:
        own = settings.get("max_new_tokens") or max(settings.get("max_length", 1) - 1, 0)
        usual = own or parameters.default_new_tokens or model.window
        limit = min(usual, model.window, affordable_tokens(parameters, model))
    if not 0 < limit <= model.window:
        raise InvalidInput(f"The model writes from 1 to {model.window} new tokens, not {limit}.")
    return limit
