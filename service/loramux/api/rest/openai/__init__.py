"""The routes that OpenAI's clients call."""

from loramux.api.rest.openai import chat, completions, embeddings, models

ENDPOINTS = [chat.ENDPOINT, completions.ENDPOINT, embeddings.ENDPOINT, *models.ENDPOINTS]
