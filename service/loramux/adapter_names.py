"""The files that make up an adapter, by their paths in its folder. Nothing else of an upload is opened."""

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
PICKLED_WEIGHTS = "adapter_model.bin"
# AdapterHub's format has the same CONFIG. Of two weights files, the first one present is read.
ADAPTERHUB_WEIGHTS = ("adapter.safetensors", "pytorch_adapter.bin")
HEAD_CONFIG = "head_config.json"
HEAD_WEIGHTS = ("model_head.safetensors", "pytorch_model_head.bin")
FUSION_CONFIG = "adapter_fusion_config.json"  # known only to be refused
MODEL_CONFIG = "config.json"
CHAT_TEMPLATE = "chat_template.jinja"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    CHAT_TEMPLATE,
    TOOL_TEMPLATE,
)
# sentence-transformers saves each module in a folder that is named after its place and its kind.
_MODULE_FILES = (
    "Pooling/config.json",
    "Dense/config.json",
    "Dense/model.safetensors",
    "Normalize/config.json",
)
EMBEDDING_FILES = (
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_bert_config.json",
    *(f"{place}_{file}" for place in range(1, 8) for file in _MODULE_FILES),
)
SETTINGS_FILES = (
    *TOKENIZER_FILES,
    "generation_config.json",
    *EMBEDDING_FILES,
)  # These are stored as they came.
