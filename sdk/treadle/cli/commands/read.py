"""`treadle read`: print a document's text as a text model is shown it."""

import json
from argparse import Namespace
from typing import Any

from treadle.cli.console import SOME_FAILED, notice, printable
from treadle.cli.inputs import POLICY, check_flags, find_input
from treadle.cores.loading import open_core
from treadle.cores.reading import Contents, MediaReader
from treadle.reading.documents import as_document, read_document
from treadle_types.errors import MediaError

BOX_DIGITS = 4  # a ten-thousandth of a page is less than a pixel


def run(args: Namespace) -> int:
    check_flags(args)
    try:
        document = as_document(find_input(args.file, args.password), args.pages, args.password, args.encoding)
        contents = read_document(MediaReader(args.reader, POLICY, open_core), document)
    except MediaError as error:
        notice(error)
        return SOME_FAILED
    for message in contents.notices:
        notice(message)
    print(_as_json(contents) if args.json else printable(contents.text).removesuffix("\n"))
    return 0


def _as_json(contents: Contents) -> str:
    pages: list[dict[str, Any]] = [
        {
            "number": page.number,
            "attachment": page.attachment,
            "section": page.section,
            "text": page.text,
            "words": [
                {"text": word.text, "box": [round(edge, BOX_DIGITS) for edge in word.box]} for word in page.words
            ],
        }
        for page in contents.pages
    ]
    record = {"file": contents.name, "text": contents.text, "pages": pages, "notices": list(contents.notices)}
    # JSON escapes only the first 32 control characters, and a terminal obeys these too.
    return json.dumps(record, ensure_ascii=False).translate({code: f"\\u{code:04x}" for code in range(0x7F, 0xA0)})
