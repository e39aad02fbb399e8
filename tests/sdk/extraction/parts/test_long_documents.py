"""Documents that are read in parts. The model is a regular expression, so that any fault is in cutting or merging."""

import json
import re
from datetime import date

import pytest
from pydantic import BaseModel, model_validator

from tests.multimodal.samples import pdf
from tests.sdk.extraction.scripts import Answering, prompt_of, record_of
from treadle import LLM, Audio, ContextLengthError, Document, OutputError, Segment
from treadle.concurrency.flow import finish
from treadle.cores.default_models import EXTRACTION_MODEL
from treadle.cores.reading import MediaText
from treadle.extraction import form
from treadle.extraction.extractor import Extractor
from treadle.extraction.models import GivenModel
from treadle.testing import Scripted

TEXT, NUMBER = {"type": "string"}, {"type": "number"}
ROWS = record_of(rows={"type": "array", "items": record_of(name=TEXT, amount=NUMBER)})
FILLER = "The parties agree that nothing in this clause limits any right that the law gives them.\n"


def verdict(question):
    return "copied" if "The field:\nsurname" in question else "judged"


def prose(*facts, gap=40):
    """A text with each fact far from the next."""
    return (FILLER * gap).join(f"{fact}\n" for fact in facts)


def first(pattern, text):
    return found[1] if (found := re.search(pattern, text)) else None


def table_rows(document, question=""):
    return {"rows": [{"name": it[0], "amount": it[1]} for it in re.findall(r"(?m)^(\w+ ?\w*) \| ([\d.]+)$", document)]}


def run(document, schema, answer, max_context=1200, probability=None, **options):
    model = Answering(answer, max_context, probability)
    return LLM(model).extract(document, schema=schema, **options), model


@pytest.mark.parametrize("max_context", [700, 1200, 32768])
def test_each_row_is_there_once_and_in_order_and_repeated_rows_stay(max_context):
    rows = [(f"Part {n}", n + 0.5) if n % 50 < 10 else ("Parking", 2.5) for n in range(200)]
    table = "Name | Amount\n" + "".join(f"{name} | {amount:.2f}\n" for name, amount in rows)
    reply, model = run(table, ROWS, table_rows, max_context)
    assert [(row["name"], row["amount"]) for row in reply.data["rows"]] == rows
    assert reply.review == {} and len(model.requests) > 3
    assert all("<document>\nName | Amount\n" in request.turns[-1].parts[-1] for request in model.requests)
    assert len({tuple(request.turns[:-1]) for request in model.requests}) == 1  # the prefix that is cached


@pytest.mark.parametrize("max_context", range(900, 1300, 67))
def test_a_row_of_several_lines_at_a_cut_is_whole_and_there_once(max_context):
    def answer(document, question):
        found = re.findall(r"(?:Item (\w+)\n)?(?:in a box\n)?(?:costs ([\d.]+))?", document + "\n")
        return {"rows": [{"name": name or None, "amount": amount or None} for name, amount in found if name or amount]}

    text = "".join(f"Item X{n}\nin a box\ncosts {n}.25\n" for n in range(100, 200))
    reply, _ = run(text, ROWS, answer, max_context)
    assert reply.data["rows"] == [{"name": f"X{n}", "amount": n + 0.25} for n in range(100, 200)]
    assert reply.review == {}


def test_a_group_that_runs_over_a_cut_keeps_its_rows():
    def answer(document, question):
        groups = [{"title": first(r"^(Room \w+)", it), **table_rows(it)} for it in re.split("(?=Room)", document)]
        return {"groups": [group for group in groups if group["title"] or group["rows"]]}

    text = "".join(f"Room {r}\n" + "".join(f"Lamp {r}{n} | {n}.50\n" for n in range(10, 50)) for r in "AB")
    schema = record_of(groups={"type": "array", "items": record_of(title=TEXT, **ROWS["properties"])})
    reply, _ = run(text, schema, answer)
    assert [(it["title"], len(it["rows"])) for it in reply.data["groups"]] == [("Room A", 40), ("Room B", 40)]


