import math
import random

import pytest

from treadle_multimodal.document.contents import PageWord
from treadle_multimodal.document.layout.page import lay_out

WIDTH, HEIGHT, SIZE, PITCH = 600, 800, 10, 13
PROSE = "the mill takes in old rags and turns them into paper that is sold by the ream to printers in the town"


def phrase(x, y, text, size=SIZE, score=1.0):
    """Words in a font whose letters are half as wide as they are high. A negative `x` is where the phrase ends."""
    widths = [len(word) * size / 2 for word in text.split()]
    x = x if x >= 0 else -x - sum(widths) - 0.3 * size * (len(widths) - 1)
    words = []
    for word, width in zip(text.split(), widths, strict=True):
        words.append(PageWord(word, [x / WIDTH, y / HEIGHT, (x + width) / WIDTH, (y + size) / HEIGHT], score))
        x += width + 0.3 * size
    return words


def grid(xs, *rows, y=100, pitch=PITCH, **options):
    """A row is its cells with | between them."""
    cells = [(x, n, cell) for n, row in enumerate(rows) for x, cell in zip(xs, row.split("|"), strict=False)]
    return [word for x, number, cell in cells for word in phrase(x, y + number * pitch, cell, **options)]


def text_of(words, skew=0.0):
    words = random.Random(0).sample(words, len(words))
    text, placed = lay_out(words, WIDTH, HEIGHT, skew)
    assert sorted((word.text, word.box) for word in placed) == sorted((word.text, word.box) for word in words)
    assert all(text[word.start : word.start + len(word.text)] == word.text for word in placed)
    assert [word.start for word in placed] == sorted({word.start for word in placed})
    assert "  " not in text and "\n\n\n" not in text and text == text.strip()
    return text


def test_no_words():
    assert lay_out([], WIDTH, HEIGHT) == ("", [])


def test_a_value_stays_under_its_heading():
    words = grid([50, -400, -500], "Item|Debit|Credit", "Paper|20.00|", "Delivery||5.00", "Ink|7.50|")
    assert text_of(words) == "Item | Debit | Credit\nPaper | 20.00\nDelivery | | 5.00\nInk | 7.50"


def test_a_heading_need_not_overlap_its_numbers():
    words = grid([50, 300, 420], "Item|Debit|Credit") + grid([50, -400, -520], "Paper|20.00|", "Post||5.00", y=113)
    assert text_of(words) == "Item | Debit | Credit\nPaper | 20.00\nPost | | 5.00"


def test_a_first_column_with_no_heading():
    words = grid([50, -400, -500], "|Debit|Credit", "Paper|20.00|", "Delivery||5.00")
    assert text_of(words) == "| Debit | Credit\nPaper | 20.00\nDelivery | | 5.00"


def test_totals_under_a_table_have_no_empty_cells():
    rows = "Item|Qty|Price|Sum", "Paper|2|5.00|10.00", "Ink|1|2.00|2.00", "||Net|12.00", "||Total|14.40"
    assert text_of(grid([50, -300, -400, -500], *rows)).endswith("Ink | 1 | 2.00 | 2.00\nNet | 12.00\nTotal | 14.40")


def test_only_a_lone_value_is_put_under_its_heading():
    words = grid([50, 100, -400, -500], "No|Item|Qty|Sum", "1|Felt|2|9.00", "|3 cm x 4 cm", "2|Ink|1|2.00", "|||11.00")
    assert text_of(words).splitlines()[2:] == ["3 cm x 4 cm", "2 | Ink | 1 | 2.00", "| | | 11.00"]


def test_labels_above_their_values_are_a_table():
    words = grid([50, 250, 450], "Invoice no|Order|Date", "A-17||3 May 2024")
    assert text_of(words) == "Invoice no | Order | Date\nA-17 | | 3 May 2024"


@pytest.mark.parametrize(
    "rows",
    [
        ["Subtotal|10.00", "VAT 20%|2.00", "Total|12.00"],
        ["Customer|Acme Ltd", "Street|12 Mill Lane", "Town|80333 Munich", "Payment|Card"],
        ["Customer:|Acme Ltd", "Line 1:|12 Mill Lane", "Line 2:|80333 Munich"],
        ["Product 1|Blue", "Product 2|Red", "Product 3|Green", "Product 4|White"],
    ],
)
def test_a_label_stays_with_its_value_however_wide_the_gap(rows):
    assert text_of(grid([30, 480], *rows)) == "\n".join(rows).replace("|", " | ")


def test_a_colon_stays_with_its_label():
    assert text_of(grid([30, 200, 400], "Total|:|12.00", "Cash|:|20.00")) == "Total : | 12.00\nCash : | 20.00"


SELLER = ["Northwind Paper Ltd", "12 Mill Lane", "Leeds LS1 4AB", "England"]
BUYER = ["Strategic Corp", "Accounts", "5 Rue Haute", "69001 Lyon"]


@pytest.mark.parametrize("drop", [0, 4, 6])
def test_two_addresses_come_one_after_the_other(drop):
    words = grid([50], *SELLER) + grid([350], *BUYER, y=100 + drop)
    assert text_of(words) == "\n".join([*SELLER, "", *BUYER])


@pytest.mark.parametrize("colon", ["", ":"])
def test_an_address_beside_labels_and_values_above_a_table(colon):
    box = [f"Invoice no{colon}|A-17", f"Date{colon}|03.05.2024", f"Terms{colon}|On receipt"]
    table = ["Item|Qty|Sum", "Paper|2|10.00", "Ink|1|2.00"]
    words = grid([50], *SELLER) + grid([350, 470], *box) + grid([50, 350, 470], *table, y=170)
    assert text_of(words) == "\n".join([*SELLER, "", *box, "", *table]).replace("|", " | ")


