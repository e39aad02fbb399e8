"""Receipts of invented shops, with their true values, clean or degraded like a poor photo.

python benchmarks/receipts.py examples/receipt.png --seed 0
python benchmarks/receipts.py examples/receipt.jpg --seed 1 --thermal --font DejaVuSansMono.ttf
"""

import argparse
import io
import json
import random
from datetime import date, timedelta
from typing import Any

from PIL import Image, ImageChops, ImageDraw, ImageEnhance, ImageFilter, ImageFont

OWNERS = ["Juniper", "Larkfield", "Old Mill", "Blue Heron", "Copper Kettle", "Northgate", "Willow Bend", "Tansy Lane"]
STOCK = {
    "Grocery": ["Oat milk", "Brown eggs", "Olive oil", "Green tea", "Basmati rice", "Tomatoes", "Cheddar", "Honey"],
    "Bakery": ["Rye loaf", "Croissant", "Lemon tart", "Baguette", "Carrot cake", "Espresso", "Cinnamon bun"],
    "Hardware": ["Wood glue", "Paint brush", "Masking tape", "Sandpaper", "Door hinge", "Light bulb", "Work gloves"],
    "Stationers": ["Notebook", "Blue ink", "Envelopes", "Pencil case", "Stapler", "Sketch pad", "Calendar"],
}
STREETS = ["Orchard Road", "Quay Street", "Foundry Lane", "Market Square", "Station Road"]
WIDTH, MARGIN, LINE = 480, 36, 38
COLUMNS = 38  # characters on a line of a till roll


def invent(rng: random.Random) -> dict[str, Any]:
    """The values of one receipt, in the shape of examples/receipt.json."""
    trade = rng.choice(list(STOCK))
    cents = {name: rng.randint(120, 1890) for name in rng.sample(STOCK[trade], rng.randint(2, 4))}
    return {
        "shop": f"{rng.choice(OWNERS)} {trade}",
        "date": (date(2024, 1, 1) + timedelta(days=rng.randrange(730))).isoformat(),
        "items": [{"name": name, "price": price / 100} for name, price in cents.items()],
        "total": sum(cents.values()) / 100,
    }


