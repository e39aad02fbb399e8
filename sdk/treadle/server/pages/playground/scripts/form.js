// The request, as the user edits it.

const EDITORS = ["schema", "tools", "system"];
let isEdited = false;  // since the last Run

/** What keeps the form from making a request. `offset` is its place in an editor's text. */
class Fault extends Error {
  constructor(field, message, offset) {
    const name = EDITORS.includes(field.id) ? tabOf(field.id).textContent : field.ariaLabel;
    const line = offset === undefined ? undefined : field.value.slice(0, offset).split("\n").length;
    super(`${name}${line ? `, line ${line}` : ""}: ${message}`);
    Object.assign(this, { field, offset, line });
  }

  /** Brings the field into view, from behind a tab or inside a closed panel, and puts the cursor there. */
  reveal() {
    const { field, offset, line } = this;
    if (EDITORS.includes(field.id)) selectTab(field.id);
    field.closest("details")?.setAttribute("open", "");
    if (line) field.setSelectionRange(offset, offset);
    field.focus();
    for (const shown of [$("problem"), field]) shown.scrollIntoView({ block: "nearest" });
    if (line) field.scrollTop = line * parseFloat(getComputedStyle(field).lineHeight) - field.clientHeight / 2;
  }
}

function readEditor(id) {
  const text = $(id).value;
  if (!text.trim()) return undefined;
  const mistake = findMistake(text);
  if (mistake) throw new Fault($(id), mistake.message, mistake.offset);
  const value = parseExactly(text), isObject = (item) => item !== null && Object.getPrototypeOf(item) === Object.prototype;
  if (id === "schema" ? isObject(value) : Array.isArray(value) && value.every(isObject)) return value;
  throw new Fault($(id), id === "schema" ? "it must be an object" : "it must be a list of objects");
}

/** An input's value, or undefined if it is empty. */
function readInput(field) {
  if (!field.validity.valid) throw new Fault(field, field.title);
  return field.value === "" ? undefined : field.type === "number" ? field.valueAsNumber : field.value;
}

const readSampling = () => ({
  thinking: { true: true, false: false }[$("thinking").value],
  temperature: readInput($("temperature")),
  max_tokens: readInput($("max_tokens")),
});

/** Which call the form makes. `extract` takes no tools. */
function currentMode() {
  if ($("model").selectedOptions[0]?.dataset.kind === "speech") return "speech";
  const hasTools = !/^\s*(\[\s*]\s*)?$/.test($("tools").value);
  return $("files").children.length && $("schema").value.trim() && !hasTools ? "extract" : "chat";
}

/** Throws a `Fault` only for a field that this mode shows. `later` is for the calls and results of tools. */
function readRequest() {
  const mode = currentMode(), model = $("model").value;
  if (mode === "speech") return { mode, model, files: attachedFiles() };
  const files = attachedFiles().map(({ fields, ...rest }) => {
    const given = fields.filter((field) => field.value).map((field) => [field.name, readInput(field)]);
    return { ...rest, options: Object.fromEntries(given) };
  });
  const [schema, system, message] = [readEditor("schema"), $("system").value, $("message").value];
  if (mode === "extract") {
    const prompt = [system, message].filter((text) => text.trim()).join("\n\n") || undefined;
    const [each, locale] = ["each", "locale"].map((id) => $(id).value.trim() || undefined);
    return { mode, model, files, schema, options: { each, prompt, locale, ...readSampling() } };
  }
  const listed = readEditor("tools")?.map((tool) => ("function" in tool ? tool : { type: "function", function: tool }));
  const tools = listed?.length ? listed : undefined, choice = $("tool_choice").value;
  const options = { tools, tool_choice: tools && choice !== "auto" ? choice : undefined, ...readSampling() };
  return { mode, model, files, schema, system, message, later: [], options };
}

function showFault(fault) {
  $("problem").textContent = fault?.message ?? "";
  for (const field of $("request").querySelectorAll("input, textarea")) {
    field.ariaInvalid = field === fault?.field ? "true" : null;
    field.style.setProperty("--faulty-line", (field.ariaInvalid && fault.line) || "");
  }
  for (const id of EDITORS) tabOf(id).classList.toggle("faulty", fault?.field === $(id));
}

/** Brings the page up to date with the form. Gives the request that Run would send, or else the fault. */
function refresh() {
  const mode = document.body.dataset.mode = currentMode();
  $("tool_choice").disabled = !$("tools").value.trim();
  $("no-sources").hidden = !(mode === "chat" && $("files").children.length && $("schema").value.trim());
  for (const id of EDITORS) tabOf(id).classList.toggle("filled", Boolean($(id).value.trim()));
  let request, fault;
  try { request = readRequest(); } catch (error) { fault = error; }
  showFault(fault);
  showSnippets(request, fault);
  return { request, fault };
}

function setEdited(edited) {
  isEdited = edited;
  document.body.classList.toggle("edited", edited);
}

function onEdit() {
  setEdited(true);
  refresh();
}

function fillForm({ message = "", schema, tools }, file) {
  $("files").replaceChildren();
  if (file) attach(file, false);
  $("message").value = message;
  $("schema").value = schema ? layout(schema) : "";
  $("tools").value = tools ? layout(tools) : "";
  $("system").value = "";
  selectTab(tools ? "tools" : "schema");
}

async function copyView() {
  const view = ["python", "curl"].map($).find((pane) => !pane.hidden) ?? $("raw");
  try {
    await navigator.clipboard.writeText(view.textContent);
    $("copy").textContent = "Copied";
  } catch {  // browsers keep the clipboard from plain HTTP, except on this machine
    selectTab(view.id);
    getSelection().selectAllChildren(view);
    $("copy").textContent = "Press Ctrl+C";
  }
  setTimeout(() => { $("copy").textContent = "Copy"; }, 1500);
}

for (const [name, example] of Object.entries(EXAMPLES)) {
  const onclick = async () => {
    const file = await example.file?.();
    undoably(() => fillForm(example, file));
  };
  $("undo").before(element("button", { type: "button", className: "example no-speech", onclick }, name));
}
for (const editor of EDITORS.map($)) {  // Firefox does not scroll a text area's background, which marks the faulty line
  editor.onscroll = () => editor.style.setProperty("--scrolled", `${editor.scrollTop}px`);
}
$("request").oninput = $("model").onchange = onEdit;
$("copy").onclick = copyView;
