"""A client and a server of different releases must agree on the remote protocol's tags and field names."""

import json
from pathlib import Path
from typing import get_args

from treadle.cores.remote import codec, requests, wire


def collect_fields(hint, found):
    for tag, kind in codec._classes_by_tag(hint).items():
        if tag not in found:
            found[tag] = set(codec._defaults(kind))
            for name in found[tag]:
                collect_fields(requests._WIRE_TYPES.get(name) or codec._hint(kind, name), found)
    for argument in get_args(hint):
        collect_fields(argument, found)
    return found


def test_every_tag_and_field_of_version_1_is_still_read():
    pinned = json.loads(Path(__file__).with_name("wire_v1.json").read_bytes())
    found = collect_fields(requests.AnyRequest | wire.UpdateBatch | wire.Failure, {})
    missing = {tag: set(names.split()) - found.get(tag, set()) for tag, names in pinned.items()}
    assert {tag: names for tag, names in missing.items() if names} == {}
