"""What the model is asked, and the schemas that it answers under. Neither is the user's schema."""

import json
from typing import Any

from treadle.extraction.schema.fields import Field, ListField, ObjectField, ScalarField, UnionField
from treadle.extraction.schema.roles import purpose_of

INSTRUCTIONS = (
    "You fill in a form from a document, as JSON.\n"
    "Give each value alone: no label, and nothing that merely stands beside it. Keep a value whole when it runs over "
    "several lines. Keep its spelling, and write dates and numbers as they are printed. Write null for what the "
    "document does not give."
)

COPIED_OR_JUDGED = """A clerk fills in a form from a document. Some fields are copied: their value is printed in the \
document, like a name, an address, a code, a product or an amount. Others are judged: the clerk has to work the value \
out, like a summary, a classification, an opinion or a count.

Say whether each field is copied or judged.
surname -> copied
abstract: the gist in your own words -> judged
price -> copied
tone -> judged
reference: the booking code -> copied
kind: what sort of letter it is -> judged

The field:
{}

Answer with one word, copied or judged."""
COPIED_FIELD = "surname"  # the first example above

KIND_OF_AMOUNT = """A till receipt prints this label beside an amount, perhaps in another language or misspelt: "{}"
Does it mean the change that the customer got back, a tax, a discount, a payment, or a total? Answer with one word."""

# What the label beside an amount, a date or a code may mean.
LABEL_MEANINGS = {
    "number": {
        "tax": 'the tax itself ("VAT", "Total moms", "BTW 21%")',
        "discount": 'a reduction or saving ("Sconto", "Korting")',
        "shipping": 'postage, freight or delivery ("Spedizione")',
        "tip": "a gratuity",
        "fee": "a charge for something else",
        "subtotal": 'the sum before tax ("Total excl. VAT", "Imponibile")',
        "total": 'the final sum ("Total incl. VAT", "Totale")',
        "payment": "cash or a card",
        "change": "money handed back",
        "other": "a product, or anything else",
    },
    "date": {
        "issue": 'when the document was written ("Date", "Data fattura", "Fakturadatum")',
        "due": 'a deadline, or by when to pay ("Pay by", "Payable within 14 days, until", "Scadenza", "Förfallodatum")',
        "delivery": 'when goods were sent or delivered, or a service was done ("Dispatched", "Date of service")',
        "order": "when it was ordered",
        "period": "a span of time that is billed",
        "other": "anything else",
    },
    "text": {
        "vat": 'a VAT, GST or tax number ("Partita IVA", "BTW-nr", "NIF", "ABN", "UID")',
        "company": 'a firm\'s number in a register ("Company No", "KvK", "Org.nr", "DUNS", "GLN")',
        "customer": 'the customer\'s own number or account ("Client ID", "Klantnummer", "Member")',
        "order": 'an order ("Your order", "P.O.", "Ordine", "Your reference")',
        "invoice": 'this invoice or receipt ("Fattura n.", "Bill No")',
        "bank": 'a bank account ("IBAN", "Sort code")',
        "phone": "a telephone or fax",
        "other": "a product, a delivery, a till, or anything else",
    },
}

PART_NOTE = "This is one part of a longer document. Give all that this part has, and null or [] for what it has not.\n"

FIRST_OR_LATER_PAGE = """A pile of paper holds several documents, such as invoices, receipts and letters.

The document in hand begins:
<page>
{}
</page>

Its latest page ends:
<page>
{}
</page>

The next page of the pile begins:
<page>
{}
</page>

A new document opens with its own title, number, date or greeting. A page that goes on with the rows, totals, payment \
details, terms or signatures of the document in hand is a continuation. Is the next page new or a continuation? Answer \
with one word."""


def tagged_document(text: str) -> str:
    return f"<document>\n{text}\n</document>\n\n"


def field_line(name: str, description: str) -> str:
    return f"{name}: {description}" if description else name