def draw(receipt: dict[str, Any], rng: random.Random, font: str | None = None) -> Image.Image:
    """Print a receipt, in Pillow's own typeface unless a font file is named."""
    image = Image.new("L", (WIDTH, LINE * (len(receipt["items"]) + 11)), 252)
    pen = ImageDraw.Draw(image)
    top = LINE

    def line(left: str = "", centre: str = "", right: str = "", size: int = 24) -> None:
        nonlocal top
        face = ImageFont.truetype(font, size) if font else ImageFont.load_default(size)
        for text, x, anchor in ((left, MARGIN, "lm"), (centre, WIDTH // 2, "mm"), (right, WIDTH - MARGIN, "rm")):
            pen.text((x, top), text, fill=20, font=face, anchor=anchor)
        top += LINE

    def rule() -> None:
        nonlocal top
        for x in range(MARGIN, WIDTH - MARGIN, 12):
            pen.line((x, top - 6, x + 6, top - 6), fill=90, width=2)
        top += LINE * 2 // 3

    line(centre=receipt["shop"], size=30)
    line(centre=f"{rng.randint(2, 98)} {rng.choice(STREETS)}", size=20)
    rule()
    line(f"Date: {receipt['date']}")
    rule()
    for item in receipt["items"]:
        line(item["name"], right=f"{item['price']:.2f}")
    rule()
    line("TOTAL", right=f"${receipt['total']:.2f}", size=28)
    line("Paid by card", size=20)
    rule()
    line(centre="Thank you, come again!", size=20)
    return image


def degrade(image: Image.Image, severity: float, rng: random.Random) -> Image.Image:
    """Tilt, blur, fade, speckle and compress. At severity 0 all is legible, and at 1 little is."""
    image = image.rotate(rng.uniform(-6, 6) * severity, Image.Resampling.BICUBIC, expand=True, fillcolor=200)
    image = image.filter(ImageFilter.GaussianBlur(4 * severity))
    image = ImageEnhance.Contrast(image).enhance(1 - 0.5 * severity)
    speckle = Image.frombytes("L", image.size, rng.randbytes(image.width * image.height))
    image = ImageChops.blend(image, speckle, 0.2 * severity)
    packed = io.BytesIO()
    image.save(packed, "JPEG", quality=round(90 - 70 * severity))
    return Image.open(packed)


def till_roll(receipt: dict[str, Any], rng: random.Random) -> list[str]:
    """The lines that a till prints: the receipt's values, among other numbers that could be taken for them."""

    def row(label: str, amount: float) -> str:
        return f"{label}{amount:>{COLUMNS - len(label)}.2f}"

    total, rule = receipt["total"], "-" * COLUMNS
    tax, cash = round(total / 6, 2), (total // 10 + 1) * 10
    heading = [
        receipt["shop"].upper(),
        f"Co. Reg. No. {rng.randrange(10**7):08}",
        f"{rng.randint(2, 98)} {rng.choice(STREETS)}, Westmere",
        f"Tel 01632 960{rng.randrange(1000):03}",
        f"VAT No. {rng.randint(100, 999)} {rng.randint(1000, 9999)} {rng.randint(10, 99)}",
    ]
    moment = f"{date.fromisoformat(receipt['date']):%d/%m/%y} {rng.randint(8, 19):02}:{rng.randrange(60):02}"
    return [
        *(line.center(COLUMNS) for line in heading),
        rule,
        f"{moment}  Till {rng.randint(1, 4)}  Trans {rng.randrange(10**6):06}",
        rule,
        *(row(item["name"].upper(), item["price"]) for item in receipt["items"]),
        rule,
        row("SUBTOTAL EX VAT", total - tax),
        row("VAT 20%", tax),
        row("TOTAL", total),
        row("CASH", cash),
        row("CHANGE", cash - total),
        rule,
        "Returns within 28 days with receipt".center(COLUMNS),
        "THANK YOU".center(COLUMNS),
    ]


def print_thermal(lines: list[str], rng: random.Random, font: str | None = None) -> Image.Image:
    """Print in dots at a fixed pitch, with a worn head, on paper that has faded unevenly."""
    pitch, leading = 12, 28
    size = (COLUMNS * pitch + 2 * MARGIN, len(lines) * leading + 2 * MARGIN)
    face = ImageFont.truetype(font, 20) if font else ImageFont.load_default(18)
    ink = Image.new("L", size, 0)
    pen = ImageDraw.Draw(ink)
    pen.fontmode = "1"  # a dot is burnt or it is not
    for row, line in enumerate(lines):
        for column, character in enumerate(line):
            pen.text((MARGIN + (column + 0.5) * pitch, MARGIN + (row + 0.7) * leading), character, 255, face, "ms")
    for x in rng.sample(range(MARGIN, size[0] - MARGIN), 10):  # dead elements of the head leave white streaks
        pen.line((x, 0, x, size[1]), fill=0)
    weak_dots = Image.frombytes("L", size, rng.randbytes(size[0] * size[1])).point(lambda it: 255 if it > 30 else 60)
    fading = Image.frombytes("L", (4, 7), bytes(rng.randint(110, 230) for _ in range(28)))
    ink = ImageChops.multiply(ImageChops.multiply(ink, weak_dots), fading.resize(size, Image.Resampling.BICUBIC))
    return ImageChops.subtract(Image.new("L", size, 240), ink)


def scan(paper: Image.Image, rng: random.Random) -> Image.Image:
    """Lay the paper askew on a scanner's glass, with dust and noise."""
    angle = rng.choice((-1, 1)) * rng.uniform(2, 3.5)
    image = paper.resize((paper.width * 3 // 2, paper.height * 3 // 2), Image.Resampling.BILINEAR)
    image = image.rotate(angle, Image.Resampling.BICUBIC, expand=True, fillcolor=205)
    pen = ImageDraw.Draw(image)
    for _ in range(250):
        x, y, radius = rng.randrange(image.width), rng.randrange(image.height), rng.uniform(0.3, 1.4)
        pen.ellipse((x - radius, y - radius, x + radius, y + radius), fill=rng.randint(70, 180))
    noise = Image.frombytes("L", image.size, rng.randbytes(image.width * image.height))
    return ImageChops.blend(image.filter(ImageFilter.GaussianBlur(0.8)), noise, 0.08)


def main() -> None:
    parser = argparse.ArgumentParser(description="Draw a receipt and print its true values.")
    parser.add_argument("output")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--severity", type=float, default=0, help="from 0 (clean) to 1")
    parser.add_argument("--font", help="a TrueType file")
    parser.add_argument("--thermal", action="store_true", help="a scan of a faded till roll, with tax, cash and change")
    args = parser.parse_args()
    rng = random.Random(args.seed)
    receipt = invent(rng)
    if args.thermal:
        image = scan(print_thermal(till_roll(receipt, rng), rng, args.font), rng)
    else:
        image = draw(receipt, rng, args.font)
    image = degrade(image, args.severity, rng) if args.severity else image
    image.save(args.output, quality=45 if args.thermal else 75)  # of a JPEG
    print(json.dumps(receipt))


if __name__ == "__main__":
    main()
