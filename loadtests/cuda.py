"""Checks the engine against PEFT on a GPU, then times both: `make test-cuda`.

It needs only torch, transformers and peft, and tests NF4 if bitsandbytes is there. Weights are random, so it
downloads nothing. The 7B shape needs about 15 GB of disk and 40 GB of GPU memory.
"""

import argparse
import functools
import gc
import importlib.util
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from time import perf_counter
from typing import Any

import peft
import tokenizers
import torch
import transformers

from loadtests.local_engine import LocalEngine

# Hidden size, feed-forward size, layers, heads, key heads, vocabulary.
SHAPES = {
    "tiny": (64, 128, 2, 4, 2, 500),
    "1b": (2048, 8192, 16, 32, 8, 128_256),
    "7b": (4096, 14_336, 32, 32, 8, 32_000),
}
ADAPTERS, PROMPT_TOKENS, NEW_TOKENS = 16, 32, 64
CHECKED_PROMPTS = (5, 40, 300)  # tokens; the longest spans two pages
# Rounding differs by shape and type, so an error is judged against what the wrong adapter would give.
MOST_ERROR = 0.25


def save_model(shape: str, folder: Path, device: str, dtype: torch.dtype) -> list[Path]:
    """Writes a Llama into `folder`, and returns its adapters' folders."""
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    sizes = dict(zip((*names, "num_key_value_heads", "vocab_size"), SHAPES[shape], strict=True))
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**sizes), dtype=dtype)
    model.save_pretrained(folder)
    words = {f"w{id}": id for id in range(sizes["vocab_size"] - 256)}
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE(words | {c: len(words) + n for n, c in enumerate(alphabet)}, [])
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        tokenizers.pre_tokenizers.ByteLevel(),
        tokenizers.decoders.ByteLevel(),
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    config = peft.LoraConfig(task_type="CAUSAL_LM", lora_alpha=32, target_modules=["q_proj", "v_proj"])
    adapted = peft.get_peft_model(model, config)
    folders = [folder / f"adapter-{index}" for index in range(ADAPTERS)]
    for adapter in folders:
        for name, parameter in adapted.named_parameters():
            if "lora_" in name:
                torch.nn.init.normal_(parameter, std=0.15 * sizes["hidden_size"] ** -0.25)
        adapted.save_pretrained(adapter)
    return folders


def load_peft(folder: Path, adapters: list[Path], device: str, dtype: torch.dtype, nf4: bool) -> Any:
    quantization = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    ) if nf4 else None  # fmt: skip
    base = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, device_map=device, quantization_config=quantization
    )
    model = peft.PeftModel.from_pretrained(base, adapters[0], adapters[0].name, autocast_adapter_dtype=False)
    for adapter in adapters[1:]:
        model.load_adapter(adapter, adapter.name, autocast_adapter_dtype=False)
    return model.eval()


def prompts(count: int, tokens: int) -> list[list[int]]:
    return torch.randint(3, 200, (count, tokens)).tolist()


@torch.inference_mode()
def logprobs(model: Any, adapter: Path, ids: list[int]) -> torch.Tensor:
    inputs = torch.tensor([ids], device=model.device)
    scores = model(input_ids=inputs, adapter_names=[adapter.name]).logits[0, :-1].float().log_softmax(-1)
    return scores.gather(1, inputs[0, 1:, None])[:, 0].cpu()


def relative_error(engine: LocalEngine, digests: list[str], model: Any, adapters: list[Path]) -> float:
    """The worst sequence's error in log-probability, as a share of its distance from another adapter."""
    options: dict[str, Any] = {"max_new_tokens": 8, "ignore_eos": True, "prompt_logprobs": True}
    calls = [
        engine.start("text-generation", prompts(1, tokens)[0], digest=digest, **options)
        for tokens, digest in zip(CHECKED_PROMPTS, digests, strict=False)
    ]
    errors = []
    for index, call in enumerate(calls):
        (generation,) = call.result()
        tokens = generation.prompt + generation.tokens
        ours = torch.tensor([token.logprob for token in tokens[1:]])
        right, wrong = (
            logprobs(model, adapters[at], [token.id for token in tokens]) for at in (index, index + 1)
        )
        errors.append(float((ours - right).abs().mean() / (wrong - right).abs().mean()))
    return max(errors)


