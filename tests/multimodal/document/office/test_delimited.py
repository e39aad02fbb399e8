import pytest

from treadle_multimodal.document.office import read_delimited

TABLE = "Item | Debit | Credit\nBolts, M4 | 20.00\nDelivery | | 5.00"


@pytest.mark.parametrize(
    "text",
    [
        'Item,Debit,Credit\n"Bolts, M4",20.00,\nDelivery,,5.00\n',
        "\ufeffItem;Debit;Credit\r\nBolts, M4;20.00\r\nDelivery;;5.00\r\n;;\r\n",
        "Item\tDebit\tCredit\rBolts, M4\t20.00\t\rDelivery\t\t5.00",
        'sep=:\nItem:Debit:Credit\n"Bolts,\nM4":20.00:\nDelivery::5.00',
        'Item, Debit, Credit\n"Bolts, M4", 20.00, \nDelivery, , 5.00\n',
    ],
)
def test_a_table_is_laid_out_however_it_was_saved(text):
    assert read_delimited(text) == TABLE


def test_a_title_and_a_remark_keep_their_commas():
    text = 'Acme, Leeds\n\nItem,Debit,Credit\n"Bolts, M4",20.00,\nDelivery,,5.00\n\nChecked, paid, filed, and closed\n'
    assert read_delimited(text) == f"Acme, Leeds\n\n{TABLE}\n\nChecked, paid, filed, and closed"


def test_comments_may_come_before_the_header():
    assert read_delimited("# Exported today\nItem,Sum\nTea,2") == "# Exported today\nItem | Sum\nTea | 2"


def test_values_stay_as_written():
    assert read_delimited("Nr;Betrag;Formel\n007;1.234,56;=1+1") == "Nr | Betrag | Formel\n007 | 1.234,56 | =1+1"


@pytest.mark.parametrize(
    "text",
    [
        "Dear Ann, hello.\nYes, we paid.\nThanks, Bob",
        "Total 1,234.56\nTax 2,345.00\nDue 3,579.56",
        "Brot 1,50\nMilch 2,30\nTee 3,10",
        "move(a,1);\nmove(b,2);\nmove(c,3);",
        '{"a":1,"b":2}\n{"a":3,"b":4}',
        "[\n[1,2],\n[3,4]\n]",
        "2024-03-05 10:00:00,123 INFO up\n2024-03-05 10:00:01,456 INFO down",
        "INFO\t10:00:00\tup\nINFO\t10:00:01\tdown",
        "all:\tmain\n\tcc main.c\n\tstrip main\n\techo done",
        "#define A\t1\n#define B\t2\n#define C\t3",
        "Name,Total\n",
        'Name,Total\n"never closed,5',
    ],
)
def test_other_text_is_left_alone(text):
    assert read_delimited(text) is None
