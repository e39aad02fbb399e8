"""Printed dates and times, and the evidence for the order of day and month."""

import datetime

import pytest

from treadle.extraction.conversion import check_locale, conventions_of, find_dates, find_times
from treadle.extraction.conversion.locales import eras
from treadle_types.errors import RequestError


def dates(text, locale=None):
    found = find_dates(text, conventions_of(text, locale))
    assert all(date.text == text[date.start : date.end] for date in found)
    return found


def readings(text, locale=None):
    """Give each date in ISO spelling, with a question mark if it is in doubt."""
    return " ".join(f"{date.value}{'?' if date.doubt else ''}" for date in dates(text, locale))


@pytest.mark.parametrize(
    "text",
    [
        "5. März 2023",
        "5. Maerz 2023",
        "5 Mrz 2023",
        "5 MARZ 2023",
        "March 5th, 2023",
        "March 5 , 2023",
        "Mar. 5, 2023",
        "Mar 5 '23",
        "the 5th day of March, 2023",
        "05-MAR-23",
        "05/Mar/2023:10:15:00",
        "5MAR2023",
        "05MAR23",
        "5 de marzo de 2023",
        "5 de març del 2023",
        "5 марта 2023 г.",
        "«05» марта 2023 г.",
        '"05" березня 2023 р.',
        "Marzo 5 de 2023",
        "Ngày (Date) 05 tháng (month) 03 năm (year) 2023",
        "5 marca 2023",
        "5. maaliskuuta 2023",
        "5 Μαρτίου 2023",
        "5 Mac 2023",
        "2023. március 5.",
        "2023-Mar-05",
        "2023年3月5日",
        "２０２３年０３月０５日",
        "2023년 3월 5일",
        "ngày 5 tháng 3 năm 2023",
        "٥ مارس ٢٠٢٣",
        "५ मार्च २०२३",
        "2023.03.05",
        "2023/3/5",
        "2023. 03. 05.",
        "20230305",
        "2023-03-05T10:15:00Z",
        "5.3.2023",
        "05. 03. 2023",
        "Datum05.03.23",
        "DateMarch 5, 2023",
        "Page 10 March 5, 2023",
        "March 5,\n2023",
    ],
)
def test_notations(text):
    assert readings(text) == "2023-03-05"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("27/11/24", "2024-11-27"),
        ("11/27/24", "2024-11-27"),
        ("27/11/85", "1985-11-27"),
        ("14-03-18 18:22", "2018-03-14"),
        ("14-03-1818:22", "2018-03-14"),
        ("Date:25/12/20188:13:39PM", "2018-12-25"),
        ("14/03/2018:22", "2018-03-14?"),
        ("25 /12/ 2018", "2018-12-25"),
        ("25/12/20 18", "2020-12-25?"),
        ("25 12 2018", "2018-12-25"),
        ("٢٥/١٢/٢٠١٨", "2018-12-25"),
        ("1er août 2014", "2014-08-01"),
        ("1 AOUT 2014", "2014-08-01"),
        ("Sept 9, 2021", "2021-09-09"),
        ("3. Jänner 2020", "2020-01-03"),
        ("Dziękujemy za zakupy i zapraszamy ponownie do naszego sklepu, 5 listopada 2023", "2023-11-05"),
        ("Datum 24-03-05 Summa 120,00 kr", "2005-03-24?"),
        ("01.07.2018-31.07.2018", "2018-07-01 2018-07-31"),
        ("01-07-18-31-07-18", "2018-07-01 2018-07-31"),
        ("2018-07-01/2018-07-31", "2018-07-01 2018-07-31"),
        ("01.07.-31.07.2018", "2018-07-31"),
        ("July 1 - July 31 , 2014", "2014-07-31"),
        ("A1,25/12/18,12.50", "2018-12-25"),
        ("04/04/2024", "2024-04-04"),
        ("25.12.2018 11.05.20", "2018-12-25"),
        ("25/12/2567", "2024-12-25"),
        ("29/02/2567", "2024-02-29"),
        ("25/12/67 Total ฿50.00", "2024-12-25?"),
        ("令和6年11月27日", "2024-11-27"),
        ("発行日令和 元 年 5 月 1 日", "2019-05-01"),
        ("平成３０年１１月２７日", "2018-11-27"),
        ("R6.11.27", "2024-11-27"),
        ("H30.11.27", "2018-11-27"),
        ("お買上げ R06/11/27", "2024-11-27"),
        ("お買上げありがとうございます 06.11.27", "2006-11-27?"),
        ("中華民國113年11月27日", "2024-11-27"),
        ("民國99年1月2日", "2010-01-02"),
        ("113年11月27日", "2024-11-27"),
        ("統一發票 113/11/27", "2024-11-27"),
        ("113/11/27", "2024-11-27?"),
        ("วันที่ 25/12/67", "2024-12-25?"),
    ],
)
def test_exact_dates(text, expected):
    assert readings(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "01.42.10.12.20",
        "Tel: 03-12-18",
        "Sort code 12-04-18",
        "v1.2.10",
        "Version 2.10.12",
        "3.14.15",
        "10.1.12.20",
        "INV-2018-01-23",
        "RE-20140703/502",
        "SS15/4/18",
        "S15/4/18",
        "Version R6.11.27",
        "10.113.11.27",
        "110/2/3",
        "201/113/40209",
        "31/02/2020",
        "12345678",
        "20181345",
        "2 set 10.00",
        "1. 10.50",
        "22 Mar 18:24",
        "July 1 - July 31",
        "45-03-18",
        "",
    ],
)
def test_not_dates(text):
    assert readings(text) == ""


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        ("Total $12.00", "03-04?"),
        ("Total USD 12.00", "03-04?"),
        ("Total EUR 12.00", "04-03?"),
        ("Total 12.00", "04-03?"),
        ("Due 25/04/2024", "04-03"),
        ("Due 04/25/2024", "03-04"),
        ("Due 04/25/2024, sent 25/03/2024", "04-03?"),
        ("Miti: 21/03/2081", "04-03?"),  # Nepal's calendar, whose order need not be that of the other date
        ("Valid until 12/31/2099\nTotal £5.00", "03-04?"),
        ("Valid until 31/12/2099\nTotal £5.00", "04-03"),
        ("Printed on 2024-03-04", "03-04"),
        ("Signed 3 April 2024, $5.00", "04-03"),
        ("Total RM 12.00", "04-03"),
        ("Total £12.00", "04-03"),
        ("Total ₹1,200.00", "04-03"),
        ("Total ₱120.00", "03-04"),
        ("Total 12,00 €", "04-03"),
        ("Merci de votre visite et à bientôt dans notre magasin", "04-03"),
        ("Gracias por su compra, le esperamos pronto en nuestra tienda. Total $12.00", "04-03"),
        ("Tacos de pollo con salsa verde y arroz con frijoles de la casa\nTax $1.00\nCash $9.00", "03-04?"),
        ("+44 20 7946 0958", "04-03"),
        ("+1 212 555 0100, $12.00", "03-04"),
        ("(212) 555-0100\n$12.00", "03-04"),
        ("Tel: 607-556 1878", "04-03"),  # +60 7-556 1878, though it has the groups of another territory's number
        ("sales@example.com.au\n$12.00", "04-03"),
        ("www.example.co.uk", "04-03"),
        ("hello@example.io", "04-03?"),
        ("GB82 WEST 1234 5698 7654 32", "04-03"),
        ("VAT No. IE6388047V", "04-03"),
        ("Portland, OR 97201, USA", "03-04"),
        ("55100 Kuala Lumpur", "04-03"),
        ("Dublin, Ireland\n€12.00", "04-03"),
        ("Roast, Turkey | 5.99\nMade in China", "04-03?"),
        ("London, United Kingdom\nTotal $12.00", "04-03?"),  # the buyer's address, it may be
        ("+1 212 555 0100\nLondon, United Kingdom\n$12.00", "03-04?"),
        ("Toronto, Canada\n$12.00", "04-03?"),
        ("9.00 SR\n2.00 SR\nCUP 2.50\nBLUE PEN 3.00", "04-03?"),
    ],
)
def test_order_follows_the_evidence(rest, expected):
    assert readings(f"Date: 03/04/2024\n{rest}").split()[0] == f"2024-{expected}"


