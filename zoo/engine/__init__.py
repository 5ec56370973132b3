"""Requests, and the one engine that answers them: scheduling, prefixes, sampling and grammars."""
