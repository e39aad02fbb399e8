"""Compact JSON and random ids, as both replies and stored rows have them."""

import json
import secrets

compact = json.JSONEncoder(separators=(",", ":")).encode


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