@pytest.mark.parametrize(
    ("text", "locale", "expected"),
    [
        ("03/04/2024", "en-US", "2024-03-04"),
        ("03/04/2024 $5.00", "en_GB", "2024-04-03"),
        ("03/04/2024", "de", "2024-04-03"),
        ("03/04/2024", "en", "2024-04-03?"),
        ("25/12/2018", "en-US", "2018-12-25?"),
        ("14/03/18", "ja-JP", "2014-03-18"),
        ("14-03-18", "sv", "2014-03-18"),
        ("03/04/2024", "sv-SE", "2024-04-03?"),
        ("03.04.2024", None, "2024-04-03"),
        ("Mon 03/04/2024", None, "2024-03-04"),
        ("03/04/2024 (Wed) $5.00", None, "2024-04-03"),
        ("Mon 03/04/2024, due 04/05/2024", None, "2024-03-04 2024-04-05"),
    ],
)
def test_locale_notation_and_weekday(text, locale, expected):
    assert readings(text, locale) == expected


def test_a_doubt_names_both_days():
    [date] = dates("Date: 03/04/2024")
    assert (date.doubt, date.alternatives) == ("03/04/2024 may be 3 April or 4 March", (datetime.date(2024, 3, 4),))


def test_a_name_of_two_months_is_in_doubt_if_the_language_is_unknown():
    [date] = dates("5 listopada 2023")  # November in Polish, October in Croatian
    assert date.doubt
    assert {day.month for day in (date.value, *date.alternatives)} == {10, 11}


