"""The longest silence in one stream while another client does something heavy to the same server.

python benchmarks/stalls.py [--upload-mib 100]
"""

import argparse
import base64
import json
import random
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from itertools import pairwise
from urllib.parse import urlsplit

from yardstick import served

CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "Tell a story."}], "max_tokens": 1}
ENDLESS = HELLO | {"stream": True, "ignore_eos": True, "max_tokens": 8000}


def post(address, body, path=CHAT, kind="application/json"):
    connection = HTTPConnection(*address)
    connection.request("POST", path, body, {"Content-Type": kind})
    return connection.getresponse()


def slow_reader(address):
    body = json.dumps(ENDLESS | {"logprobs": True, "top_logprobs": 20}).encode()
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect(address)
        connection.sendall(
            b"POST %b HTTP/1.1\r\nHost: h\r\nContent-Length: %d\r\n\r\n%b" % (CHAT.encode(), len(body), body)
        )
        time.sleep(3)
    return "unread"


def disturbances(size):
    noise = random.Random(0).randbytes(size)
    url = "data:image/png;base64," + base64.b64encode(noise[: size * 3 // 4]).decode()
    picture = {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]}
    fields = {f"field_{n}": {"type": "string", "pattern": f"^[a-z]{{{n % 50}}}{n}$"} for n in range(12_000)}
    schema = {"structured_outputs": {"json": {"properties": fields, "required": list(fields)}}, "show_schema": False}
    short = {"patternProperties": {f"(a|b)*a(a|b){{{n}}}": {"type": "integer"} for n in range(10, 30)}}
    bodies = {
        "a picture in the body": picture,
        "a million values": HELLO | {"metadata": [[n] for n in range(1_000_000)]},
        "300,000 messages": HELLO | {"messages": HELLO["messages"] * 300_000},
        "a schema of 12,000 patterns": HELLO | schema,
        "a short schema that never compiles": HELLO | {"structured_outputs": {"json": short}},
    }
    yield "nothing", lambda address: time.sleep(1)
    yield "a slow reader", slow_reader
    for name, body in bodies.items():
        data = json.dumps(body).encode()
        yield name, lambda address, data=data: post(address, data).status
    part = b'--edge\r\nContent-Disposition: form-data; name="file"; filename="a.wav"\r\n\r\n%b\r\n--edge--\r\n' % noise
    kind = "multipart/form-data; boundary=edge"
    yield "a file in a form", lambda address: post(address, part, "/v1/audio/transcriptions", kind).status


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--upload-mib", type=int, default=100)
    args = parser.parse_args()
    command = [sys.executable, "-m", "treadle", "serve", args.model, "--quantization", "int8", "--port", "{port}"]
    with served(command) as (url, _), ThreadPoolExecutor(1) as pool:
        address = urlsplit(url).hostname, urlsplit(url).port
        post(address, json.dumps(HELLO | {"response_format": {"type": "json_object"}})).read()
        for name, disturb in disturbances(args.upload_mib << 20):
            with post(address, json.dumps(ENDLESS)) as stream:
                for _ in range(10):
                    stream.readline()
                times, other = [time.perf_counter()], pool.submit(disturb, address)
                while not other.done() and stream.readline():
                    times.append(time.perf_counter())
            silence = max(after - before for before, after in pairwise(times))
            took = round(times[-1] - times[0], 2)
            print(json.dumps({"beside": name, "got": other.result(), "took_s": took, "silence_s": round(silence, 3)}))


if __name__ == "__main__":
    main()
