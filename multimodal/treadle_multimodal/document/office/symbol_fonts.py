"""Text in the fonts whose letters are drawn as other characters, such as the check boxes of Wingdings."""

from treadle_multimodal.document.office.blocks import CHECKED, UNCHECKED

SYMBOL_FROM_20 = " !∀#∃%&∋()*+,-./0123456789:;<=>?≅ΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ[∴]⊥_‾αβχδεφγηιϕκλµνοπθρστυϖωξψζ{|}∼"
SYMBOL_FROM_A0 = "€ϒ′≤⁄∞ƒ♣♦♥♠↔←↑→↓°±″≥×∝∂•÷≠≡≈…|—↵ℵℑℜ℘⊗⊕∅∩∪⊃⊇⊄⊂⊆∈∉∠∇®©™∏√⋅¬∧∨⇔⇐⇑⇒⇓◊⟨®©™∑"
FONTS = {
    "Symbol": dict([*enumerate(SYMBOL_FROM_20, 0x20), *enumerate(SYMBOL_FROM_A0, 0xA0)]),
    "Wingdings": dict.fromkeys(b"\xfe\xfdx", CHECKED) | dict.fromkeys(b"\xa8opqr", UNCHECKED) | {0xFB: "✗", 0xFC: "✓"},
    "Wingdings 2": dict.fromkeys(b"QRST", CHECKED) | {0xA3: UNCHECKED, 0x4F: "✗", 0x50: "✓"},
    "Wingdings 3": {},
    "Webdings": {0x61: "✓", 0x63: UNCHECKED, 0x72: "✗"},
}
PRIVATE_CODES = range(0xF020, 0xF100)  # Office also stores a symbol as its code plus 0xF000


def in_font(text: str, font: str) -> str:
    """Returns the characters that a font draws for a text. A symbol that is only an ornament is a bullet."""
    if (symbols := FONTS.get(font)) is None:
        return text
    codes = (code & 0xFF if code in PRIVATE_CODES else code for code in map(ord, text))
    return "".join(symbols.get(code, "•") if 0x20 < code <= 0xFF else chr(code) for code in codes)
