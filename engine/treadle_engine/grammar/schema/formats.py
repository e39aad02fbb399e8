"""The values of `format` that JSON Schema defines, as patterns. Any other is an annotation, as the standard says."""

_HEX = "[0-9A-Fa-f]"
_WIDE = r"\u00a0-\U0010ffff"

# RFC 3339, less the year 0 and leap seconds, which most date libraries refuse.
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|(\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_LOCAL_TIME = rf"{_CLOCK}:[0-5]\d(\.\d{{1,12}})?"
_TIME = f"{_LOCAL_TIME}([Zz]|[+-]{_CLOCK})"
_N = r"\d{1,12}"
_HOURS = f"T({_N}H({_N}M)?({_N}S)?|{_N}M({_N}S)?|{_N}S)"
_DURATION = f"P(({_N}Y({_N}M)?({_N}D)?|{_N}M({_N}D)?|{_N}D)({_HOURS})?|{_HOURS}|{_N}W)"

_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"({_OCTET}\.){{3}}{_OCTET}"
_H = _HEX + "{1,4}"
_POINTER = "(/([^~/]|~[01])*)*"


def _ipv6() -> str:
    def before(maximum: int) -> str:
        return f"(({_H}:){{0,{maximum - 1}}}{_H})?::" if maximum else "::"

    last_two = f"({_H}:{_H}|{_IPV4})"
    shortened = [f"{before(n)}({_H}:){{{5 - n}}}{last_two}" for n in range(6)]
    return "(" + "|".join([f"({_H}:){{6}}{last_two}", *shortened, before(6) + _H, before(7)]) + ")"


def _hostname(also_allowed: str = "", length: str = "{0,61}") -> str:
    label = f"[A-Za-z0-9{also_allowed}]([A-Za-z0-9{also_allowed}-]{length}[A-Za-z0-9{also_allowed}])?"
    return rf"{label}(\.{label})*"


def _email(also_allowed: str = "") -> str:
    word = f"[A-Za-z0-9!#$%&'*+/=?^_`{{|}}~{also_allowed}-]+"
    return rf"{word}(\.{word})*@({_hostname(also_allowed, '*')}|\[{_IPV4}\])"


def _uri(also_allowed: str = "", relative: bool = False) -> str:
    """RFC 3986."""

    def char(extra: str) -> str:
        return f"([A-Za-z0-9._~!$&'()*+,;={extra}{also_allowed}-]|%{_HEX}{_HEX})"

    path = f"(/{char(':@/')}*)?"
    rooted = rf"//({char(':')}*@)?(\[{_ipv6()}\]|{char('')}*)(:\d{{0,5}})?{path}|/({char(':@')}{char(':@/')}*)?"
    absolute = f"[A-Za-z][A-Za-z0-9+.-]*:({rooted}|{char(':@')}{char(':@/')}*)?"
    start = f"({absolute}|{rooted}|{char('@')}+{path})?" if relative else absolute
    return rf"{start}(\?{char(':@/?')}*)?(#{char(':@/?')}*)?"


_VARIABLE = rf"([\w.]|%{_HEX}{_HEX})+(:[1-9]\d{{0,3}}|\*)?"

FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "time-local": _LOCAL_TIME,  # these two are OpenAPI's
    "date-time-local": f"{_DATE}[Tt]{_LOCAL_TIME}",
    "duration": _DURATION,
    "email": _email(),
    "idn-email": _email(_WIDE),
    "hostname": "(?=.{1,253}$)" + _hostname(),
    "idn-hostname": "(?=.{1,253}$)" + _hostname(_WIDE),
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "uri": _uri(),
    "uri-reference": _uri(relative=True),
    "iri": _uri(_WIDE),
    "iri-reference": _uri(_WIDE, relative=True),
    "uri-template": rf"""([^\x00-\x20"'%<>\\^`{{|}}\x7f]|%{_HEX}{_HEX}|\{{[+#./;?&]?{_VARIABLE}(,{_VARIABLE})*\}})*""",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(0|[1-9]\d{{0,8}})(#|{_POINTER})",
}
VALIDATED_FORMATS = {"regex"}  # no pattern describes patterns
