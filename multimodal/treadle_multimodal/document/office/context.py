"""What the readers keep while they read one file: its use of the limits, and its notices."""

from collections import Counter

from treadle_multimodal.document.office.blocks import Block, joined, plain
from treadle_multimodal.document.sections import Section, SectionedDocument
from treadle_multimodal.image.picture import picture_format
from treadle_multimodal.io.policy import MediaPolicy
from treadle_types.errors import MediaError

MAX_CELLS = 1_000_000  # in all of a file's tables, with the empty ones that come before a value in its row
MAX_CHARACTERS = 64_000_000  # a small file can show one long string many times


class ReadContext:
    """Collects one file's sections and notices, and refuses the file once it passes a limit."""

    def __init__(self, name: str, policy: MediaPolicy) -> None:
        self.name = name
        self.policy = policy
        self._sections: list[Section] = []
        self._notices: list[str] = []
        self._left_out: Counter[str] = Counter()
        self._cells = self._characters = 0

    @property
    def document(self) -> SectionedDocument:
        return SectionedDocument(self._sections, self._notices)

    def add_section(self, name: str | None, blocks: list[Block]) -> None:
        """Adds a section, with a notice of all that was left out since the last one."""
        self.count_characters(sum(len(block) for block in blocks if isinstance(block, str)))
        self._sections.append(Section(name, joined(blocks)))
        if self._left_out:
            counted = ", ".join(f"{n:,} {kind.format(s='s' * (n > 1))}" for kind, n in self._left_out.items())
            self.notice(f"{f'in {name}, ' if name else ''}not read: {counted}")
            self._left_out.clear()

    def notice(self, text: str) -> None:
        self._notices.append(f"{self.name}: {text}")

    def leave_out(self, description: str, count: int = 1) -> None:
        """Counts something that is not read. `description` has `{s}` where its plural does, as in "hidden row{s}"."""
        if count:
            self._left_out[description] += count

    def leave_out_value(self, value: object) -> None:
        """Counts a cell's value that is shown as no text, unless it is blank or zero, which formats often hide."""
        self.leave_out("value{s} hidden by a number format", bool(value and plain(str(value)).strip("0.")))

    def picture(self, data: bytes | None) -> list[Block]:
        """The blocks for a picture's file, which is None if the document only links to it."""
        if data is None:
            self.leave_out("linked picture{s}")
        elif not picture_format(data[:4096]):
            self.leave_out("picture{s} in a format such as EMF or SVG")
        else:
            return [data]
        return []

    def count_cells(self, count: int) -> None:
        self.check_cells(count)
        self._cells += count

    def check_cells(self, count: int) -> None:
        """Refuses the file if that many more cells would pass the limit."""
        if self._cells + count > MAX_CELLS:
            raise self.over_limit(f"{MAX_CELLS:,} cells")

    def count_characters(self, count: int) -> None:
        self.check_characters(count)
        self._characters += count

    def check_characters(self, count: int) -> None:
        if self._characters + count > MAX_CHARACTERS:
            raise self.over_limit(f"{MAX_CHARACTERS:,} characters")

    def over_limit(self, limit: str) -> MediaError:
        return MediaError(f"{self.name} holds more than the limit of {limit}; split it into smaller files")
