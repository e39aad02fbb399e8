"""The tokens that a model has no choice but to write, split as its tokenizer would split them."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection

from treadle_engine.grammar.expressions.derive import Derivatives
from treadle_engine.grammar.expressions.expr import NOTHING, Expr
from treadle_engine.grammar.vocabulary import Vocabulary

_MAX_CHARACTERS = 512  # at one go, so that a step stays short


def forced_tokens(
    expr: Expr, derivatives: Derivatives, markers: Collection[int], vocabulary: Vocabulary
) -> tuple[int, ...]:
    """The tokens that must come next under `expr`. `markers` are the token ids that it matches by id."""
    forced: list[int] = []
    text = ""
    for _ in range(_MAX_CHARACTERS):
        moves = list(derivatives.moves(expr))
        for token in markers:
            if (rest := derivatives.after(expr, ~token)) is not NOTHING:
                moves.append((~token, ~token, rest))
        if expr.nullable or len(moves) != 1 or moves[0][0] != moves[0][1]:
            break
        symbol, _, expr = moves[0]
        if symbol >= 0:
            text += chr(symbol)
        else:
            forced, text = [*forced, *vocabulary.encode(text), ~symbol], ""
    # Where a longer token could reach past the forced text, such as ` "$` for ` "`, the choice is the model's.
    tail = text.encode()
    for token in vocabulary.encode(text):
        if _may_reach_past(tail, expr, derivatives, vocabulary.in_order):
            break
        forced.append(token)
        tail = tail[len(vocabulary.spellings[token]) :]
    return tuple(forced)


def _may_reach_past(start: bytes, expr: Expr, derivatives: Derivatives, in_order: list[bytes]) -> bool:
    """Whether some token is `start` and then text that `expr` may begin with."""
    index = bisect_right(in_order, start)
    while index < len(in_order) and (spelled := in_order[index]).startswith(start):
        rest, length = expr, len(start)
        while length < len(spelled) and spelled[length] < 0x80 and rest is not NOTHING:
            rest, length = derivatives.after(rest, spelled[length]), length + 1
        if rest is not NOTHING and (
            length == len(spelled) or any(high >= 0x80 for _, high, _ in derivatives.moves(rest))
        ):
            return True
        # Skip every token that goes wrong in the same way.
        index = bisect_left(in_order, spelled[:length] + b"\xff", index + 1)
    return False
