import json
import random
from decimal import Decimal

import pytest

from tests.engine.grammar.walking import program_of, takes, wander
from treadle.structured.grammar import Grammar
from treadle_types.grammar import Json

EDGES = [0, 1, -1, 9, 10, 99, 100, 255, -128, 0.1, 0.05, -0.5, 1.5, 99.99, 1e-7, 1e-30, 2**63 - 1, 1e21, -1e100]


@pytest.mark.parametrize("seed", range(60))
def test_a_range_is_exact(seed):
    rng = random.Random(seed)
    low, high = sorted(rng.sample(EDGES, 2))
    kind = rng.choice(["integer", "number"]) if high - low > 2 else "number"
    above, below = rng.random() < 0.5, rng.random() < 0.5
    schema = {"type": kind, "exclusiveMinimum" if above else "minimum": low}
    schema["exclusiveMaximum" if below else "maximum"] = high

    def inside(n):
        return (n > low if above else n >= low) and (n < high if below else n <= high)

    program = program_of(Json(json.dumps(schema)))
    near = [edge + step for edge in (*EDGES, low, high) for step in (0, 1, -1, 0.001, -0.001)]
    for number in near + [rng.uniform(low, high) for _ in range(20)]:
        expected = inside(number) and (kind == "number" or isinstance(number, int))
        if not (isinstance(number, float) and abs(number) == 2**63):  # its repr is another number
            assert takes(program, json.dumps(number)) == expected, (schema, number)
    for _ in range(20):
        assert inside(json.loads(wander(program, rng))), schema


@pytest.mark.parametrize("step", ["2", "3", "7", "60", "100", "0.01", "0.25", "1.5"])
def test_multiples_are_exact_in_decimal(step):
    grammar = Grammar.from_schema({"type": "number", "multipleOf": json.loads(step)})
    assert grammar.unenforced == []
    for number in [Decimal(n) / scale for n in range(-30, 430, 5) for scale in (1, 100, 1000)]:
        assert grammar.accepts(f"{number:f}") == (number % Decimal(step) == 0), number


def test_digit_runs_are_bounded_and_floats_stay_finite():
    grammar = Grammar.from_schema({"type": "number"})
    assert all(map(grammar.accepts, [str(2**64), "0.1234567890123456789", "1e+308", "-2.5E-300", "0.0", "-0.0"]))
    assert not any(map(grammar.accepts, ["1" * 21, "0." + "1" * 21, "1e309", "01", "1.", ".5", "NaN", "+1"]))


def test_a_text_that_rounds_to_an_excluded_bound_is_blocked():
    grammar = Grammar.from_schema({"type": "number", "exclusiveMaximum": 1})
    assert grammar.accepts("0.9999999999999999")
    assert not grammar.accepts("0.99999999999999999")