def engine_wave(engine: LocalEngine, digests: list[str], streams: int) -> None:
    calls = [
        engine.start("text-generation", prompt, digest=digest, max_new_tokens=NEW_TOKENS, ignore_eos=True)
        for prompt, digest in zip(prompts(streams, PROMPT_TOKENS), digests, strict=False)
    ]
    for call in calls:
        call.done()


@torch.inference_mode()
def peft_wave(model: Any, adapters: list[Path], streams: int) -> None:
    ids = torch.tensor(prompts(streams, PROMPT_TOKENS), device=model.device)
    model.generate(
        input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS, do_sample=False,
        eos_token_id=None, adapter_names=[adapter.name for adapter in adapters[:streams]],
    ).cpu()  # fmt: skip


def tokens_a_second(wave: Callable[[int], None], repeats: int) -> Iterator[float]:
    """For one stream and for many, in the fastest repeat."""
    for streams in (1, ADAPTERS):
        seconds = []
        for _ in range(repeats):
            started = perf_counter()
            wave(streams)
            seconds.append(perf_counter() - started)
        yield streams * NEW_TOKENS / min(seconds)


def run_shape(shape: str, folder: Path, device: str, repeats: int) -> Iterator[tuple[str, float]]:
    """A line of the table and its error, for each way to run."""
    dtype = (
        torch.float32
        if device == "cpu"
        else torch.bfloat16
        if torch.cuda.is_bf16_supported(False)
        else torch.float16
    )
    adapters = save_model(shape, folder, device, dtype)
    ways = {False: [("none", "auto"), ("none", "torch"), ("int8", "auto")]}
    if importlib.util.find_spec("bitsandbytes"):
        ways[True] = [("nf4", "auto")]
    for nf4, settings in ways.items():
        model = load_peft(folder, adapters, device, dtype, nf4)
        theirs = list(tokens_a_second(functools.partial(peft_wave, model, adapters), repeats))
        for quantization, kernels in settings:
            options = {"quantization": quantization, "kernels": kernels, "kv_cache_bytes": 1 << 30}
            with LocalEngine(folder, device=device, **options) as engine:
                digests = [engine.upload(adapter) for adapter in adapters]
                error = relative_error(engine, digests, model, adapters)
                ours = list(tokens_a_second(functools.partial(engine_wave, engine, digests), repeats))
            del engine
            gc.collect()
            rates = " | ".join(f"{a:,.0f} against {b:,.0f}" for a, b in zip(ours, theirs, strict=True))
            verdict = "right" if error < MOST_ERROR else "WRONG"
            yield f"| {shape} | {quantization} | {kernels} | {verdict} ({error:.3f}) | {rates} |", error
        del model


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m loadtests.cuda", description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=list(SHAPES), default=list(SHAPES))
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tests this command"
    )
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    if given.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU.")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(
        torch.cuda.get_device_name() if given.device == "cuda" else "CPU", f"with torch {torch.__version__}\n"
    )
    print(
        f"| shape | quantization | kernels | answers (error) | tokens/s against PEFT, 1 stream | {ADAPTERS} streams |"
    )
    print(f"|{' --- |' * 6}")
    errors = []
    for shape in given.shapes:
        with tempfile.TemporaryDirectory() as folder:
            for line, error in run_shape(shape, Path(folder), given.device, given.repeats):
                print(line, flush=True)
                errors.append(error)
    return int(not all(error < MOST_ERROR for error in errors))


if __name__ == "__main__":
    sys.exit(main())
