"""Decides whether a document is read in parts, asks about each, and checks the merged answer."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from treadle.concurrency.flow import Task, in_thread
from treadle.concurrency.gather import gather
from treadle.extraction.checks.checker import ValueChecker
from treadle.extraction.checks.line_items import check_line_items
from treadle.extraction.grounding.grounder import Grounder
from treadle.extraction.inputs import ShownInput
from treadle.extraction.parts.cutting import Part, cut, estimate_tokens, whole_part
from treadle.extraction.parts.lists import PartAnswer
from treadle.extraction.parts.merging import PartMerger
from treadle.extraction.prompting import prompts
from treadle.extraction.prompting.asking import Asker
from treadle.extraction.rows import ground_leaves
from treadle.extraction.schema.fields import Field, has_lists
from treadle.extraction.schema.pointers import KeyPath, join_pointer
from treadle.extraction.sources import Span
from treadle.extraction.values import Leaf, leaves_of, parse_answer
from treadle.types.reply import Reply
from treadle_types.errors import ContextLengthError, OutputError, TreadleError

# Sizes are estimated tokens. docs/long-documents.md has the measurements behind those with lists.
MAX_WHOLE_SIZE, PART_SIZE = 8192, 4096
MAX_WHOLE_SIZE_WITH_LISTS, PART_SIZE_WITH_LISTS = 4096, 1536
MIN_PART_SIZE = 48
MAX_ANSWER_TOKENS = 4096  # beyond the form's own, so that a model that repeats itself is stopped
MAX_HALVINGS = 4  # of a part whose answer is cut off
MAX_FAILURES = 16  # of parts before any is read; then the fault is not in the parts
PARTS_AT_ONCE = 8
UNLIMITED_CONTEXT = 2**31 - 1  # a scripted model's, whose script has one answer for a document


class PartReader:
    """Reads one input in parts. `grounder` is for its whole text, and `question` lists the fields of `tree`."""

    def __init__(
        self,
        shown: ShownInput,
        grounder: Grounder,
        asker: Asker,
        tree: Field,
        question: str,
        judged: dict[str, bool],
    ) -> None:
        self._shown, self._grounder, self._tree, self._judged = shown, grounder, tree, judged
        self._source_text, self._has_lists = shown.source_text, has_lists(tree)
        self._whole = whole_part(self._source_text, self._has_lists)
        form_size = estimate_tokens(question)
        self._asker = asker.limited_to(MAX_ANSWER_TOKENS + 2 * form_size)
        self._max_whole_answer = MAX_ANSWER_TOKENS + 2 * (form_size + self._whole.size)
        free_tokens = asker.core.info.max_context - estimate_tokens(asker.prefix_text) - form_size
        self._size = max(min(PART_SIZE_WITH_LISTS if self._has_lists else PART_SIZE, free_tokens // 2), MIN_PART_SIZE)
        self._can_cut = shown.can_be_cut and asker.core.info.max_context < UNLIMITED_CONTEXT
        self._can_ask, self._has_read_any = False, False
        self._failures: list[tuple[Span, TreadleError]] = []

    @property
    def is_long(self) -> bool:
        """Whether parts give a better answer than the whole does, even if it fits."""
        limit = MAX_WHOLE_SIZE_WITH_LISTS if self._has_lists else MAX_WHOLE_SIZE
        return self._can_cut and self._whole.size > limit and not self._source_text.is_one_page

    def limited(self, asker: Asker) -> Asker:
        """An asker for the whole input, whose answer is limited by the text's size where parts could take over."""
        return asker.limited_to(self._max_whole_answer) if self._can_cut and self._source_text.is_complete else asker

    def may_help(self, error: TreadleError) -> bool:
        """Whether parts may succeed where the whole failed."""
        return self._can_cut and self._should_halve(self._whole, error, 0)

    @property
    def gaps(self) -> list[str]:
        """A reason for review for each stretch of the document that gave no answer."""
        reasons = (
            f"text{self._source_text.place(span)} could not be read, so values may be missing: {error}"
            for span, error in sorted(self._failures, key=lambda failure: failure[0])
        )
        return list(dict.fromkeys(reasons))

    def read(self, ask: Callable[[Asker], Task[Reply]]) -> Task[Any]:
        """The checked answer for the whole document. `ask` puts the form to the asker of a part."""
        parts = yield from in_thread(cut, self._source_text.text, self._whole, min(self._size, _half(self._whole)))
        answers = yield from gather((self._read(part, ask) for part in parts), PARTS_AT_ONCE, "part")
        if not (found := [part_answer for answer in answers for part_answer in answer]):
            raise self._failures[0][1]
        checker = ValueChecker(self._about(parts[0]), self._grounder, self._judged, self._can_ask)
        root = yield from PartMerger(self._asker, self._grounder, checker, self._size).merge(self._tree, found)
        yield from in_thread(check_line_items, root, self._grounder)
        leaves = list(leaves_of(root))
        for leaf in leaves:
            if not ((yield from checker.check_by_label(leaf)) or leaf.is_checked):
                yield from checker.check(leaf)
        yield from in_thread(checker.flag_doubts, leaves)
        return root

    def _read(self, part: Part, ask: Callable[[Asker], Task[Reply]], halvings: int = 0) -> Task[list[PartAnswer]]:
        """The part's answer or, if there is no room for that, those of its halves."""
        try:
            asker = self._about(part)
            return [PartAnswer((yield from self._checked(part, asker, (yield from ask(asker)))), part.body)]
        except (ContextLengthError, OutputError) as error:
            halves = cut(self._source_text.text, part, _half(part)) if self._should_halve(part, error, halvings) else []
            if len(halves) < 2:
                self._failures.append((part.body, error))
                if len(self._failures) >= MAX_FAILURES and not self._has_read_any:
                    raise
                return []
            halvings += isinstance(error, OutputError)
        found = []
        for half in halves:
            found += yield from self._read(half, ask, halvings)
        return found

    def _should_halve(self, part: Part, error: TreadleError, halvings: int) -> bool:
        is_full = isinstance(error, ContextLengthError) or (isinstance(error, AnswerCutOff) and halvings < MAX_HALVINGS)
        return is_full and part.size > MIN_PART_SIZE

    def _about(self, part: Part) -> Asker:
        is_first = part.body.start == self._whole.body.start
        text = prompts.tagged_document(self._source_text.shown(part.spans))
        return self._asker.about([*(self._shown.wordless if is_first else ()), text])

    def _checked(self, part: Part, asker: Asker, reply: Reply) -> Task[Any]:
        """Grounds and checks an answer in its own part, which the prefix cache still holds."""
        try:
            root = parse_answer(self._tree, parsed(reply))
        except ValueError as error:
            raise OutputError(f"the answer is invalid: {error}", reply.text) from None
        grounder = yield from in_thread(self._grounder.for_excerpt, part.spans)
        yield from in_thread(ground_leaves, root, grounder)
        self._can_ask |= reply.has_probabilities
        checker = ValueChecker(asker, grounder, self._judged, reply.has_probabilities)
        printed = {_element_path(leaf) for leaf in leaves_of(root) if leaf.is_printed and leaf.field.kind != "choice"}
        for leaf in leaves_of(root):
            leaf.confidence = reply.confidence.get(join_pointer(leaf.answer_path), 1.0)
            if (leaf.is_in_list and _element_path(leaf) in printed) or (yield from _belongs_to_part(leaf, checker)):
                yield from checker.check(leaf)
            if leaf.grounded:
                leaf.grounded = replace(leaf.grounded, spans=[_in_whole(span, part.spans) for span in leaf.spans])
        self._has_read_any = True
        return root


