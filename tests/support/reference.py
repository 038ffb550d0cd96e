"""The right answers: transformers and PEFT on a fresh model, one input at a time."""

import codecs
import warnings
from pathlib import Path

import peft
import torch
import transformers
from peft.utils import load_peft_weights
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.support.models import fresh_model


class Reference:
    def __init__(self, base_path, task, adapter=None, **options):
        weights = load_peft_weights(str(adapter), device="cpu") if adapter else {}
        endings = ("classifier.weight", "out_proj.weight", "score.weight")
        heads = [
            len(tensor) for name, tensor in weights.items() if name.endswith(endings) and "pre_" not in name
        ]
        self.model = fresh_model(base_path, task, heads[-1] if heads else None, **options)
        own_tokenizer = adapter and (Path(adapter) / "tokenizer.json").exists()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(adapter if own_tokenizer else base_path)
        if len(self.tokenizer) > self.model.config.vocab_size:
            self.model.resize_token_embeddings(len(self.tokenizer), mean_resizing=False)
        if adapter:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self.model = peft.PeftModel.from_pretrained(self.model, adapter).eval()

    @torch.no_grad()
    def outputs(self, text, pair=None):
        return self.model(**self.tokenizer(text, pair, return_tensors="pt"))

    def classify(self, text, pair=None):
        """Probabilities, by class."""
        return self.outputs(text, pair).logits[0].softmax(-1).tolist()

    def token_probabilities(self, text):
        """[tokens, classes], special tokens included and an adapter's virtual ones left out."""
        return self.outputs(text).logits[0, -len(self.tokenizer(text).input_ids) :].softmax(-1)

    def fill_mask(self, text, top_k=5):
        """For each mask, the best (token id, probability) pairs."""
        text = text.replace("[MASK]", self.tokenizer.mask_token)
        masks = torch.tensor(self.tokenizer(text).input_ids) == self.tokenizer.mask_token_id
        scores, ids = self.token_probabilities(text)[masks].topk(top_k)
        return [list(zip(*row, strict=True)) for row in zip(ids.tolist(), scores.tolist(), strict=True)]

    def prompt_ids(self, prompt):
        """Of a text, a list of token ids or a list of chat messages."""
        if isinstance(prompt, str):
            return self.tokenizer(prompt).input_ids
        if isinstance(prompt[0], dict):
            return self.tokenizer.apply_chat_template(prompt, add_generation_prompt=True).input_ids
        return prompt

    @torch.no_grad()
    def generate_ids(self, prompt, max_new_tokens, **options):
        ids = torch.tensor([self.prompt_ids(prompt)])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            output = self.model.generate(
                input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_new_tokens, do_sample=False,
                **options,
            )  # fmt: skip
        return output[0, 1 if self.model.config.is_encoder_decoder else ids.shape[1] :].tolist()

    def generate(self, prompt, max_new_tokens, **options):
        """The greedy continuation. A character that the limit cut short is left out."""
        ids = self.prompt_ids(prompt)
        ids = [] if self.model.config.is_encoder_decoder else ids
        plain = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        before = self.tokenizer.decode(ids, **plain)
        ids = ids + self.generate_ids(prompt, max_new_tokens, **options)
        text = self.tokenizer.decode(ids, **plain)[len(before) :]
        return text[:-1] if text.endswith("\ufffd") and self._ends_inside_a_character(ids) else text

    def _ends_inside_a_character(self, ids):
        byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
        names = "".join(self.tokenizer.convert_ids_to_tokens(ids, skip_special_tokens=True))
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        decoder.decode(bytes(byte_of.get(character, 0) for character in names))
        return bool(decoder.getstate()[0])
