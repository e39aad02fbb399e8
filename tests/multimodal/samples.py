"""Pictures, documents and recordings made for the tests."""

import io
from fractions import Fraction

import numpy as np
import PIL.Image

from treadle_multimodal import load
from treadle_types.media import Media


def photo(width=64, height=48, seed=0):
    """Smooth colours that differ in every corner."""
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return PIL.Image.fromarray(coarse).resize((width, height), PIL.Image.Resampling.BICUBIC)


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def seen(source):
    """The pixels that a model would be shown."""
    (picture,) = load(Media(source))
    image = picture.decode()
    assert (image.mode, image.size) == ("RGB", (picture.width, picture.height))
    return np.asarray(image).astype(int)


def distance(pixels, image):
    return np.abs(pixels - np.asarray(image.convert("RGB")).astype(int)).mean()


def pdf(*pages, trailer="", catalog="", extra=()):
    """A page for each text or, as bytes, content stream. Each of `extra` is an object, numbered from 4."""
    first = 4 + len(extra)
    kids = " ".join(f"{first + 2 * index} 0 R" for index in range(len(pages)))
    objects = [
        f"<</Type/Catalog/Pages 2 0 R{catalog}>>",
        f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>",
        "<</Type/Font/Subtype/Type1/BaseFont/Helvetica/Encoding/WinAnsiEncoding>>",
        *extra,
    ]
    annotations = f"/Annots[{' '.join(f'{number} 0 R' for number in range(4, first))}]" if catalog else ""
    for page in pages:
        lines = "" if isinstance(page, bytes) else "".join(f"({line})Tj T* " for line in page.splitlines())
        stream = page.decode() if isinstance(page, bytes) else lines and f"BT/F 14 Tf 20 TL 40 540 Td {lines}ET"
        resources = f"/MediaBox[0 0 420 595]/Resources<</Font<</F 3 0 R>>>>{annotations}"
        objects.append(f"<</Type/Page/Parent 2 0 R{resources}/Contents {len(objects) + 2} 0 R>>")
        objects.append(f"<</Length {len(stream)}>>stream\n{stream}\nendstream")
    text, table = "%PDF-1.4\n", ""
    for number, body in enumerate(objects, 1):
        text, table = f"{text}{number} 0 obj\n{body}\nendobj\n", f"{table}{len(text):010} 00000 n \n"
    size = len(objects) + 1
    end = f"trailer<</Size {size}/Root 1 0 R{trailer}>>\nstartxref\n{len(text)}\n%%EOF\n"
    return f"{text}xref\n0 {size}\n0000000000 65535 f \n{table}{end}".encode("cp1252")


def stream(data, entries=""):
    return f"<<{entries}/Length {len(data)}>>stream\n{data}\nendstream"


def with_resources(data, resources):
    """Gives each page of `pdf` more resources. PDFium finds the objects again, though they have moved."""
    fonts = "/Font<</F 3 0 R"
    more = resources.replace("/Font<<", fonts) if "/Font<<" in resources else f"{fonts}>>{resources}"
    return data.replace(f"/Resources<<{fonts}>>".encode(), f"/Resources<<{more}".encode())


def mapped_font(glyphs, drawn=None):
    """Objects 4 and 5 of a PDF: a font that says its glyphs are these texts, whatever is drawn. And their codes."""
    codes = drawn or "".join(" " if glyph == " " else chr(65 + glyphs.index(glyph)) for glyph in glyphs)
    pairs = dict(zip(codes, glyphs, strict=True))
    entries = "".join(f"<{ord(code):02x}><{glyph.encode('utf-16-be').hex()}>" for code, glyph in pairs.items())
    table = (
        f"begincmap 1 begincodespacerange<00><ff>endcodespacerange {len(pairs)} beginbfchar{entries}endbfchar endcmap"
    )
    return ["<</Type/Font/Subtype/Type1/BaseFont/Helvetica/ToUnicode 5 0 R>>", stream(table)], codes.encode().hex()


def locked_pdf():
    lock = f"<</Filter/Standard/V 1/R 2/P -4/O<{'ab' * 32}>/U<{'cd' * 32}>>>"
    return pdf("Secret", extra=[lock], trailer="/Encrypt 4 0 R/ID[<00><00>]")


def numbered(number, width=64, height=48):
    """A frame that shows its number in eight stripes."""
    stripes = np.unpackbits(np.uint8([number])) * 255
    return np.tile(stripes.repeat(width // 8)[None, :, None], (height, 1, 3))


def number_of(image):
    return int(np.packbits(np.asarray(image.convert("L").resize((8, 1), PIL.Image.Resampling.BOX)) > 127)[0])


def movie(frames=30, format="mp4", codec="libx264", *, rate=10, times=None, sound=None, turn=None, options=None, **own):
    """Numbered frames, or these arrays, at a rate or at `times`. `sound` is mono at 16 kHz; `own` is for the codec."""
    import av

    frames = [numbered(number) for number in range(frames)] if isinstance(frames, int) else frames
    file, tick = io.BytesIO(), Fraction(1, 1000) if times else Fraction(1, rate)
    with av.open(file, "w", format=format, options=options) as container:
        stream = container.add_stream(codec, rate, options={"g": "8", **own})
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt, stream.codec_context.time_base = "yuvj420p" if codec == "mjpeg" else "yuv420p", tick
        if turn:
            stream.set_display_rotation(*turn)
        track = None if sound is None else container.add_stream("aac", 16000, layout="mono")
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts, frame.time_base = round(times[index] / tick) if times else index, tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if track:
            samples = av.AudioFrame.from_ndarray(np.float32(sound)[None], "fltp", "mono")
            samples.sample_rate, samples.pts = 16000, 0
            container.mux([*track.encode(samples), *track.encode()])
    return file.getvalue()


def tone(seconds=1.0, hertz=440):
    return np.float32(np.sin(np.arange(int(seconds * 16000)) * 2 * np.pi * hertz / 16000) / 4)


def recording(samples, format="wav", codec="pcm_s16le"):
    """Samples at 16 kHz, as [time] or [channels, time]."""
    import av

    file, samples = io.BytesIO(), np.float32(np.atleast_2d(samples))
    layout = "mono" if len(samples) == 1 else "stereo"
    with av.open(file, "w", format=format) as container:
        stream = container.add_stream(codec, 16000, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples, "fltp", layout)
        frame.sample_rate, frame.pts = 16000, 0
        container.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()
