"""Printed numbers and currencies."""

from decimal import Decimal

import pytest

from treadle.extraction.conversion import conventions_of, find_currencies, find_numbers


def readings(find, text, locale=None):
    """Give each value, with a question mark if it is in doubt."""
    found = find(text, conventions_of(text, locale))
    assert all(printed.text == text[printed.start : printed.end] for printed in found)
    return " ".join(f"{printed.value}{'?' if printed.doubt else ''}" for printed in found)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1.234,56 €", "1234.56"),
        ("1,234.56", "1234.56"),
        ("1.234.567", "1234567"),
        ("1\u00a0234,56", "1234.56"),
        ("1\u202f234\u202f567,5", "1234567.5"),
        ("1 234,56", "1234.56 1? 234.56?"),
        ("1 050.00", "1050.00"),
        ("Rice 2 150.00", "2 150.00 2150.00?"),
        ("R4 117,64", "117.64"),
        ("2 | 150.00", "2 150.00"),
        ("1'234.50", "1234.50"),
        ("1’234’567", "1234567"),
        ("1,23,456.78", "123456.78"),
        ("12,-", "12"),
        ("Fr. 12.–", "12"),
        ("Rs 500/-", "500"),
        (".50", "0.50"),
        ("Total....50", "50"),
        ("RM9.00", "9.00"),
        ("Rs.1,939.00", "1939.00"),
        ("Rs.1,939", "1939"),
        ("9.00SR", "9.00"),
        ("12€50", "12.50"),
        ("250g 19% 007", "250 19 7"),
        ("0,125", "0.125"),
        ("Total 80. 90", "80.90 80? 90?"),
        ("Step 1. 20 apples", "1 20 1.20?"),
        ("1.00 | 2.50 | 3.00 | 80,90", "1.00 2.50 3.00 80.90"),
        ("1.234.56", "1234.56?"),
        ("١٬٢٣٤٫٥٦", "1234.56"),
        ("合計１，２３４円", "1234"),
        ("12345678901234567890123456789012.34-", "-12345678901234567890123456789012.34"),
        ("bolts,2,12.50,13.75", "2 12.50 13.75"),
        ("25/12/2018 8:13 PM 9.00", "9.00"),
        ("No. 20180305", "20180305"),
        ("192.168.0.1", ""),
        ("KR3M", ""),
    ],
)
def test_notations(text, expected):
    assert readings(find_numbers, text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("-8,79", "-8.79"),
        ("8,79-", "-8.79"),
        ("8,79- €", "-8.79"),
        ("8,79 €-", "-8.79"),
        ("5.00-A", "-5.00"),
        ("- 8,79", "-8.79"),
        ("Rabatt | - 8,79", "-8.79"),
        ("Rabatt: - 8,79 €", "-8.79"),
        ("Total - 100.00", "100.00?"),
        ("Total - $100.00", "100.00?"),
        ("Rabatt-8,79", "-8.79?"),
        ("値引き ▲1,000円", "-1000"),
        ("値引き △ ¥1,000", "-1000"),
        ("値引き ¥▲500", "-500"),
        ("▲1,000", "-1000?"),
        ("ご請求金額 ￥1,200-（税込）", "1200?"),
        ("Discount ¥200-", "-200?"),
        ("-¥1,200-", "-1200"),
        ("¥12.50-", "-12.50"),
        ("ご請求金額は以下の通りです 1,200円-", "1200?"),
        ("Sales △2.50", "-2.50?"),
        ("Balance 100.00 CR", "100.00?"),
        ("100.00Dr | 5.00 EUR | DR", "100.00? 5.00?"),
        ("2 Dr Pepper 1.50", "2 1.50"),
        ("−8,79", "-8.79"),
        ("-$5.00", "-5.00"),
        ("$-5.00", "-5.00"),
        ("RM-5.00", "-5.00"),
        ("-RM 5.00", "-5.00"),
        ("10.00 -2.00", "10.00 -2.00"),
        ("2.00- 10.00", "-2.00 10.00"),
        ("-0,00", "0.00"),
        ("(12.00)", "-12.00"),
        ("($1,200.00)", "-1200.00"),
        ("(3)", "3"),
        ("(5.5%)", "5.5"),
        ("the fee ($12.00) was paid", "12.00?"),
        ("10-20", "10 20"),
        ("1.50 - 2.50", "1.50 2.50"),
        ("$5-$10", "5 10"),
        ("5 € - 10 €", "5 10"),
        ("- 3 apples", "3"),
        ("A-123", "123"),
        ("1000131-K", "1000131"),
        ("Total :- 500.00", "500.00"),
        ("Total ---- 5.00", "5.00"),
    ],
)
def test_signs(text, expected):
    assert readings(find_numbers, text) == expected


