"""Time, memory and rows found in extraction from long PDFs, as a Markdown table.

python benchmarks/long_documents.py [--pages 60 600] [--kind contract statement] [--model NAME] [--part-size N ...]

A contract has one payment on each page, among clauses. A statement has a table of 30 rows on each. With no model, a
regular expression answers in its place, which leaves the cost of reading, cutting, grounding and merging. Each run has
a process of its own. A part size of 0 reads the document whole.
"""

import argparse
import random
import re
import resource
import textwrap
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from datetime import date, timedelta
from itertools import product

from pydantic import BaseModel

from treadle import LLM, Document
from treadle.extraction.parts import reading
from treadle.testing import Scripted
from treadle.types.job import Job
from treadle.types.request import Request

HEADER = ["Kind", "Pages", "Part size", "Rows", "Found once", "Other rows", "Prompt tokens", "Seconds", "Peak MB"]
ROWS_ON_PAGE = 30
SUBJECTS = ["The Builder", "The Owner", "Each party", "The Surveyor", "Any subcontractor"]
DUTIES = [
    "shall keep the site clean and give notice of any damage within 14 days",
    "may inspect the works at any reasonable time and take samples of the materials",
    "is not liable for a delay that is caused by weather, strikes or an order of a public body",
    "shall hold the drawings in confidence and return them when the works are complete",
]


class Payment(BaseModel):
    due: date
    amount: float


class Payments(BaseModel):
    payments: list[Payment]


class Matcher(Scripted):
    """Answers with each date and amount that it is shown."""

    info = replace(Scripted.info, max_context=32768)

    def submit(self, request: Request) -> Job:
        found = re.findall(r"(\d{4}-\d\d-\d\d)\D+([\d,]+\.\d\d)", str(request.turns[-1].parts[-1]))
        return Scripted([{"payments": [{"due": due, "amount": amount} for due, amount in found]}]).submit(request)


def document(kind: str, pages: int) -> tuple[bytes, list[Payment]]:
    rng, payments, contents = random.Random(0), [], []

    def payment() -> Payment:
        due = date(2024, 1, 1) + timedelta(rng.randrange(1500))
        payments.append(Payment(due=due, amount=rng.randrange(1000, 9_000_000) / 100))
        return payments[-1]

    for _ in range(pages):
        if kind == "statement":
            rows = [payment() for _ in range(ROWS_ON_PAGE)]
            lines = [["Due", "Payee", "Amount"]]
            lines += [[str(it.due), rng.choice(SUBJECTS), f"{it.amount:,.2f}"] for it in rows]
        else:
            clauses, row = [f"{rng.choice(SUBJECTS)} {rng.choice(DUTIES)}." for _ in range(26)], payment()
            clauses.insert(rng.randrange(26), f"On {row.due} the Owner shall pay GBP {row.amount:,.2f}.")
            lines = [[line] for line in textwrap.wrap(" ".join(clauses), 100, break_on_hyphens=False)]
        cells = ((40 + 170 * x, 800 - 14 * y, cell) for y, line in enumerate(lines) for x, cell in enumerate(line))
        contents.append("".join(f"BT/F 10 Tf {x} {y} Td({cell})Tj ET\n" for x, y, cell in cells))
    return pdf(contents), payments


def pdf(contents: list[str]) -> bytes:
    kids = " ".join(f"{4 + 2 * index} 0 R" for index in range(len(contents)))
    objects = ["<</Type/Catalog/Pages 2 0 R>>", f"<</Type/Pages/Kids[{kids}]/Count {len(contents)}>>"]
    objects.append("<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>")
    for content in contents:
        page = "/Type/Page/Parent 2 0 R/MediaBox[0 0 595 842]/Resources<</Font<</F 3 0 R>>>>"
        objects += [
            f"<<{page}/Contents {len(objects) + 2} 0 R>>",
            f"<</Length {len(content)}>>stream\n{content}endstream",
        ]
    body = "".join(f"{number} 0 obj\n{text}\nendobj\n" for number, text in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer<</Root 1 0 R>>\n%%EOF\n".encode()


def measure(kind: str, pages: int, part_size: int | None, model: str | None) -> list[object]:
    if part_size is not None:
        reading.PART_SIZE_WITH_LISTS = reading.MAX_WHOLE_SIZE_WITH_LISTS = part_size or 10**9
    data, payments = document(kind, pages)
    with LLM(model, quantization="int8", max_context=32768) if model else LLM(Matcher([])) as llm:
        if not model:  # loads the libraries, which would hide the growth
            llm.extract(Document(document(kind, 1)[0]), schema=Payments)
        start = time.perf_counter()
        reply = llm.extract(Document(data), schema=Payments)
        seconds = time.perf_counter() - start
    counts = Counter((it.due, it.amount) for it in reply.parsed.payments)
    found = sum(counts[it.due, it.amount] == 1 for it in payments)
    computed = reply.usage.prompt_tokens - reply.usage.cached_tokens
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    size = "whole" if part_size == 0 else reading.PART_SIZE_WITH_LISTS
    return [kind, pages, size, len(payments), found, counts.total() - found, computed, f"{seconds:.1f}", megabytes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pages", type=int, nargs="+", default=[60, 600])
    parser.add_argument("--kind", choices=["contract", "statement"], nargs="+", default=["contract", "statement"])
    parser.add_argument("--part-size", type=int, nargs="+", default=[None])
    parser.add_argument("--model")
    args = parser.parse_args()
    print("| " + " | ".join(HEADER) + " |\n" + "|---" * len(HEADER) + "|")
    for settings in product(args.kind, args.pages, args.part_size):
        with ProcessPoolExecutor(1) as pool:
            print("| " + " | ".join(map(str, pool.submit(measure, *settings, args.model).result())) + " |", flush=True)


if __name__ == "__main__":
    main()
