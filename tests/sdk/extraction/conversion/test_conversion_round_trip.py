"""What Babel prints in a locale is read back exactly, and no text makes the conversion fail."""

import datetime
import random
from decimal import Decimal

import pytest
from babel import Locale
from babel.dates import format_date, format_time
from babel.numbers import format_currency, format_decimal, get_territory_currencies

from treadle.extraction.conversion import conventions_of, find_currencies, find_dates, find_numbers, find_times

LOCALES = """
    ar_EG bg_BG bn_BD ca_ES cs_CZ da_DK de_AT de_CH de_DE el_GR en_AU en_CA en_GB en_IN en_US en_ZA es_AR es_ES es_MX
    et_EE fi_FI fr_CA fr_CH fr_FR he_IL hi_IN hr_HR hu_HU id_ID it_IT ja_JP ko_KR lt_LT lv_LV ms_MY nb_NO nl_NL pl_PL
    pt_BR pt_PT ro_RO ru_RU sk_SK sl_SI sr_RS sv_SE sw_KE ta_IN th_TH tr_TR uk_UA vi_VN zh_CN zh_TW
""".split()


def values(find, text, conventions):
    return [(printed.value, printed.doubt) for printed in find(text, conventions)]


@pytest.mark.parametrize("locale", LOCALES)
def test_round_trip(locale):
    chance = random.Random(locale)
    conventions = conventions_of("", locale)
    [currency, *_] = get_territory_currencies(Locale.parse(locale).territory, datetime.date(2024, 1, 1))
    for month in range(1, 13):
        date = datetime.date(chance.randint(2001, 2030), month, chance.randint(1, 28))
        for length in ("short", "medium", "long", "full"):
            text = format_date(date, length, locale)
            assert values(find_dates, text, conventions) == [(date, "")], text

        time = datetime.time(chance.randrange(24), chance.randrange(60), chance.randrange(60))
        text = f"{date:%d.%m.%Y} {format_time(time, 'medium', locale=locale)}"
        assert values(find_times, text, conventions) == [(time, "")], text

        number = Decimal(chance.randint(-(10 ** chance.randint(1, 10)), 10**6)).scaleb(-chance.randint(0, 3))
        text = format_decimal(number, locale=locale, numbering_system="default")
        assert values(find_numbers, text, conventions) == [(number, "")], text

        amount = round(number, 2) or Decimal(1)
        for kind in ("standard", "accounting"):
            text = format_currency(amount, currency, locale=locale, format_type=kind, currency_digits=False)
            assert values(find_numbers, text, conventions) == [(amount, "")], text
            assert values(find_currencies, text, conventions) == [(currency, "")], text


def test_any_text_gives_spans_of_itself():
    chance = random.Random(0)
    pieces = [
        *"0123456789 .,-/:'()|\n$€+T\0\u00a0\u066b−²٣年\ud800",
        "12",
        "000",
        "2018",
        "Mar",
        "RM",
        "PM",
        "Tel ",
        "EUR",
    ]
    for _ in range(1500):
        text = "".join(chance.choices(pieces, k=chance.randint(1, 25)))
        conventions = conventions_of(text)
        for find in (find_dates, find_times, find_numbers, find_currencies):
            assert all(found.text == text[found.start : found.end] != "" for found in find(text, conventions)), text