@pytest.mark.parametrize("count", [2, 3])
def test_columns_of_prose_come_one_after_the_other(count):
    said = (PROSE.split() * 9)[: 36 * count]
    lines = [" ".join(said[at : at + 6]) for at in range(0, len(said), 6)]
    words = phrase(30, 60, "A title that is long enough to run across all the columns of the page below it", size=14)
    for column in range(count):  # each has a blank line at the same height
        mine = lines[6 * column : 6 * column + 6]
        words += grid([30 + 180 * column], *mine[:3], "", *mine[3:])
    assert text_of(words).split()[17:] == said


def test_a_justified_line_is_one_phrase():
    x, stretched = 0, []
    for word in "and so it was sold".split():
        stretched += phrase(x, 100, word)
        x += 5 * len(word) + 12
    assert text_of(stretched) == "and so it was sold"


def test_wrapped_cells_and_headings_join_their_rows():
    words = grid([50, -260, -330, -400], "Item|Qty|Unit|Sum", "||price|")
    words += grid([50, -260, -330, -400], "Heavy paper made from old rags and|2|5.00|10.00", "cut to size", y=135)
    words += grid([50, -260, -330, -400], "Delivery|||5.00", "Ink|1|2.00|2.00", y=166)
    assert text_of(words).splitlines() == [
        "Item | Qty | Unit price | Sum",
        "Heavy paper made from old rags and cut to size | 2 | 5.00 | 10.00",
        "Delivery | | | 5.00",
        "Ink | 1 | 2.00 | 2.00",
    ]


@pytest.mark.parametrize("lines", [["Heavy paper", "cut to size"], ["Heavy paper", "cut to", "size"]])
def test_numbers_centred_beside_a_wrapped_cell(lines):
    words = grid([50, -300, -400], "Item|Qty|Sum", y=78) + grid([50], *lines, pitch=12)
    words += grid([-300, -400], "2|10.00", y=94 + 6 * len(lines)) + grid(
        [50, -300, -400], "Ink|1|2.00", y=110 + 12 * len(lines)
    )
    assert text_of(words) == "Item | Qty | Sum\nHeavy paper cut to size | 2 | 10.00\nInk | 1 | 2.00"


def test_an_items_name_above_its_numbers_does_not_join_the_item_before():
    rows = "Long name of the first thing sold", "1001|2|5.00", "long name of the next thing sold", "1002|1|2.00"
    assert text_of(grid([50, -250, -300], *rows)) == "\n".join(rows).replace("|", " | ")


def test_numbers_in_narrow_columns_are_not_one_number():
    assert (
        text_of(phrase(50, 100, "15") + phrase(64.2, 100, "200") + phrase(200, 100, "1 234,56"))
        == "15 | 200 | 1 234,56"
    )


@pytest.mark.parametrize(("skew", "curl"), [(0.07, 0), (-0.1, 0), (0.03, 0.08), (0, -0.08)])
def test_a_skewed_and_curled_receipt_pairs_labels_with_amounts(skew, curl):
    rows = [f"Thing number {number} on the list|{number}.50" for number in range(24)]
    words = []
    for word in grid([150, -450], *rows, score=0.9):
        left, top, right, bottom = word.box
        corners = [(x * WIDTH - 300, y * HEIGHT - 250) for x in (left, right) for y in (top, bottom)]
        corners = [(x, y + curl * x * y / 150) for x, y in corners]  # the slope changes down the paper
        xs = [(x * math.cos(skew) - y * math.sin(skew) + 300) / WIDTH for x, y in corners]
        ys = [(x * math.sin(skew) + y * math.cos(skew) + 250) / HEIGHT for x, y in corners]
        words.append(PageWord(word.text, [min(xs), min(ys), max(xs), max(ys)], word.score))
    assert text_of(words, skew) == "\n".join(rows).replace("|", " | ")


def test_right_to_left_rows_and_phrases():
    words = grid([50, 400], "12.50|לתשלום סכום", "Acme Ltd חברת|הספק שם")
    assert text_of(words) == "סכום לתשלום | 12.50\nשם הספק | חברת Acme Ltd"


def test_chinese_gets_no_spaces():
    words = [PageWord(text, [0.1 + n / 60, 0.1, 0.1 + (n + 1) / 60, 0.1125]) for n, text in enumerate("合计金额")]
    assert text_of(words + phrase(300, 80, "12.50")) == "合计金额 | 12.50"


@pytest.mark.parametrize("seed", range(30))
def test_any_words_come_out_once_each(seed):
    chance, words = random.Random(seed), []
    texts = ["Total", "12.50", "7", ":", "Date:", "שלום", "合计", "the old rags of the mill", "A-17", "12 Mill Lane"]
    for _ in range(chance.choice([1, 5, 40, 150])):
        x, y = chance.randrange(6) * 90 + chance.choice([0, 0, 20]), chance.randrange(30) * chance.choice([6, 12])
        words += phrase(x, y, chance.choice(texts), chance.choice([10, 10, 10, 0, 6, 40]), chance.choice([1.0, 0.9]))
    text_of(words, chance.choice([0, 0.1]))


def test_a_label_beside_the_last_line_of_its_value():
    words = grid([50, 260], "Number:|549910") + grid(
        [50, 260], "|Old Mill Paper", "Name:|and Board Ltd", y=118, pitch=12
    )
    assert text_of(words) == "Number: | 549910\nName: | Old Mill Paper and Board Ltd"
