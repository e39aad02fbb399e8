// Sends the request, and follows its reply.

const MAX_FILE_BYTES = Number(document.body.dataset.maxFileBytes);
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

function post(path, body, signal) {
  return call(path, { method: "POST", headers: { "Content-Type": "application/json" }, body: layout(body), signal });
}

function dataUrlOf(blob) {
  return new Promise((resolve, reject) => Object.assign(new FileReader(), {
    onload: ({ target }) => resolve(target.result),
    onerror: () => reject(Error(`${blob.name} cannot be read: it is a folder, or has changed since it was attached`)),
  }).readAsDataURL(blob));
}

async function base64Of({ file }) {
  if (!file.size) throw Error(`${file.name} is empty`);
  if (file.size > MAX_FILE_BYTES) throw Error(`${file.name} is larger than the server's limit of ${sizeInWords(MAX_FILE_BYTES)}`);
  const url = await dataUrlOf(file);
  return url.slice(url.lastIndexOf(",") + 1);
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

/** Gives whether the reply came to its end, so that tool results need not be sent again. */
async function chat(request, signal) {
  const body = chatBody(request, await Promise.all(request.files.map(base64Of)));
  const turn = new Turn(Boolean(request.schema)), started = performance.now();
  const response = await post("/playground/run", body, signal);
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
  showNotices(last.notices);
  if (last.finish_reason === "length") {
    showStatus("Cut off at the token limit", "fair");
    return false;
  }
  showStatus(turn.calls.size ? "Waiting for tool results" : request.schema ? "Valid" : "Done", "good");
  const input = turn.calls.size && turn.askForResults((messages) => sendResults(request, messages));
  if (input && !isEdited) input.focus();
  return true;
}

async function extract(request, signal) {
  const { model, files } = request, contents = await Promise.all(files.map(base64Of)), started = performance.now();
  const text = await (await post("/v1/extract", extractBody(request, contents), signal)).text();
  const lines = showRecords(text, files.length > 1, async (source) => {
    const index = Math.max(files.findIndex(({ file }) => file.name === source.file), 0);
    const body = { model, part: filePart(files[index], contents[index]), attachment: source.attachment, page: source.page };
    return dataUrlOf(await (await post("/playground/page", body)).blob());
  });
  showFigures({ "Time": duration(performance.now() - started) });
  const failed = lines.filter(({ error }) => error).length, flags = lines.flatMap(({ review }) => Object.keys(review)).length;
  if (failed) showStatus(`Done, ${failed} of ${lines.length} failed`, "fair");
  else showStatus(flags ? `Valid, ${flags} to review` : "Valid", flags ? "fair" : "good");
}

async function transcribe({ model, files }, signal) {
  const started = performance.now();
  let seconds = 0, failed = 0;
  for (const { file } of files) {
    const body = new FormData();
    for (const field of Object.entries({ model, response_format: "verbose_json", file })) body.append(...field);
    try {
      const transcript = await (await call("/v1/audio/transcriptions", { method: "POST", body, signal })).json();
      showTranscript(file, transcript);
      seconds += transcript.duration;
    } catch (error) {
      signal.throwIfAborted();
      showError(error.message.includes(file.name) ? error.message : `${file.name}: ${error.message}`);
      failed += 1;
    }
  }
  if (failed === files.length) return showStatus("Failed", "poor");
  const taken = performance.now() - started;
  showFigures({ "Audio": duration(1000 * seconds), "Time": duration(taken), "Speed": `${(1000 * seconds / taken).toFixed(1)}×` });
  showStatus(failed ? `Done, ${failed} of ${files.length} failed` : "Done", failed ? "fair" : "good");
}

function setRunning(controller) {
  running = controller;
  $("run").textContent = running ? "Stop" : "Run";
  document.body.classList.toggle("running", Boolean(running));
}

async function send(request) {
  if ($("raw").hidden) selectTab("result");
  $("result").parentElement.scrollIntoView({ block: "nearest" });
  showFigures({});
  showStatus("Reading");
  setRunning(new AbortController());
  try {
    return await { chat, extract, speech: transcribe }[request.mode](request, running.signal);
  } catch (error) {
    if (running.signal.aborted) showStatus("Stopped", "fair");
    else showFailure(error.message);
    return false;
  } finally {
    setRunning(null);
  }
}

function run() {
  const { request, fault } = refresh();
  setEdited(false);
  clearResult();
  if (fault) {
    showFailure(fault.message);
    fault.reveal();
  } else if (!request.files.length && !request.message?.trim()) {
    showFailure(request.mode === "speech" ? "Attach a recording." : "Write a message or attach a file.");
  } else send(request);
}

/** Carries on the conversation that made the calls. Only the sampling is read anew, so that a limit can be raised. */
function sendResults(earlier, messages) {
  const { tools, tool_choice } = earlier.options;
  try {
    // A model that always had to call a tool could never answer its results.
    const options = { tools, tool_choice: tool_choice === "required" ? undefined : tool_choice, ...readSampling() };
    const request = { ...earlier, options, later: [...earlier.later, ...messages] };
    if (!isEdited) showSnippets(request);
    return send(request);
  } catch (fault) {
    showFailure(fault.message);
    fault.reveal();
    return false;
  }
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
  else run();
};
document.onkeydown = (event) => {
  if (event.key === "Escape") running?.abort();
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  if (running) return;
  // Run would erase tool results that are typed and not yet sent, so it needs an edit of the request first.
  const results = document.querySelector(".results.waiting"), isTyped = [...results?.elements ?? []].some(({ value }) => value);
  if (results?.contains(event.target) || (isTyped && !isEdited)) results.requestSubmit();
  else $("run").click();
};
selectTab("result");
$("result").append(element("p", { className: "hint" }, "Press Run, or Ctrl+Enter. Reasoning, calls and the object appear here as they are written."));
fillForm(Object.values(EXAMPLES)[0]);
refresh();
listModels().catch((error) => {
  clearResult();
  showFailure(error.message);
});
