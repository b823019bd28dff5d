"""Conversations to ids: the chat template, and which tokens are the assistant's."""
