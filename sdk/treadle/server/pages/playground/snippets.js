// One request as a body, as Python and as curl.

const SERVER = location.origin + location.pathname.replace(/\/$/, "");
const KEYED = document.body.dataset.keyed === "true";
const JSON_WORDS = { true: "true", false: "false", null: "null" };
const PYTHON_WORDS = { true: "True", false: "False", null: "None" };

class Code {
  constructor(text) { this.text = text; }
}

/** Data as source text, with whatever fits on a line kept to one. */
function layout(value, words = JSON_WORDS, indent = "", width = 72) {
  if (value instanceof Code) return value.text;
  if (value === null || typeof value === "boolean") return words[value];
  if (typeof value !== "object") return JSON.stringify(value);
  const list = Array.isArray(value), inner = indent + (words === PYTHON_WORDS ? "    " : "  ");
  const items = Object.entries(value).filter(([, item]) => item !== undefined).map(([key, item]) => {
    const label = list ? "" : `${JSON.stringify(key)}: `;
    return label + layout(item, words, inner, 72 - label.length);
  });
  const [open, close] = list ? "[]" : "{}", line = open + items.join(", ") + close;
  if (indent.length + line.length <= width && !line.includes("\n")) return line;
  return `${open}\n${items.map((item) => inner + item).join(",\n")}\n${indent}${close}`;
}

function mediaPart(file, base64) {
  const url = `data:${file.type || "application/octet-stream"};base64,${base64}`;
  const format = { "audio/wav": "wav", "audio/x-wav": "wav", "audio/mpeg": "mp3" }[file.type];
  if (file.type.startsWith("image/")) return { type: "image_url", image_url: { url } };
  if (format) return { type: "input_audio", input_audio: { data: base64, format } };
  return { type: "file", file: { filename: file.name, file_data: url } };
}

/** The body of a chat completion. `contents` holds each file in base64. */
function chatBody(request, contents) {
  const { model, system, message, files, schema, options, later } = request;
  const parts = files.map((file, index) => mediaPart(file, contents[index]));
  const content = parts.length ? [...parts, ...(message ? [{ type: "text", text: message }] : [])] : message;
  return {
    model,
    messages: [...(system ? [{ role: "system", content: system }] : []), { role: "user", content }, ...later],
    response_format: schema && { type: "json_schema", json_schema: { name: "answer", schema } },
    ...options,
    stream: true,
  };
}

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

function asCurl(request) {
  const key = KEYED ? ['-H "Authorization: Bearer $TREADLE_API_KEY"'] : [];
  const command = (path, ...flags) => [`curl -sN ${quoted(SERVER + path)}`, ...key, ...flags].join(" \\\n  ");
  if (request.speech) {
    const fields = [`model=${request.model}`, "response_format=verbose_json"].map((f) => `--form-string ${quoted(f)}`);
    const upload = (name) => command("/v1/audio/transcriptions", ...fields, `-F ${quoted(`file=@${JSON.stringify(name)}`)}`);
    return recordingNames(request).map(upload).join("\n");
  }
  // The shell puts each file into the body, so all else in it must be escaped.
  const mark = `file${Math.random().toString(36).slice(2)}`;
  const body = layout(chatBody(request, request.files.map((_, index) => `${mark}-${index}`)))
    .replace(/[\\$`]/g, "\\$&")
    .replace(RegExp(`${mark}-(\\d+)`, "g"), (_, i) => `$(base64 < ${quoted(request.files[i].name)} | tr -d '\\n')`);
  return `${command("/v1/chat/completions", "-H 'Content-Type: application/json'", "--data-binary @-")} <<JSON\n${body}\nJSON`;
}

const recordingNames = ({ files }) => (files.length ? files.map((file) => file.name) : ["recording.wav"]);

function asPython(request) {
  const { model, system, message, files, schema, options, later, speech } = request;
  const python = (value, indent) => layout(value, PYTHON_WORDS, indent);
  const path = (name) => `Path(${python(name)})`;
  const imports = [KEYED && "import os", (speech || files.length) && "from pathlib import Path", "from treadle import LLM"];
  const key = KEYED ? ', api_key=os.environ["TREADLE_API_KEY"]' : "";
  const lines = [...imports.filter(Boolean), "", `llm = LLM(${python(model)}, base_url=${python(SERVER)}${key})`];
  if (speech) return [...lines, ...recordingNames(request).map((name) => `print(llm.transcribe(${path(name)}).text)`)].join("\n");

  const parts = [...files.map((file) => new Code(path(file.name))), ...(message ? [message] : [])];
  const content = files.length ? parts : message;
  const keywords = Object.entries({ system: system || undefined, schema, ...options }).filter(([, v]) => v !== undefined);
  lines.push(
    "reply = llm.chat(",
    `    ${python(later.length ? [{ role: "user", content }, ...later] : content, "    ")},`,
    ...keywords.map(([name, value]) => `    ${name}=${python(value, "    ")},`),
    ")",
  );
  const answer = schema ? "(reply.parsed, reply.confidence)" : "(reply.text)";
  return [...lines, options.tools ? `print(reply.tool_calls or ${schema ? answer : "reply.text"})` : `print${answer}`].join("\n");
}
