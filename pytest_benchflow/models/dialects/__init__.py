"""The formats of the four model APIs: reading their requests and replies, and translating between them.

A dialect is one of those formats: Anthropic Messages, OpenAI Chat Completions, OpenAI Responses or Gemini.
"""
