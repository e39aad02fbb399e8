// A request as Python and as curl.

const SERVER = location.origin + location.pathname.replace(/\/$/, "");
const KEYED = document.body.dataset.keyed === "true";

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
const recordingNames = ({ files }) => (files.length ? files.map(({ file }) => file.name) : ["recording.wav"]);

function asCurl(request) {
  const key = KEYED ? ['-H "Authorization: Bearer $TREADLE_API_KEY"'] : [];
  const command = (path, ...flags) => [`curl -sS -w '\\n' ${quoted(SERVER + path)}`, ...key, ...flags].join(" \\\n  ");
  if (request.mode === "speech") {
    const model = `--form-string ${quoted(`model=${request.model}`)}`;
    const upload = (name) => command("/v1/audio/transcriptions", model, `-F ${quoted(`file=@${JSON.stringify(name)}`)}`);
    return recordingNames(request).map(upload).join("\n");
  }
  const [path, bodyOf] = request.mode === "extract" ? ["/v1/extract", extractBody] : ["/v1/chat/completions", chatBody];
  // The shell puts each file into the body, so all else in it must be escaped.
  const mark = `file${Math.random().toString(36).slice(2)}`;
  const body = layout(bodyOf(request, request.files.map((_, index) => `${mark}-${index}`)))
    .replace(/[\\$`]/g, "\\$&")
    .replace(RegExp(`${mark}-(\\d+)`, "g"), (_, i) => `$(base64 < ${quoted(request.files[i].file.name)} | tr -d '\\n')`);
  return `${command(path, "-H 'Content-Type: application/json'", "--data-binary @-")} <<JSON\n${body}\nJSON`;
}

const python = (value) => layout(value, PYTHON_WORDS, "    ");
const pythonKeywords = (keywords) => Object.entries(keywords)
  .filter(([, value]) => value !== undefined)
  .map(([name, value]) => `${name}=${python(value)}`);
const hasOptions = ({ options = {} }) => Object.keys(options).length > 0;

function pythonFile(entry) {
  const path = `Path(${python(entry.file.name)})`;
  return new Code(hasOptions(entry) ? `Document(${[path, ...pythonKeywords(entry.options)].join(", ")})` : path);
}

function pythonCall(start, input, keywords) {
  return [`${start}(`, ...[python(input), ...pythonKeywords(keywords)].map((line) => `    ${line},`), ")"];
}

/** For each mode, the lines that follow the making of `llm`. */
const PYTHON_LINES = {
  speech: (request) => [
    `for name in ${layout(recordingNames(request), PYTHON_WORDS)}:`,
    "    try:",
    "        print(llm.transcribe(Path(name)).text)",
    "    except MediaError as error:",
    "        print(error)",
  ],
  extract({ files, schema, options }) {
    const input = files.length > 1 ? files.map(pythonFile) : pythonFile(files[0]);
    const print = 'print(reply.parsed, reply.sources, reply.review, reply.notices, sep="\\n")';
    if (!options.each) return [...pythonCall("reply = llm.extract", input, { schema, ...options }), print];
    return [...pythonCall("replies = llm.extract_each", input, { schema, ...options }), "for reply in replies:", `    ${print}`];
  },
  chat({ system, message, files, schema, options, later }) {
    const content = files.length ? [...files.map(pythonFile), ...(message ? [message] : [])] : message;
    const input = later.length ? [{ role: "user", content }, ...later] : content;
    const answer = schema ? "(reply.parsed, reply.confidence)" : "(reply.text)";
    return [
      ...pythonCall("reply = llm.chat", input, { system: system || undefined, schema, ...options }),
      options.tools ? `print(reply.tool_calls or ${schema ? answer : "reply.text"})` : `print${answer}`,
    ];
  },
};

function asPython(request) {
  const { mode, model, files } = request;
  const names = ["LLM", files.some(hasOptions) && "Document", mode === "speech" && "MediaError"].filter(Boolean);
  const imports = [KEYED && "import os", (mode === "speech" || files.length) && "from pathlib import Path"].filter(Boolean);
  const key = KEYED ? ', api_key=os.environ["TREADLE_API_KEY"]' : "";
  const client = `llm = LLM(${python(model)}, base_url=${python(SERVER)}${key})`;
  return [...imports, `from treadle import ${names.join(", ")}`, "", client, ...PYTHON_LINES[mode](request)].join("\n");
}

function showSnippets(request, fault) {
  $("python").textContent = fault ? `# ${fault.message}` : asPython(request);
  $("curl").textContent = fault ? `# ${fault.message}` : asCurl(request);
  const unsaved = request?.files.filter((entry) => entry.needsSaving).map(({ file }) => file.name) ?? [];
  $("snippet-note").textContent = [
    request?.files.length && "Run this in the folder that holds the files.",
    unsaved.length && `To save ${unsaved.join(" and ")} there, click the name in the request.`,
    request?.later?.length && "It includes the tool results that you sent.",
  ].filter(Boolean).join(" ");
}