class AnswerCutOff(OutputError):
    """An answer was cut off, by the context or by a limit on its tokens."""


def parsed(reply: Reply) -> Any:
    """As `reply.parsed`, but an answer that was cut off raises `AnswerCutOff`."""
    if reply.finish_reason == "length":
        raise AnswerCutOff(str(reply.error), reply.text)
    return reply.parsed


def _belongs_to_part(leaf: Leaf, checker: ValueChecker) -> Task[bool]:
    """Whether a leaf can be checked in its part. A value that is missing there may be in another."""
    if leaf.is_printed:
        return True
    if leaf.field.kind == "choice":
        return leaf.answer is not None
    is_wanted = leaf.answer is not None or not (leaf.may_be_absent or leaf.is_in_list)
    return is_wanted and (yield from checker.is_judged(leaf))


def _element_path(leaf: Leaf) -> KeyPath:
    """The path of the outermost list's element that has the leaf."""
    indices = (position for position, key in enumerate(leaf.answer_path) if key.isdecimal())
    return leaf.answer_path[: next(indices, -1) + 1]


def _half(part: Part) -> int:
    """The size that cuts a part in two, with their overlap."""
    return max(part.size * 3 // 5, MIN_PART_SIZE // 2)


def _in_whole(span: Span, excerpted: Sequence[Span]) -> Span:
    """A span of an excerpt as a span of the whole text. One that runs from the header into the body keeps the body."""
    *headers, body = excerpted
    body_start = sum(header.end - header.start + 1 for header in headers)
    if span.end < body_start:
        return Span(span.start + headers[0].start, span.end + headers[0].start)
    return Span(max(span.start - body_start, 0) + body.start, span.end - body_start + body.start)
