"""A value's confidence falls where the mask overrode the model, and not where it only changed the layout."""

import pytest

from treadle import LLM
from treadle.types.confidence import confidence, leaf_certainty
from treadle.types.overrides import Alternative, AnswerToken


def confidence_if(answer, wanted, allowed=False):
    """Tokens are split at `|`. In place of the one marked `*`, the model gave 0.9 to `wanted`."""
    text, tokens = "", []
    for piece in answer.split("|"):
        start, text = len(text), text + piece.removeprefix("*")
        doubt = (0.1 if allowed else 1.0, 0.1, [Alternative(wanted, 0.9, allowed)]) if "*" in piece else (1.0, 1.0)
        tokens.append(AnswerToken(start, len(text), *doubt))
    return list(confidence(text, leaf_certainty(text, tokens), is_json=True).values())


@pytest.mark.parametrize(
    ("answer", "wanted"),
    [
        ('{"a":| "|23|*01|-01-18|"}', "/"),
        ('{"a":| "|2018|*-|01|"}', "/"),
        ('{"a":| "|Old|*"}', " Mill"),
        ('{"a":| "|Old|* Ltd|"}', '",\n'),
        ('{"a":| "|*card|"}', "cheque"),
        ('{"a":| "|car|*ds|"}', '"'),
        ('{"a":|* "|x|"}', " null"),
        ('{"a":|* |12|}', ' "$'),
        ('{"a":|* null|}', ' "'),
        ('{"a":| |*"|1|2|"}', "7"),
        ('{"a":|* |12|}', " null"),
        ('{"a":|* true|}', " "),
        ('{"a":| |*12|}', "$"),
        ('{"a":| |12|*}', "."),
        ('{"a":| |12|*}', "0"),
        ('{"a":| |12|*}', " "),
        ('{"a":| |12|*5|}', "\n"),
        ('{"a":| |1|*.|25|}', ","),
        ('{"a":| |1|,|* "|b":| "x"}', "250"),
        ('{"a":|* []|}', ' ["'),
        ("*12", "null"),
    ],
)
def test_an_override_lowers_its_own_value_only(answer, wanted):
    first, *others = confidence_if(answer, wanted)
    assert first == pytest.approx(0.1) and all(other == 1 for other in others)


@pytest.mark.parametrize(
    ("answer", "wanted"),
    [
        ('*{"|a":| "x"}', "```"),
        ("*12", "```"),
        ("*true", "The"),
        ("12|*", "\n"),
        ('{"a":|* "|x|"}', "\n  "),
        ('{"a":|* "|x|"}', '"'),
        ('{"a":|* "|12|"}', " "),
        ('{"a":| |*"|1|2|"}', "1"),
        ('{"a":|* |12|}', "\n"),
        ('{"a":|* |12|}', "1"),
        ('{"a":|* true|}', "true"),
        ('{"a":| "|x|*",| "b":| 1}', '",\n'),
        ('{"a":| "|x|*.|",| "b":| 1}', '.",\n'),
        ('{"a":| "|x|*"}', '",'),
        ('{"a":| "|x|",| "|*b|":| 1}', "other"),
        ('{"a":| "|*usd|"}', "US"),
        ('{"a":| "|*cash|"}', " cash"),
        ('{"a":| |12|*}', ","),
        ('{"a":| |12|*}', "\n"),
        ('{"a":| |12|*}', ""),
        ('{"a":| |12|,|* "|b":| 1}', "\n"),
        ("[|1|,|* |2|]", "2"),
    ],
)
def test_layout_does_not_lower_it(answer, wanted):
    assert min(confidence_if(answer, wanted)) == pytest.approx(1)


@pytest.mark.parametrize(
    ("answer", "wanted", "expected"),
    [
        ('{"a":| "|*Old|"}', "New", 0.1),
        ('{"a":| "|*Old|"}', "O", 0.1),
        ('{"a":| "|*Old|"}', "OLD", 0.1),
        ('{"a":|* null|}', " ", 0.1),
        ('{"a":|* "|x|"}', " ", 0.1),
        ('{"a":| |*"|12|"}', "null", 0.1),
        ('{"a":| "|x|*"}', '"', 1),
        ('{"a":|* ["|x|"]}', " [", 1),
        ('{"a":| |12.5|*}', "0", 1),
        ('{"a":| |12.5|*0|}', "}", 1),
        ('{"a":| |12.|*0|5|}', "00", 0.1),
    ],
)
def test_among_allowed_tokens_only_another_value_is_doubt(answer, wanted, expected):
    assert confidence_if(answer, wanted, allowed=True) == [pytest.approx(expected)]


@pytest.mark.parametrize("wrapper", [' "', '{"', " ["])
@pytest.mark.parametrize(("sure", "expected"), [(1, 1), (0.5, 0.25)])
def test_a_wrapper_counts_against_a_value_as_far_as_the_value_is_in_doubt(wrapper, sure, expected):
    tokens = [AnswerToken(5, 6, 1, 0, [Alternative(wrapper, 1, False)]), AnswerToken(6, 7, sure, sure)]
    assert leaf_certainty('{"a": 7}', tokens) == [(6, 7, pytest.approx(expected))]


def test_a_real_model_is_sure_of_what_it_copied_and_not_of_what_was_bent():
    def read(printed, total, shop):
        fields = {"shop": {"type": "string", **shop}, "date": {"type": "string", "format": "date"}}
        fields["total"] = {"type": "number"}
        schema = {"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False}
        return llm.chat(f"Shop: Old Mill Bakery\nDate: {printed}\nTotal: {total}", schema=schema, max_tokens=60)

    with LLM("HuggingFaceTB/SmolLM2-135M-Instruct", quantization="int8") as llm:
        plain, bent = read("2018-01-23", "12.50", {}), read("23/01/2018", "unknown", {"maxLength": 8})
    assert plain.parsed == {"shop": "Old Mill Bakery", "date": "2018-01-23", "total": 12.5}
    assert min(plain.confidence.values()) > 0.8
    assert bent.confidence["/shop"] < 0.05 and bent.confidence["/total"] < 0.3
    assert bent.parsed["date"] == "2018-01-23" or bent.confidence["/date"] < 0.05
