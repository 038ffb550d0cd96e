"""The routes that OpenAI's clients call."""

from loramux.api.rest.openai import chat, completions, embeddings, models, responses

ROUTERS = [chat.ROUTER, responses.ROUTER, completions.ROUTER, embeddings.ROUTER, models.ROUTER]
