"""Runs in the `adapters` library's own environment: `python in_library.py JOBS.json RESULTS.json`.

For each job it may make and save an adapter. Then it loads the job's folder into a fresh model, and answers each input
alone, with no cache.
"""

import json
import logging
import sys
from pathlib import Path

import adapters
import torch
import transformers
from safetensors.torch import load_file
from seeded import values

NEW_TOKENS = 5


def fresh_model(job):
    if not job.get("static"):
        return adapters.AutoAdapterModel.from_pretrained(job["base"], torch_dtype=torch.float32)
    options = {"num_labels": job["labels"]} if job.get("labels") else {}
    model = getattr(transformers, job["static"]).from_pretrained(job["base"], **options)
    adapters.init(model)
    return model


def method_config(method):
    if isinstance(method[0], list):
        return adapters.ConfigUnion(*map(method_config, method))
    return adapters.AdapterConfig.load(method[0]).replace(**method[1])


def make(job):
    """Returns each saved tensor's shape and, if it is not its own name, the name that its values follow from."""
    model, folder = fresh_model(job), Path(job["folder"])
    model.add_adapter("mine", config=method_config(job["method"]))
    if job.get("head"):
        kind, options = job["head"]
        if "id2label" in options:
            options["id2label"] = dict(enumerate(options["id2label"]))
        if kind == "plain_causal_lm":  # `add_causal_lm_head` always adds a bias.
            model.add_prediction_head(adapters.heads.CausalLMHead(model, "mine"))
        else:
            getattr(model, f"add_{kind}_head")("mine", **options)
    model.train_adapter("mine", train_embeddings=job.get("train_embeddings", False))
    seeds = {}
    for name, parameter in model.named_parameters():
        in_base = name.startswith(f"{model.base_model_prefix}.")
        trained = parameter.requires_grad if in_base else job.get("with_head", True)
        seeds[name] = f"trained.{name}" if trained else name
        if trained:
            parameter.data.copy_(values(seeds[name], parameter.shape) * job.get("scale", 1))
    options = {"with_head": job.get("with_head", True), "use_safetensors": job.get("safetensors", False)}
    model.save_adapter(str(folder), "mine", **options)
    for file in ("adapter_config.json", "head_config.json"):
        if (folder / file).exists():
            saved = json.loads((folder / file).read_text()) | job.get("saved_as", {})
            saved["model_name"] = None if Path(job["base"]).exists() else saved["model_name"]
            saved = {key: value for key, value in saved.items() if key != "version" or value}
            (folder / file).write_text(json.dumps(saved))

    if job.get("only_make"):
        return {}
    first_names = {parameter: name for name, parameter in model.named_parameters()}
    parameters, files = dict(model.named_parameters(remove_duplicate=False)), {}
    for file in sorted([*folder.glob("*.bin"), *folder.glob("*.safetensors")]):
        files[file.name] = {}
        for name, tensor in (torch.load if file.suffix == ".bin" else load_file)(file).items():
            seed = seeds[first_names[parameters[name]]]
            files[file.name][name] = [list(tensor.shape), *([] if seed == f"trained.{name}" else [seed])]
    return files


@torch.no_grad()
def answer(model, task, inputs, mask_id):
    inputs = {key: torch.tensor([row]) for key, row in inputs.items()}
    ids = inputs["input_ids"]
    if task == "text-generation":
        tokens = []
        for _ in range(NEW_TOKENS):
            logprob, token = model(input_ids=ids, use_cache=False).logits[0, -1].log_softmax(-1).max(0)
            tokens.append([int(token), float(logprob)])
            ids = torch.cat([ids, token.view(1, 1)], dim=1)
        return tokens
    outputs = model(**inputs)
    if task == "question-answering":
        return [outputs.start_logits[0].tolist(), outputs.end_logits[0].tolist()]
    if task == "fill-mask":
        logprobs, tokens = outputs.logits[ids == mask_id][0].log_softmax(-1).topk(5)
        return list(zip(tokens.tolist(), logprobs.tolist(), strict=True))
    if task == "token-classification":
        logprobs, labels = outputs.logits[0].log_softmax(-1).max(-1)
        return list(zip(labels.tolist(), logprobs.tolist(), strict=True))
    return outputs.logits[0].tolist()


def run(case, job):
    print(case, flush=True)  # shown if it fails
    result = {"tensors": make(job)} if "method" in job else {}
    if job.get("only_make"):
        return result
    model, report = fresh_model(job), {}
    options = {"use_safetensors": True} if job.get("safetensors") else {}
    name = model.load_adapter(job["folder"], set_active=True, loading_info=report, **options)
    assert not any(report.values()), report
    if name in getattr(model, "heads", ()):
        result["labels"] = [label for _, label in sorted((model.get_labels_dict(name) or {}).items())]
    answers = [answer(model.eval(), job["task"], inputs, job["mask_id"]) for inputs in job["inputs"]]
    return result | {"answers": answers}


if __name__ == "__main__":
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    logging.getLogger("adapters").setLevel(logging.ERROR)
    jobs = json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[2]).write_text(json.dumps({name: run(name, job) for name, job in jobs.items()}))