@pytest.mark.parametrize(
    ("text", "locale", "expected"),
    [
        ("1.234", None, "1234?"),
        ("1,234", None, "1234?"),
        ("1.234", "de-DE", "1234"),
        ("1,234", "de-DE", "1.234"),
        ("1,234", "de", "1.234"),
        ("1.234", "de-CH", "1.234"),
        ("1.234 | 5,50", None, "1234 5.50"),
        ("1.234 | 5.50", None, "1.234 5.50"),
        ("$1,234", None, "1234"),
        ("Rp 25.000", None, "25000"),
        ("Rp 25,500", None, "25500?"),
        ("KWD 1.250", None, "1.250"),
        ("12,500 KWD", None, "12.500?"),
        ("12,500 KWD | 0,500", None, "12.500 0.500"),
        ("BHD 12,500 | 1,250.000", None, "12500 1250.000"),
        ("KWD 12.500 | 3.500 | 16.000", None, "12.500 3.500 16.000"),
        ("KWD 1.250 | USD 4,100", None, "1.250 4100"),
        ("12,500\nwww.example.com.kw", None, "12.500?"),
        ("Total 22.500 | Cash 50.000 | Change 27.500", None, "22500 50000 27500"),
        ("Wir berechnen Ihnen für die Lieferung 1.234 Stück", None, "1234"),
        ("Thank you for your order. The total to be paid is 1.234 €", None, "1234?"),
    ],
)
def test_three_digits_after_one_mark(text, locale, expected):
    assert readings(find_numbers, text, locale) == expected


def test_a_span_has_the_sign_and_not_the_currency():
    text = "RM 9.00 | 8,79- € | (12.00)"
    assert [number.text for number in find_numbers(text, conventions_of(text))] == ["9.00", "8,79-", "(12.00)"]


def test_a_short_string_is_read_under_the_documents_conventions():
    conventions = conventions_of("Summe 12,50 DKK")
    assert [(n.value, n.doubt) for n in find_numbers("1.234", conventions)] == [(Decimal(1234), "")]
    assert [(c.value, c.doubt) for c in find_currencies("kr", conventions)] == [("DKK", "")]