def test_a_short_string_is_read_under_the_documents_conventions():
    [date] = find_dates("03/04/24", conventions_of("Shipped 12/25/2023"))
    assert (date.value, date.doubt) == (datetime.date(2024, 3, 4), "")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("14:05", "14:05:00"),
        ("2:05:33 PM", "14:05:33"),
        ("12:10 a.m.", "00:10:00"),
        ("12:10PM", "12:10:00"),
        ("14h05", "14:05:00"),
        ("at 5 pm", "17:00:00"),
        ("8.30 - 12.30 Uhr", "08:30:00 12:30:00"),
        ("2:00-4:00 PM", "14:00:00 16:00:00"),
        ("11:00-1:00 PM", "11:00:00 13:00:00"),
        ("09:00-12:00", "09:00:00 12:00:00"),
        ("Date:25/12/20188:13:39PM", "20:13:39"),
        ("14時05分", "14:05:00"),
        ("2023-03-05T10:15:00.25Z", "10:15:00.250000+00:00"),
        ("2023-03-05T10:15-05:00", "10:15:00-05:00"),
        ("10:15:00 +0530", "10:15:00+05:30"),
        ("10:15 UTC+2", "10:15:00+02:00"),
        ("25:61 1:1000 12.50 Total: 12", ""),
    ],
)
def test_times(text, expected):
    assert " ".join(str(time.value) for time in find_times(text, conventions_of(text))) == expected


@pytest.mark.parametrize(
    ("locale", "expected"),
    [("de_de", "de-DE"), ("de", "de"), ("en-IN", "en-IN"), ("zh-Hant-TW", "zh-Hant-TW"), ("es-419", "es-419")],
)
def test_known_locales(locale, expected):
    assert check_locale(locale) == expected


@pytest.mark.parametrize("locale", ["", "xx", "de-ZZ", "german", "../de", "root", 5])
def test_unknown_locales(locale):
    with pytest.raises(RequestError, match="is not known"):
        check_locale(locale)


def test_a_short_year_may_be_of_an_era_once_that_year_is_near(monkeypatch):
    assert readings("14/03/18", "ja-JP") == "2014-03-18"
    monkeypatch.setattr(eras, "this_year", lambda: 2032)
    (date,) = dates("14/03/18", "ja-JP")
    assert date.doubt == "14/03/18 may be 18 March 2014 or 18 March 2032"
