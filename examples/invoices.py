"""Read a folder of invoices, be they PDFs, scans or photos, and add them up. Run again, it reads only what is new.

python examples/invoices.py [FOLDER]
"""

import datetime
import sys
from pathlib import Path

from pydantic import BaseModel

from treadle import LLM, TreadleError


class Invoice(BaseModel):
    company: str
    date: datetime.date
    total: float


folder = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).with_name("invoices")
files = sorted(file for file in folder.iterdir() if file.is_file() and not file.name.startswith("."))

owed = 0.0
with LLM("ibm-granite/granite-3.3-2b-instruct", quantization="int8") as llm:
    replies = llm.extract_many(files, schema=Invoice, checkpoint="invoices.checkpoint", progress=True)
    for file, reply in zip(files, replies, strict=True):
        if isinstance(reply, TreadleError):  # one bad file spoils no other
            print(f"{file.name:16}not read: {reply}")
            continue
        invoice = reply.parsed
        owed += invoice.total
        print(f"{file.name:16}{invoice.company:28}{invoice.date!s:12}{invoice.total:10.2f}")
        for field, reason in reply.review.items():
            print(f"  check {field or 'the invoice'}: {reason}")
print(f"{'Total':56}{owed:10.2f}")