@pytest.mark.parametrize(
    ("text", "locale", "expected"),
    [
        ("12,00 €", None, "EUR"),
        ("£5", None, "GBP"),
        ("RM9.00", None, "MYR"),
        ("Amount (RM)", None, "MYR"),
        ("12,00 zł", None, "PLN"),
        ("12,00 ZL", None, "PLN"),
        ("R$ 12,00", None, "BRL"),
        ("US$5 A$5 AU$5 HK$5", None, "USD AUD AUD HKD"),
        ("S$5.00", None, "SGD?"),
        ("S/ 12.00", None, "PEN"),
        ("1500円", None, "JPY"),
        ("CHF 12.50", None, "CHF"),
        ("EUR", None, "EUR"),
        ("eur", None, "EUR"),
        ("Währung: EUR", None, "EUR"),
        ("9,50 Euro", None, "EUR"),
        ("twenty dollars", None, "USD"),
        ("12 ringgit", None, "MYR"),
        ("payable in Swiss francs", None, "CHF"),
        ("50 Franken", "de-CH", "CHF"),
        ("Total $12.00", None, "USD"),
        ("Total $12.00", "en-AU", "AUD"),
        ("Total $12.00", "es-MX", "MXN"),
        ("Total $12.00\nAll prices in CAD", None, "CAD CAD"),
        ("Total $12.00\n+64 9 379 2020", None, "NZD"),
        ("Total $12.00\n(416) 979-3300", None, "CAD"),
        ("Total $12.00\n+1 212 555 0100\nToronto, Canada", None, "USD?"),
        ("Gracias por su compra, le esperamos pronto en nuestra tienda. Total $12.00", None, "MXN?"),
        ("Gracias por su compra, le esperamos pronto en nuestra tienda de Bogotá. Total $12.000", None, "COP?"),
        ("Total $5.00 Sydney NSW Australia", None, "AUD"),
        ("Toronto, Ontario, Canada Total $5.00", None, "CAD"),
        ("Total $5.00 Westmere New Zealand", None, "USD?"),
        ("Canada Dry $5.00\n+1 212 555 0100", None, "USD"),
        ("Wine, made in Australia $5.00", None, "USD"),
        ("Fr. 5.00", None, "CHF"),
        ("SFr. 5.00", None, "CHF"),
        ("5000 Fr", "fr-SN", "XOF"),
        ("Mo-Fr 8.00-18.00\nFr. 27.11.2024\n5,00 €", None, "EUR"),
        ("IBAN FR76 3000", None, ""),
        ("RMB 5.00", None, "CNY"),
        ("Total ¥5.00\nAll prices in RMB", None, "CNY CNY"),
        ("100 kr", "nb-NO", "NOK"),
        ("100 kr\nwww.example.se", None, "SEK"),
        ("¥1,200", None, "JPY?"),
        ("¥1,200", "zh-CN", "CNY"),
        ("Rs.1,939", None, "INR?"),
        ("Rs.1,939\n+92 21 35681234", None, "PKR"),
        ("R 45.00", "en-ZA", "ZAR"),
        ("R 45.00", None, "ZAR?"),
        ("Total $12.00", "en-HK", "HKD"),
        ("Total $12.00\n+852 2810 8123", None, "HKD"),
        ("Total $12.00\nHong Kong", None, "USD?"),
        ("Total $12.00", "es-DO", "DOP"),
        ("總計 120元", "zh-TW", "TWD"),
        ("合计 120元", "zh-CN", "CNY"),
        ("Total 5 000 FCFA", "fr-SN", "XOF"),
        ("Total 5 000 FCFA", "fr-CM", "XAF"),
        ("E£12.00 CDN$ 5.00 U$S 4,00 GH¢3.00", None, "EGP CAD USD GHS"),
        ("Итого 1 245,50 руб.", "ru", "RUB"),
        ("Разом 245,50 грн", None, "UAH"),
        ("합계 12,000원", None, "KRW"),
        ("Tổng cộng 1.245.000đ", "vi", "VND"),
        ("Alışverişiniz için teşekkür ederiz, yine bekleriz. Toplam 1.245,50 TL", None, "TRY"),
        ("Total SR 115.00\n+966 11 463 0000", None, "SAR"),
        ("Total Kshs 1,200.00", "en-KE", "KES"),
        ("Invoice no. SR-1042", "en-SA", ""),
        ("Huawei P30", "en-PH", ""),
        ("Кроссовки 42 р-р", "ru", ""),
        ("1 원두커피", "ko", ""),
        ("发票 金额 人民币 120元\n折合 HKD 130.00", None, "HKD? HKD"),
        ("Tel +852 2810 8123\nBill to: Acme Inc, New York\nTotal $5,000.00", None, "HKD?"),
        ("Thank you for shopping with us, please come again\nTL 12.50", None, ""),
        ("Wir danken für Ihren Einkauf und wünschen einen schönen Tag\nPizza TK 1,99\nnach DIN 18.599", None, ""),
        ("Vă mulțumim pentru cumpărături și vă mai așteptăm. Factura nr. 12 din 12.03.2024", None, ""),
        ("Currency: TRY", None, "TRY"),
        ("Total PEN 45.00", None, "PEN"),
        ("45,00 TRY", None, "TRY"),
        ("ALL ITEMS\nTOP 19.90\nBLUE PEN 3.00\nTRY AGAIN\n1 CUP", None, ""),
        ("RM 9.00 SR\nSR 6% | 9.00 S", None, "MYR"),
        ("we won 2 real prizes, 12.5 km away, as a PHP developer at ACME SDN BHD", None, ""),
        ("nach $4 Nr. 10a, 5,00 €", None, "EUR"),
    ],
)
def test_currencies(text, locale, expected):
    assert readings(find_currencies, text, locale) == expected
