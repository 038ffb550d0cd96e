"""The routes that OpenAI's clients call."""

from loramux.api.rest.openai import chat, completions, models

ENDPOINTS = [chat.ENDPOINT, completions.ENDPOINT, *models.ENDPOINTS]
