"""Takes out the HTML that Outlook stores inside RTF, as the only formatted body of most mails ([MS-OXRTFEX])."""

import re

from treadle_multimodal.document.office.rtf.markup import ESCAPED_BYTES, TOKEN, as_text

HTML_DESTINATION = re.compile(r"(?<=\{)\\\*\\htmltag\d* ?")


def encapsulated_html(data: bytes) -> str:
    """The HTML is the text and the `htmltag` groups, without what `htmlrtf` marks as only for readers of RTF."""
    pieces: list[str] = []
    is_rtf_only = [False]  # for each open group
    for token in TOKEN.finditer(HTML_DESTINATION.sub(lambda _: r"\htmlrtf0 ", data.decode("latin-1"))):
        text, word = token[0], token[1]
        if text == "{":
            is_rtf_only.append(is_rtf_only[-1])
        elif text == "}" and len(is_rtf_only) > 1:
            is_rtf_only.pop()
        elif word == "htmlrtf":
            is_rtf_only[-1] = token[2] != "0"
            continue
        elif is_rtf_only[-1] and word != "f":  # a font also sets the encoding of what follows
            continue
        elif word == "line":
            pieces.append("<br>")
            continue
        pieces.append(f"{text.rstrip()} " if word else text.translate(ESCAPED_BYTES))
    return as_text("".join(pieces))
