// The reply, drawn as it arrives.

function confidenceBar(probability) {
  const share = `${Math.round(100 * probability)}%`, grade = probability >= 0.9 ? "" : probability >= 0.6 ? "fair" : "poor";
  const bar = element("span", { className: `confidence ${grade}`, title: `Confidence ${probability.toFixed(4)}` }, element("span", {}, share));
  bar.style.setProperty("--share", share);
  return bar;
}

const pointerOf = (path) => path.map((step) => `/${String(step).replaceAll("~", "~0").replaceAll("/", "~1")}`).join("");

function fieldRow({ path, literal, text }, confidence = {}) {
  const steps = path.map((step, index) => (typeof step === "number" ? `[${step}]` : index ? `.${step}` : step));
  return element(
    "div", { className: "field" },
    element("span", { className: "key" }, element("i", {}, steps.slice(0, -1).join("")), steps.at(-1) ?? "value"),
    element("span", { className: literal ? "literal text" : "text" }, text),
    pointerOf(path) in confidence ? confidenceBar(confidence[pointerOf(path)]) : null,
  );
}

const fieldRows = (text, confidence) => leavesOf(text).map((leaf) => fieldRow(leaf, confidence));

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

  /** Lets the user play the tools. `send` gets the messages that carry the conversation on, and tells if it did. */
  askForResults(send) {
    const form = this.#calls, calls = [...this.calls];
    const inputs = calls.map(([, { name }], index) => form.children[index].appendChild(
      element("input", { placeholder: "Type what the tool returns", ariaLabel: `Result of ${name}`, required: true }),
    ));
    const button = form.appendChild(element("button", { className: "primary" }, "Send results"));
    const lock = (locked) => {
      button.hidden = locked;
      for (const input of inputs) input.readOnly = locked;
      form.classList.toggle("waiting", !locked);
    };
    form.onsubmit = async (event) => {
      event.preventDefault();
      if (button.hidden) return;
      const tool_calls = calls.map(([id, { name, text }]) => ({ id, type: "function", function: { name, arguments: text || "{}" } }));
      const said = { role: "assistant", content: this.text || null, reasoning: this.reasoning || undefined, tool_calls };
      const results = calls.map(([id], index) => ({ role: "tool", tool_call_id: id, content: inputs[index].value }));
      while (form.nextSibling) form.nextSibling.remove();  // what an earlier attempt left
      if (document.activeElement === button) inputs.at(-1).focus();
      lock(true);
      lock(await send([said, ...results]));
    };
    lock(false);
    return inputs[0];
  }
}

function showNotices(notices = []) {
  for (const notice of notices) $("result").append(element("p", { className: "notice" }, reworded(notice)));
}

const clock = (seconds) => `${Math.floor(seconds / 60)}:${(seconds % 60).toFixed(1).padStart(4, "0")}`;

function showTranscript(file, transcript) {
  const rows = transcript.segments.map(({ start, end, text }) => element(
    "div", { className: "field" },
    element("span", { className: "key" }, `${clock(start)} – ${clock(end)}`),
    element("span", { className: "text" }, text.trim()),
  ));
  $("result").append(card([file.name], rows.length ? transcript.language ?? "" : "no speech", ...rows));
  showNotices(transcript.notices);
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
  selectTab("result");
  $("result").appendChild(element("p", { className: "error", role: "alert" }, reworded(message))).scrollIntoView({ block: "nearest" });
}

function showFailure(message) {
  showError(message);
  showStatus("Failed", "poor");
}

function clearResult() {
  for (const id of ["result", "raw", "speed"]) $(id).replaceChildren();
}
