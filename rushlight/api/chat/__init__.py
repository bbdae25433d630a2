"""Conversations, and keeping them on disk."""
