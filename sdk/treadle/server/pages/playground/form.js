// The request, as the user edits it.

const EDITORS = ["schema", "tools", "system"];
const attached = new Map();  // from a file's list item to the file
let later = [];  // the calls and results that follow the user's message

const tabOf = (id) => document.querySelector(`[aria-controls=${id}]`);
const isSpeech = () => $("model").selectedOptions[0]?.dataset.kind === "speech";

function selectTab(id) {
  for (const tab of tabOf(id).parentElement.querySelectorAll("[role=tab]")) {
    const chosen = tab === tabOf(id);
    Object.assign(tab, { ariaSelected: String(chosen), tabIndex: chosen ? 0 : -1 });
    $(tab.getAttribute("aria-controls")).hidden = !chosen;
  }
}

function readEditor(id) {
  if (!$(id).value.trim()) return undefined;
  try {
    const value = JSON.parse($(id).value);
    const isObject = (item) => typeof item === "object" && item !== null && !Array.isArray(item);
    if (id === "schema" ? isObject(value) : Array.isArray(value) && value.every(isObject)) return value;
    throw Error(id === "schema" ? "it must be an object" : "it must be a list of objects");
  } catch (error) {
    throw Object.assign(Error(`${tabOf(id).textContent}: ${error.message}`), { editor: id });
  }
}

function readRequest() {
  const request = { model: $("model").value, files: [...attached.values()], speech: isSpeech(), later, options: {} };
  if (request.speech) return request;
  const number = (id) => ($(id).value === "" ? undefined : Number($(id).value));
  const listed = readEditor("tools")?.map((tool) => ("function" in tool ? tool : { type: "function", function: tool }));
  const tools = listed?.length ? listed : undefined;
  // A model that always had to call a tool could never answer its results.
  const choice = later.length && $("tool_choice").value === "required" ? "auto" : $("tool_choice").value;
  const options = {
    tools,
    tool_choice: tools && choice !== "auto" ? choice : undefined,
    thinking: { true: true, false: false }[$("thinking").value],
    temperature: number("temperature"),
    max_tokens: number("max_tokens"),
  };
  return { ...request, system: $("system").value, message: $("message").value, schema: readEditor("schema"), options };
}

/** Brings the snippets up to date. Gives the request, or the error that keeps it from being one. */
function refresh() {
  document.body.classList.toggle("speech", isSpeech());
  $("tool_choice").disabled = !$("tools").value.trim();
  let request, fault;
  try { request = readRequest(); } catch (error) { fault = error; }
  for (const id of EDITORS) {
    tabOf(id).classList.toggle("filled", Boolean($(id).value.trim()));
    tabOf(id).classList.toggle("faulty", fault?.editor === id);
  }
  $("problem").textContent = fault?.message ?? "";
  $("python").textContent = fault ? `# ${fault.message}` : asPython(request);
  $("curl").textContent = fault ? `# ${fault.message}` : asCurl(request);
  return { request, fault };
}

function attach(files) {
  for (const file of files) {
    // The link only ever saves the file: opened in this origin, an SVG or a page could run its scripts.
    const url = URL.createObjectURL(file.type.startsWith("audio/") ? file : file.slice(0, file.size, "application/octet-stream"));
    const badge = element("span", { className: "kind" }, /\.(\w{1,4})$/.exec(file.name)?.[1] ?? "file");
    const onerror = (event) => event.target.replaceWith(badge);
    const preview = file.type.startsWith("image/") ? element("img", { src: url, alt: "", onerror })
      : file.type.startsWith("audio/") ? element("audio", { src: url, controls: true, onerror }) : badge;
    const size = file.size < 1e6 ? `${Math.ceil(file.size / 1e3)} kB` : `${(file.size / 1e6).toFixed(1)} MB`;
    const name = element("a", { href: url, download: file.name, title: file.name }, file.name);
    const remove = element("button", { type: "button", className: "quiet", ariaLabel: `Remove ${file.name}` }, "×");
    const item = element("li", {}, preview, element("div", {}, name, element("small", {}, size)), remove);
    remove.onclick = () => {
      attached.delete(item);
      URL.revokeObjectURL(url);
      item.remove();
      refresh();
    };
    attached.set($("files").appendChild(item), file);
  }
  refresh();
}

async function loadExample({ message = "", schema, tools, file }) {
  for (const item of attached.keys()) item.querySelector("button").click();
  later = [];
  $("message").value = message;
  $("schema").value = schema ? layout(schema) : "";
  $("tools").value = tools ? layout(tools) : "";
  $("system").value = "";
  selectTab(tools ? "tools" : "schema");
  attach(file ? [await file()] : []);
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

for (const tab of document.querySelectorAll("[role=tab]")) {
  tab.onclick = () => selectTab(tab.getAttribute("aria-controls"));
  tab.onkeydown = ({ key }) => {
    const next = { ArrowLeft: tab.previousElementSibling, ArrowRight: tab.nextElementSibling }[key];
    if (next?.role !== "tab") return;
    next.click();
    next.focus();
  };
}
for (const [name, example] of Object.entries(EXAMPLES)) {
  $("examples").append(element("button", { type: "button", onclick: () => loadExample(example) }, name));
}
$("request").oninput = $("model").onchange = refresh;
$("copy").onclick = copyView;
$("picker").onchange = ({ target }) => {
  attach([...target.files]);
  target.value = "";
};
document.onpaste = (event) => {
  const { files, types } = event.clipboardData;
  if (!files.length || (types.includes("text/plain") && event.target.matches("textarea, input"))) return;
  event.preventDefault();
  attach(files);
};
document.ondragover = document.ondragleave = document.ondrop = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.toggle("dragging", event.type === "dragover");
  if (event.type === "drop") attach(event.dataTransfer.files);
};
