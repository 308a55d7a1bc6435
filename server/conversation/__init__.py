"""Conversations with functions and thinking: into the model's own markup, and back out of it."""
