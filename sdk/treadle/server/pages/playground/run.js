// Sends the request, and follows its reply.

let running = null;  // the AbortController of the request under way

const duration = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(1)} s`);

async function call(path, options) {
  const response = await fetch(SERVER + path, options).catch((error) => {
    throw error.name === "AbortError" ? error : Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw Error(body.error?.message ?? `The server answered ${response.status}.`);
}

function base64Of(file) {
  return new Promise((resolve, reject) => Object.assign(new FileReader(), {
    onload: ({ target }) => resolve(target.result.slice(target.result.lastIndexOf(",") + 1)),
    onerror: () => reject(Error(`${file.name} cannot be read.`)),
  }).readAsDataURL(file));
}

/** The events of each piece of a stream, together. */
async function* arrivals(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", piece; !(piece = await reader.read()).done;) {
    const blocks = (rest + piece.value).split("\n\n");
    rest = blocks.pop();
    yield blocks.filter((block) => block.startsWith("data: ")).map((block) => JSON.parse(block.slice(6)));
  }
}

async function chat(request, signal) {
  const body = JSON.stringify(chatBody(request, await Promise.all(request.files.map(base64Of))));
  const turn = new Turn(Boolean(request.schema)), started = performance.now();
  const response = await call("/playground/run", { method: "POST", headers: { "Content-Type": "application/json" }, body, signal });
  // A grammar's forced opening can arrive before the model has read the prompt, so it starts no clock.
  let untimed = request.schema || request.options.tools ? 1 : 0;
  let tokens = 0, first, last;
  for await (const events of arrivals(response)) {
    for (const event of events) {
      if (event.type !== "update") last = event;
      for (const part of event.events ?? []) turn.add(part);
      tokens += event.tokens ?? 0;
      if (event.tokens) untimed -= 1;
    }
    if (untimed >= 0 && !last) continue;
    const now = performance.now();
    if (!first) showStatus("Writing");
    first ??= { at: now, tokens };
    turn.confidence = last?.confidence ?? {};
    turn.draw();
    const cached = last?.usage?.cached_tokens;
    showFigures({
      "First token": duration(first.at - started),
      "Tokens/s": tokens > first.tokens ? (1000 * (tokens - first.tokens) / (now - first.at)).toFixed(1) : undefined,
      "Prompt": last?.usage && `${last.usage.prompt_tokens}${cached ? ` (${cached} cached)` : ""}`,
      "Reply": tokens,
    });
    if (last) break;
  }
  if (last?.type !== "end") throw Error(last?.message ?? "The connection closed before the reply ended.");
  if (last.finish_reason === "length") return showStatus("Cut off at the token limit", "fair");
  if (!turn.calls.size) return showStatus(request.schema ? "Valid" : "Done", "good");
  showStatus("Waiting for tool results", "good");
  turn.askForResults((messages) => run([...request.later, ...messages]));
}

async function transcribe({ model, files }, signal) {
  const started = performance.now();
  let seconds = 0;
  for (const file of files) {
    const body = new FormData();
    for (const field of Object.entries({ model, response_format: "verbose_json", file })) body.append(...field);
    const transcript = await (await call("/v1/audio/transcriptions", { method: "POST", body, signal })).json();
    showTranscript(file, transcript);
    seconds += transcript.duration;
  }
  const taken = performance.now() - started;
  showFigures({ "Audio": duration(1000 * seconds), "Time": duration(taken), "Speed": `${(1000 * seconds / taken).toFixed(1)}×` });
  showStatus("Done", "good");
}

function setRunning(controller) {
  running = controller;
  $("run").textContent = running ? "Stop" : "Run";
  document.body.classList.toggle("running", Boolean(running));
}

/** Starts a request, with `messages` after the user's own. False if the form does not make one. */
function run(messages) {
  later = messages;
  const { request, fault } = refresh();
  if (fault) selectTab(fault.editor);
  else if (!request.files.length && !request.message?.trim()) {
    $("problem").textContent = request.speech ? "Attach a recording." : "Write a message or attach a file.";
  }
  if ($("problem").textContent) return false;

  if (!later.length) for (const id of ["result", "raw"]) $(id).replaceChildren();
  if ($("raw").hidden) selectTab("result");
  $("result").parentElement.scrollIntoView({ block: "nearest" });
  showFigures({});
  showStatus("Reading");
  setRunning(new AbortController());
  (request.speech ? transcribe : chat)(request, running.signal)
    .catch((error) => (running.signal.aborted ? showStatus("Stopped", "fair") : showError(error.message)))
    .finally(() => setRunning(null));
  return true;
}

async function listModels() {
  const { data } = await (await call("/v1/models")).json();
  for (const kind of ["chat", "speech"]) {
    for (const { id } of data.filter((model) => model.kind === kind)) {
      $("model").appendChild(new Option(id, id)).dataset.kind = kind;
    }
  }
  if (!$("model").length) throw Error("The playground needs a chat or speech model, and this server has none.");
  $("run").disabled = false;
  refresh();
}

$("request").onsubmit = (event) => {
  event.preventDefault();
  if (running) running.abort();
  else run([]);
};
document.onkeydown = (event) => {
  if (event.key === "Escape") running?.abort();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey) && !running) $("run").click();
};
selectTab("result");
$("result").append(element("p", { className: "hint" }, "Press Run, or Ctrl+Enter. Reasoning, calls and the object appear here as they are written."));
loadExample(Object.values(EXAMPLES)[0]);
listModels().catch((error) => {
  $("result").replaceChildren();
  showError(error.message);
});