def form_question(root: Field) -> str:
    """The fields to fill in, a line for each."""
    lines = _field_lines(root, is_top=True) or [f"- {field_line('the answer', root.description)}"]
    opening = "Fields, for each element of a list:" if isinstance(root, ListField) else "Fields:"
    return "\n".join([opening, *lines])


def label_question(kind: str, label: str) -> str:
    """What comes before the label is cached. With the last sentence there too, a tenth more answers were wrong."""
    noun = {"number": "amount", "text": "code"}.get(kind, kind)
    return "\n".join(
        [
            f"Say which {noun} of an invoice or receipt a label stands for. It may be in any language, or abbreviated.",
            *(f"{meaning}: {explanation}" for meaning, explanation in LABEL_MEANINGS[kind].items()),
            f'\nThe label: "{label}"\nAnswer with one word.',
        ]
    )


def quotation_question(field: str) -> str:
    return f"Quote the line of the document that gives this, with its label:\n- {field}"


def single_field_question(field: str) -> str:
    return f"Fields:\n- {field}"


def whole_question(field: str) -> str:
    return f"These are the answers for the parts of one long document. Combine them into one for the whole:\n- {field}"


def single_field_schema(name: str, schema: Any) -> dict[str, Any]:
    return {"type": "object", "properties": {name: schema}, "required": [name], "additionalProperties": False}


def working_schema(field: Field, may_be_absent: bool = False) -> Any:
    """The schema that the model fills. Printed values are nullable free text, as a format would distort them."""
    schema: Any = True
    match field:
        case ScalarField(kind="choice"):
            schema = {"anyOf": list(field.forms)}
        case ScalarField():
            # A length that the user set also keeps a weak model from running on.
            lengths = [form.get("maxLength") for form in field.forms] if field.kind == "text" else [None]
            schema = {"type": "string"} | ({} if None in lengths else {"maxLength": max(filter(None, [*lengths, 1]))})
        case ListField():
            schema = {"type": "array", "items": working_schema(field.item), **field.limits}
        case UnionField():
            schema = {"anyOf": [working_schema(option) for option in field.options]}
        case ObjectField():
            properties = {
                name: _property_schema(child, name in field.required) for name, child in field.properties.items()
            }
            others = working_schema(field.values) if field.values else False
            schema = {"type": "object", "properties": properties, "required": list(properties)}
            schema |= {"additionalProperties": others, "propertyNames": field.key_schema}
    return {"anyOf": [schema, {"type": "null"}]} if may_be_absent or field.nullable else schema


def _property_schema(field: Field, is_required: bool) -> Any:
    is_printed = isinstance(field, ScalarField) and field.kind != "choice"
    return working_schema(field, is_printed or not (is_required or isinstance(field, ListField)))


def _field_lines(field: Field, is_top: bool = False) -> list[str]:
    match field:
        case ListField():
            return _field_lines(field.item)
        case UnionField():
            return list(dict.fromkeys(line for option in field.options for line in _field_lines(option)))
        case ObjectField():
            lines = []
            for name, child in field.properties.items():
                is_money = is_top and isinstance(child, ScalarField) and child.kind == "number"
                hint = " (amount of money)" if is_money and purpose_of(name, child.description, "number") else ""
                lines.append(f"- {field_line(name + hint + _hint(child), child.description)}")
                lines += [f"  {line}" for line in _field_lines(child)]
            return lines
    return []


def _hint(field: Field) -> str:
    if isinstance(field, ListField):
        return " (a list)" + _hint(field.item)
    if not isinstance(field, ScalarField):
        return ""
    values = [value for form in field.forms for value in form.get("enum", ())]
    if any(form.get("type") == "boolean" for form in field.forms):
        values += [True, False]
    limits = [f"{key} {form[key]}" for form in field.forms for key in ("minimum", "maximum") if key in form]
    hint = ", ".join(filter(None, [" or ".join(json.dumps(value, ensure_ascii=False) for value in values), *limits]))
    return f" ({hint})" if hint else ""
