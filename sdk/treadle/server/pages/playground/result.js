// The reply, drawn as it arrives. Whatever the model wrote is only ever a text node.

const $ = (id) => document.getElementById(id);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter((child) => child != null));
  return made;
}

/** The leaves of JSON text that may stop anywhere. Numbers stay as they were written. */
function leavesOf(text) {
  const leaves = [], path = [];
  const unquoted = (token, body) => {
    try { return JSON.parse(`"${body.replace(/(?<!\\)((?:\\\\)*)\\u[0-9a-f]{0,3}$/i, "$1")}"`); } catch { return token; }
  };
  for (const [token, body] of text.matchAll(/"((?:[^"\\]|\\.)*)(?:"|\\?$)|\[\s*\]|\{\s*\}|[[\]{},]|[^\s[\]{},:"]+/g)) {
    const last = path.length - 1;
    if (token === "[" || token === "{") path.push(token === "[" ? 0 : null);
    else if (token === "]" || token === "}") path.pop();
    else if (token === ",") path[last] = typeof path[last] === "number" ? path[last] + 1 : null;
    else if (path[last] === null) path[last] = unquoted(token, body ?? token);
    else leaves.push({ path: [...path], literal: body === undefined, text: body === undefined ? token : unquoted(token, body) });
  }
  return leaves;
}

function confidenceBar(probability) {
  const share = `${Math.round(100 * probability)}%`, grade = probability >= 0.9 ? "" : probability >= 0.6 ? "fair" : "poor";
  const bar = element("span", { className: `confidence ${grade}`, title: `Confidence ${probability.toFixed(4)}` }, element("span", {}, share));
  bar.style.setProperty("--share", share);
  return bar;
}

function fieldRows(text, confidence = {}) {
  return leavesOf(text).map(({ path, literal, text }) => {
    const pointer = path.map((step) => `/${String(step).replaceAll("~", "~0").replaceAll("/", "~1")}`).join("");
    const steps = path.map((step, index) => (typeof step === "number" ? `[${step}]` : index ? `.${step}` : step));
    return element(
      "div", { className: "field" },
      element("span", { className: "key" }, element("i", {}, steps.slice(0, -1).join("")), steps.at(-1) ?? "value"),
      element("span", { className: literal ? "literal text" : "text" }, text),
      pointer in confidence ? confidenceBar(confidence[pointer]) : null,
    );
  });
}

function card(title, note, ...rows) {
  const made = element("section", { className: "card" }, element("h2", {}, element("span", {}, ...title), note));
  for (const row of rows) made.append(row);
  return made;
}

/** One turn of the model, added to the end of the result. */
class Turn {
  text = "";
  reasoning = "";
  calls = new Map();
  confidence = {};
  #thoughts = element("div", { className: "text" });
  #details = element("details", { open: true, hidden: true }, element("summary", {}, "Reasoning"), this.#thoughts);
  #answer = element("div", { hidden: true });
  #calls = element("form", { className: "results", hidden: true });

  constructor(structured) {
    this.structured = structured;
    $("result").append(this.#details, this.#answer, this.#calls);
  }

  add(event) {
    if (event.type === "text" || event.type === "reasoning") return void (this[event.type] += event.text);
    const { id, name } = event.call ?? event;
    if (!this.calls.has(id)) this.calls.set(id, { name, text: "" });
    if (event.type === "tool_call_delta") this.calls.get(id).text += event.text;
  }

  draw() {
    const view = $("result"), following = view.scrollHeight - view.scrollTop - view.clientHeight < 40;
    this.#thoughts.textContent = this.reasoning;
    [this.#details.hidden, this.#answer.hidden, this.#calls.hidden] = [!this.reasoning, !this.text, !this.calls.size];
    this.#answer.replaceChildren(
      this.structured && !this.calls.size
        ? card(["Object"], Object.keys(this.confidence).length ? "Confidence" : "", ...fieldRows(this.text, this.confidence))
        : element("p", { className: "text" }, this.text),
    );
    const calls = [...this.calls.values()];
    this.#calls.replaceChildren(...calls.map(({ name, text }) => card(["Call ", element("b", {}, name)], "", ...fieldRows(text))));
    $("raw").textContent = [this.text, ...calls.map(({ name, text }) => `${name}(${text})`)].filter(Boolean).join("\n");
    if (following) view.scrollTop = view.scrollHeight;
  }

  /** Lets the user play the tools. `send` gets the messages that carry the conversation on. */
  askForResults(send) {
    const calls = [...this.calls];
    const inputs = calls.map(([, { name }], index) => this.#calls.children[index].appendChild(
      element("input", { placeholder: "Type what the tool returns", ariaLabel: `Result of ${name}`, required: true }),
    ));
    const button = this.#calls.appendChild(element("button", { className: "primary" }, "Send results"));
    this.#calls.onsubmit = (event) => {
      event.preventDefault();
      const tool_calls = calls.map(([id, { name, text }]) => ({ id, type: "function", function: { name, arguments: text || "{}" } }));
      const said = { role: "assistant", content: this.text || null, reasoning: this.reasoning || undefined, tool_calls };
      const results = calls.map(([id], index) => ({ role: "tool", tool_call_id: id, content: inputs[index].value }));
      if (!send([said, ...results])) return;
      for (const input of inputs) input.disabled = true;
      button.remove();
    };
  }
}

function showTranscript(file, transcript) {
  const clock = (seconds) => `${Math.floor(seconds / 60)}:${(seconds % 60).toFixed(1).padStart(4, "0")}`;
  const rows = transcript.segments.map(({ start, end, text }) => element(
    "div", { className: "field" },
    element("span", { className: "key" }, `${clock(start)} – ${clock(end)}`),
    element("span", { className: "text" }, text.trim()),
  ));
  $("result").append(card([file.name], rows.length ? transcript.language ?? "" : "no speech", ...rows));
  $("raw").append(`${transcript.text}\n`);
}

function showStatus(text, grade = "") {
  Object.assign($("status"), { textContent: text, className: grade });
}

function showFigures(figures) {
  const known = Object.entries(figures).filter(([, value]) => value !== undefined);
  $("speed").replaceChildren(...known.map(([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, `${value}`))));
}

function showError(message) {
  $("result").appendChild(element("p", { className: "error", role: "alert" }, message)).scrollIntoView({ block: "nearest" });
  showStatus("Failed", "poor");
}
