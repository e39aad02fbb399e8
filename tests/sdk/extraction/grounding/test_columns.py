"""A text that runs down one of several columns."""

import pytest

from tests.sdk.extraction.scripts import extracted, record_of

ADDRESS = record_of(address={"type": "string"})


@pytest.mark.parametrize(
    "document",
    [
        "Acme Ltd | Invoice no: 5\n4 Ferry Road | Date: 27/11/2024\nWestmere | Terms: 30 days\nWM1 2AB",
        "Invoice no: 5 | Acme Ltd\nDate: | 27/11/2024 | 4 Ferry Road\nTerms: 30 days | Westmere\nPage: 1 | WM1 2AB",
        "Acme Ltd | Dana Jones\n4 Ferry Road | 9 Oak Street\nWestmere | Leeds\nWM1 2AB | LS1 4AP",
        "4 Ferry Road | No: 5\nDate: 27/11/2024\nWestmere | A\nWM1 2AB | B",
    ],
)
@pytest.mark.parametrize("separator", [", ", "\n", " "])
def test_an_address_in_a_column_is_found_part_by_part(document, separator):
    parts = ["4 Ferry Road", "Westmere", "WM1 2AB"]
    reply = extracted(document, ADDRESS, {"address": separator.join(parts)})
    assert (reply.data, reply.review) == ({"address": " ".join(parts)}, {})
    assert [source.text for source in reply.sources["/address"]] == parts


@pytest.mark.parametrize("neighbour", ["Date: 27/11/2024", "Date: | 27/11/2024"])
def test_an_address_loses_the_labelled_cell_that_was_copied_with_it(neighbour):
    copied = f"4 Ferry Road | {neighbour}\nWestmere"
    reply = extracted(f"Acme Ltd | Invoice no: 5\n{copied} | Page: 1", ADDRESS, {"address": copied})
    assert (reply.data, reply.review) == ({"address": "4 Ferry Road Westmere"}, {})
    assert len(reply.sources["/address"]) == 2


def test_the_cells_of_two_columns_make_no_address():
    reply = extracted("4 Ferry Road | 9 Oak Street\nWestmere | Leeds", ADDRESS, {"address": "4 Ferry Road, Leeds"})
    assert "/address" in reply.review


def test_an_address_keeps_its_own_labelled_cells():
    address = "12 Mill Road | City: Pune\nMaharashtra | PIN: 411001"
    reply = extracted(address, ADDRESS, {"address": address})
    assert reply.data == {"address": "12 Mill Road City: Pune Maharashtra PIN: 411001"}
