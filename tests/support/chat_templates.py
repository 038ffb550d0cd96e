"""Small chat templates in the forms of the main families, and a tiny adapter that has learnt one of them."""

import json
import random

import peft
import torch
from transformers import AutoTokenizer

from tests.support.models import fresh_model
from tests.support.tokenizers import CORPUS

_TOOLS = "{% for tool in tools or [] %}[tool] {{ tool.function.name }}\n{% endfor %}"
HERMES = _TOOLS + (
    "{% for m in messages %}[{{ m.role }}] {% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>"
    "{% endif %}{{ m.content }}{% for call in m.tool_calls or [] %}{{ '\\n' if m.content or not loop.first }}"
    "<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}{{ eos_token }}"
    "{{ '!!!' if m.role == 'tool' }}{% endfor %}{% if add_generation_prompt %}[assistant] "
    "{{ '<think></think>' if enable_thinking is false }}{% endif %}"
)
# Its prompt always opens the thinking.
ALWAYS_THINKS = HERMES.replace("{{ '<think></think>' if enable_thinking is false }}", "<think>\n")
LLAMA = _TOOLS + (
    "{% for m in messages %}[{{ m.role }}]\n{% if m.tool_calls %}"
    "{{ raise_exception('One call at a time.') if m.tool_calls | length > 1 }}"
    '{"name": "{{ m.tool_calls[0].function.name }}", "parameters": {{ m.tool_calls[0].function.arguments | tojson }}}'
    "{% else %}{{ m.content | trim }}{% endif %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n{% endif %}"
)
_MISTRAL = _TOOLS + (
    "{% for m in messages %}{% if m.role != 'assistant' %}[INST]{{ m.content }}[/INST]{% elif m.tool_calls %}"
    "{{ raise_exception('Ids have 9 characters.') if m.tool_calls[0].id | length != 9 }}CALLS{{ eos_token }}"
    "{% else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
MISTRAL = _MISTRAL.replace(
    "CALLS",
    "[TOOL_CALLS] [{% for call in m.tool_calls %}{{ (call.function | tojson)[:-1] }}, "
    '"id": "{{ call.id }}"}{{ ", " if not loop.last }}{% endfor %}]',
)
MISTRAL_ARGS = _MISTRAL.replace(
    "CALLS",
    "{% for call in m.tool_calls %}[TOOL_CALLS]{{ call.function.name }}[CALL_ID]{{ call.id }}[ARGS]"
    "{{ call.function.arguments | tojson }}{% endfor %}",
)
# It offers tools, and does not write earlier calls.
FORGETS_CALLS = _TOOLS + (
    "{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)
HERMES_RESPONSE = {
    "start_anchor": "[assistant] ",
    "fields": {
        "reasoning_content": {"open": "<think>", "close": "</think>"},
        "tool_calls": {"open": "<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json"},
        "content": {"repeats": True, "join": ""},
    },
}

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The weather in a city.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}
QUESTION = {"role": "user", "content": "what is the weather ?"}
# What the agent says when it has the tool, and then after the tool's answers.
THOUGHT, REMARK, CITIES, CONCLUSION = "one two", "hello", ["paris", "Zug"], "they were happy"


def make_agent(base_path, folder):
    """Trains for a few seconds, so that `auto` tool calls and thinking come from a model, and not from a mask."""
    torch.manual_seed(0)
    chance, words = random.Random(0), " ".join(CORPUS).split()
    tokenizer = AutoTokenizer.from_pretrained(base_path)
    tokenizer.chat_template = HERMES
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=32, lora_alpha=32, target_modules="all-linear", modules_to_save=["lm_head"]
    )
    model = peft.get_peft_model(fresh_model(base_path, "text-generation"), config)
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 4e-3)
    calls = [{"function": {"name": "weather", "arguments": {"city": city}}} for city in CITIES]
    first = {"role": "assistant", "reasoning_content": THOUGHT, "content": REMARK, "tool_calls": calls}
    for step in range(240):
        noise = " ".join(chance.sample(words, chance.randint(1, 4)))
        chat, reply = [chance.choice([QUESTION, {"role": "user", "content": noise}])], first
        if step % 3 == 2:
            earlier = first | {"reasoning_content": chance.choice([None, THOUGHT])}
            chat += [earlier, *[{"role": "tool", "content": noise}] * 2]
            reply = {"role": "assistant", "content": CONCLUSION}
        prompt, whole = (
            tokenizer.apply_chat_template(messages, [WEATHER], add_generation_prompt=asks, tokenize=False)
            for messages, asks in ((chat, True), ([*chat, reply], False))
        )
        given = tokenizer(prompt, add_special_tokens=False).input_ids
        written = tokenizer(f"</s>{whole.removeprefix(prompt)}", add_special_tokens=False).input_ids[1:]
        model(
            torch.tensor([given + written]), labels=torch.tensor([[-100] * len(given) + written])
        ).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(HERMES)
    return folder


def cities_of(calls):
    """From OpenAI's tool calls, as objects or as dicts."""
    functions = [call["function"] if isinstance(call, dict) else vars(call.function) for call in calls]
    assert {function["name"] for function in functions} == {"weather"}
    return [json.loads(function["arguments"])["city"] for function in functions]