def test_sources_name_their_pages_and_short_documents_stay_whole():
    pages = ["\n".join(f"Lamp {page}x{n} | {n}.50" for n in range(20)) for page in range(1, 9)]
    reply, model = run(Document(pdf(*pages)), ROWS, table_rows, 32768)
    assert [reply.sources[f"/rows/{n}/amount"][0].page for n in range(160)] == [n // 20 + 1 for n in range(160)]
    assert all(re.match(r"<document>\nPage \d:\n", request.turns[-1].parts[-1]) for request in model.requests)
    short, scripted = Document(pdf(*pages[:3])), Scripted([{"rows": []}])
    LLM(scripted).extract(short, schema=ROWS)
    assert list(map(prompt_of, run(short, ROWS, table_rows, 32768)[1].requests)) == [prompt_of(scripted.requests[0])]


@pytest.mark.parametrize("sentence", ["Then we paid {} in cash. ", "然后我们付了{}元。"])
def test_a_text_with_no_line_breaks(sentence):
    text = "".join(sentence.format(f"{n}.75") for n in range(1000, 1300))
    reply, _ = run(text, {"type": "array", "items": NUMBER}, lambda it, _: re.findall(r"\d{4}\.75", it))
    assert reply.data == [n + 0.75 for n in range(1000, 1300)]


def test_a_transcript_keeps_its_times_and_speakers():
    segments = [Segment(f"Lot {n} went for {n}.50 today.", 10.0 * n, 10.0 * n + 4, channel="host") for n in range(200)]

    class Transcribed(GivenModel):
        def read(self, item):
            yield from ()
            return MediaText("sale.wav", "audio", segments=segments)

    model = Answering(lambda it, _: re.findall(r"(?m)^\[[\d:]+\] host: Lot \d+ went for ([\d.]+)", it), 1200)
    extractor = Extractor(schema={"type": "array", "items": NUMBER})
    reply = finish(extractor.extract(Transcribed(model), extractor.request(Audio(b"sound"))))
    assert [reply.sources[f"/{n}"][0].start for n in range(len(reply.data))] == [10.0 * n for n in range(200)]


def test_a_value_in_one_part_is_taken_and_two_values_are_flagged():
    def answer(document, question):
        invented = {"fee": "77.00"} if "Fee" not in document else {}
        return {name: first(rf"{name.title()}: (.+)", document) for name in schema["properties"]} | invented

    schema = record_of(owner=TEXT, fee=NUMBER, rent=NUMBER, agent=TEXT, pet={"type": ["string", "null"]})
    text = prose("Owner: Ann Lee", "Rent: 900.00", "Fee: 15.00", "Owner: ANN LEE", "Rent: 950.00")
    reply, _ = run(text, schema, answer)
    assert reply.data == {"owner": "Ann Lee", "fee": 15, "rent": 900, "agent": "", "pet": None}
    assert reply.review == {
        "/rent": 'the document gives different values: "Rent: 900.00", "Rent: 950.00"',
        "/agent": "no value was found in the document, so this is only a placeholder",
    }


def test_the_model_chooses_between_two_values_side_by_side():
    def answer(document, question):
        if question.strip().startswith("Quote"):
            assert "900.00" in document and "950.00" in document
            return {"line": "New rent: 950.00"}
        return {"rent": first(r"ent: (.+)", document)} if document else "copied"

    reply, _ = run(prose("Rent: 900.00", "New rent: 950.00", gap=80), record_of(rent=NUMBER), answer, probability=0.99)
    assert reply.data == {"rent": 950} and "900.00" in reply.review["/rent"]


def test_judgements_cover_the_whole_document():
    def answer(document, question):
        if not document:
            return verdict(question)
        if "Combine" in question:
            return {"summary": " and ".join(dict.fromkeys(re.findall(r"about \w+", document)))}
        topic = first(r"Keep no (\w+)", document)
        return {"summary": topic and f"about {topic}", "kind": "lease", "bans_dogs": topic == "dogs" or None}

    schema = record_of(summary={"type": ["string", "null"]}, kind={"enum": ["lease", "sale"]})
    schema["properties"]["bans_dogs"] = {"type": "boolean"}
    reply, _ = run(prose("Keep no cats", "Keep no dogs", "End"), schema, answer, probability=0.99)
    assert reply.data == {"summary": "about cats and about dogs", "kind": "lease", "bans_dogs": True}
    assert reply.review == {}


def test_choices_that_differ_are_flagged():
    schema = record_of(kind={"enum": ["lease", "sale"]})
    reply, _ = run(prose("a", "b", "c", "sold"), schema, lambda it, _: {"kind": "sale" if "sold" in it else "lease"})
    assert reply.data == {"kind": "lease"} and '"sale" in 1' in reply.review["/kind"]


def test_names_that_are_mentioned_throughout_are_listed_once_and_invented_ones_are_not():
    text = prose("Ann Lee and Bob Roy", "Ann Lee", "Cy Fox and Bob Roy", gap=60)
    schema = {"type": "array", "items": TEXT, "minItems": 2}
    reply, _ = run(text, schema, lambda it, _: re.findall(r"[A-C]\w+ [A-Z]\w+", it) or ["Jute Twine"])
    assert (reply.data, reply.review) == (["Ann Lee", "Bob Roy", "Cy Fox"], {})
    assert "such as 'Jute Twine', are not printed" in reply.notices[0]


def test_an_invented_row_is_not_asked_about_again_and_a_list_of_only_such_is_flagged():
    def answer(document, question):
        return {"rows": [{"name": "Jute Twine", "amount": "6.40"}]} if document else "copied"

    reply, model = run(prose("a", "b", "c"), ROWS, answer, probability=0.99)
    assert reply.data == {"rows": []} and "were left out" in reply.review["/rows"]
    assert not any("you read" in prompt_of(request) for request in model.requests)


def test_a_count_is_worked_out_from_the_parts_and_flagged():
    def answer(document, question):
        if "Combine" in question:
            return {"dogs": sum(map(int, re.findall(r": (\d+)", document)))}
        return {"dogs": str(document.count("A dog"))} if document else verdict(question)

    reply, _ = run(prose("A dog\nA dog\n2 cats", "A dog", gap=90), record_of(dogs=NUMBER), answer, probability=0.99)
    assert reply.data == {"dogs": 3} and "worked out from" in reply.review["/dogs"]


def test_a_lists_limits_hold_for_the_merged_list():
    text = prose("Pay 1.50", "Pay 2.50", "Pay 1.50", "Pay 3.50")
    for limits, data in (({"uniqueItems": True}, [1.5, 2.5, 3.5]), ({"maxItems": 3}, [1.5, 2.5, 1.5])):
        reply, _ = run(text, {"type": "array", "items": NUMBER, **limits}, lambda it, _: re.findall(r"\d\.50", it))
        assert reply.data == data and bool(reply.review) == ("maxItems" in limits)


@pytest.mark.parametrize("skipped", [None, "Lamp 77"])
def test_sums_and_validators_see_the_merged_record(skipped):
    class Row(BaseModel):
        name: str
        amount: float

    class Bill(BaseModel):
        rows: list[Row]
        total: float

        @model_validator(mode="after")
        def adds_up(self):
            if sum(row.amount for row in self.rows) != self.total:
                raise ValueError("does not add up")
            return self

    def answer(document, question):
        found = re.findall(r"(Lamp \d+) \| 2 \| 1.50 \| (3.00)", document)
        rows = [{"name": name, "amount": amount} for name, amount in found if name != skipped]
        return {"rows": rows, "total": first(r"Total (.+)", document)}

    reply, _ = run("".join(f"Lamp {n} | 2 | 1.50 | 3.00\n" for n in range(10, 110)) + "Total 300.00", Bill, answer)
    assert reply.review.keys() == ({"", "/rows"} if skipped else set())


def test_dates_are_read_as_the_whole_document_shows():
    schema = record_of(due={"type": "string", "format": "date"})
    text = prose("Signed 27/03/2024", "Due 03/04/2024", gap=100)
    reply, _ = run(text, schema, lambda it, _: {"due": first("Due (.+)", it)})
    assert (reply.data, reply.review) == ({"due": "2024-04-03"}, {})


def test_a_part_whose_answer_is_cut_off_is_cut_again():
    table = "".join(f"Lamp {n} | {n}.50\n" for n in range(40))
    reply, _ = run(table, ROWS, table_rows, 32768, max_tokens=150)
    assert [row["amount"] for row in reply.data["rows"]] == [n + 0.5 for n in range(40)]
    with pytest.raises(OutputError, match="cut off") as raised:
        run(table * 50, ROWS, table_rows, 32768, max_tokens=2)
    assert raised.type is OutputError


def test_a_model_that_repeats_itself_is_stopped_long_before_the_context_is_full():
    def answer(document, question):
        return {
            "city": "Leeds, " * 20_000 if "Mill" in document and "Leeds" in document else first("(Leeds)", document)
        }

    reply, model = run(prose("Mill Shop", "Leeds", gap=4), record_of(city=TEXT), answer, 10**6)
    assert (reply.data, reply.review) == ({"city": "Leeds"}, {})
    assert max(request.sampling["max_tokens"] for request in model.requests) < 5000


def test_the_answer_for_one_page_may_be_as_long_as_its_rows():
    table = "\n".join(f"Lamp {n} | {n}.50" for n in range(40))
    answer = {"rows": [{"name": "Lamp " * 100, "amount": "0.50"}] * 40}
    _, model = run(table, ROWS, lambda *_: answer, 10**6)
    assert len(model.requests) == 1


def test_a_part_that_gives_no_answer_is_flagged_and_loses_no_other():
    def answer(document, question):
        return {"rows": [{"name": "x", "amount": "1"}] * 400} if "Lamp 3x9 " in document else table_rows(document)

    pages = ["\n".join(f"Lamp {page}x{n} | {n}.50" for n in range(20)) for page in range(1, 5)]
    reply, _ = run(Document(pdf(*pages)), ROWS, answer)
    assert 75 <= len(reply.data["rows"]) < 80 and "text on page 3 could not be read" in reply.review[""]


def test_refusals(monkeypatch):
    with pytest.raises(ContextLengthError):
        run(FILLER * 500, ROWS, table_rows, 100)
    monkeypatch.setattr(form, "MAX_CHARACTERS", 1000)
    with pytest.raises(ContextLengthError, match="the limit is 1,000"):
        run(FILLER * 500, ROWS, table_rows)


class Payment(BaseModel):
    milestone: int
    amount: float
    due: date


class Contract(BaseModel):
    payments: list[Payment]


@pytest.mark.slow
@pytest.mark.parametrize("max_context", [4096, 32768])
@pytest.mark.parametrize("is_real", [False, True], ids=["pattern", "default model"])
def test_the_payments_of_a_contract_of_sixty_pages(shared, max_context, is_real):
    def answer(document, question):
        found = re.findall(r"EUR ([\d,]+) for Milestone (\d+) by (\d+ \w+ \d+)", " ".join(document.split()))
        return {"payments": [{"milestone": number, "amount": amount, "due": due} for amount, number, due in found]}

    folder = shared / "documents" / "awkward"
    options = {"quantization": "int8", "max_context": max_context} if is_real else {}
    with LLM(EXTRACTION_MODEL if is_real else Answering(answer, max_context), **options) as llm:
        found = llm.extract(folder / "contract.pdf", schema=Contract).data["payments"]
    right = json.loads((folder / "contract.payments.json").read_text())
    assert sum(found.count(payment) == 1 for payment in right) >= (57 if is_real else 60) and len(found) <= 60
