import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle.types.confidence import confidence


def placed(*tokens):
    """The text and certainty of (text, probability) pairs; None is a forced token."""
    text, certainty = "", []
    for piece, probability in tokens:
        if probability is not None:
            certainty.append((len(text), len(text) + len(piece), probability))
        text += piece
    return text, certainty


def test_a_leaf_is_the_product_of_its_own_tokens():
    text, certainty = placed(
        ('{"', 0.1), ('a/b~": "', None), ("Old", 0.5), (" Mill", 0.8), ('",', 0.5), (' "', 0.1), ('n": [', None),
        ("1", 0.9), ("2", 0.5), (",", 0.5), (" true", 0.7), (", ", 0.1), ("[]", 0.3), ("]}", 0.1),
    )  # fmt: skip
    expected = {"/a~1b~0": 0.2, "/n/0": 0.225, "/n/1": 0.7, "/n/2": 0.3}
    assert confidence(text, certainty, is_json=True) == pytest.approx(expected)


def leaves(value, pointer=""):
    if not (isinstance(value, dict | list) and value):
        return [pointer]
    items = value.items() if isinstance(value, dict) else enumerate(value)
    steps = ((str(key).replace("~", "~0").replace("/", "~1"), item) for key, item in items)
    return [leaf for step, item in steps for leaf in leaves(item, f"{pointer}/{step}")]


TEXT = st.text('a"\\/~,:[]{} \né😀', max_size=5)
VALUES = st.recursive(
    st.none() | st.booleans() | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=10,
)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(VALUES, st.sampled_from([None, 1]), st.booleans())
def test_every_leaf_has_a_pointer(value, indent, ascii):
    text = json.dumps(value, indent=indent, ensure_ascii=ascii)
    assert list(confidence(text, [], is_json=True)) == leaves(value)
