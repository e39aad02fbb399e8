"""The languages that Whisper knows, by code and by name."""

import re

from treadle_types.errors import RequestError

NAMES = dict(
    entry.strip().split(" ", 1)
    for entry in """
    af afrikaans, am amharic, ar arabic, as assamese, az azerbaijani, ba bashkir, be belarusian, bg bulgarian,
    bn bengali, bo tibetan, br breton, bs bosnian, ca catalan, cs czech, cy welsh, da danish, de german, el greek,
    en english, es spanish, et estonian, eu basque, fa persian, fi finnish, fo faroese, fr french, gl galician,
    gu gujarati, ha hausa, haw hawaiian, he hebrew, hi hindi, hr croatian, ht haitian creole, hu hungarian,
    hy armenian, id indonesian, is icelandic, it italian, ja japanese, jw javanese, ka georgian, kk kazakh, km khmer,
    kn kannada, ko korean, la latin, lb luxembourgish, ln lingala, lo lao, lt lithuanian, lv latvian, mg malagasy,
    mi maori, mk macedonian, ml malayalam, mn mongolian, mr marathi, ms malay, mt maltese, my myanmar, ne nepali,
    nl dutch, nn nynorsk, no norwegian, oc occitan, pa punjabi, pl polish, ps pashto, pt portuguese, ro romanian,
    ru russian, sa sanskrit, sd sindhi, si sinhala, sk slovak, sl slovenian, sn shona, so somali, sq albanian,
    sr serbian, su sundanese, sv swedish, sw swahili, ta tamil, te telugu, tg tajik, th thai, tk turkmen, tl tagalog,
    tr turkish, tt tatar, uk ukrainian, ur urdu, uz uzbek, vi vietnamese, yi yiddish, yo yoruba, yue cantonese,
    zh chinese
    """.split(",")
)
_ALIASES = {"jv": "jw", "nb": "no", "iw": "he", "fil": "tl", "mandarin": "zh", "burmese": "my", "filipino": "tl"}
_CODES = {name: code for code, name in NAMES.items()} | {code: code for code in NAMES} | _ALIASES


def language_code(language: object) -> str | None:
    """The code of "de", "German" or "de-AT". None, "" and "auto" leave it to be detected."""
    if language is None or language in ("", "auto"):
        return None
    code = _CODES.get(re.split("[-_]", language.strip().lower())[0]) if isinstance(language, str) else None
    if code is None:
        raise RequestError(f"language must be a code such as 'en' or a name such as 'French', not {language!r:.60}")
    return code
