// The attached files. Each is an item of the list, with its own options.

const attached = new WeakMap();  // from a list item to its file and option fields

const attachedFiles = () => [...$("files").children].map((item) => attached.get(item));
const sizeInWords = (bytes) => (bytes < 1e6 ? `${Math.ceil(bytes / 1e3)} kB` : `${(bytes / 1e6).toFixed(1)} MB`);

/** A name that no attached file has, as sources, errors and snippets know a file by its name alone. */
function unusedName(name) {
  const taken = new Set(attachedFiles().map(({ file }) => file.name.toLowerCase()));
  let unused = name;
  for (let count = 2; taken.has(unused.toLowerCase()); count++) unused = name.replace(/(\.\w+)?$/, ` (${count})$&`);
  return unused;
}

function attach(given, isOnDisk = true) {
  const file = new File([given], unusedName(given.name), { type: given.type }), kind = file.type.split("/")[0];
  // The link only ever saves the file: opened in this origin, an SVG or a page could run its scripts.
  const url = URL.createObjectURL(kind === "audio" ? file : file.slice(0, file.size, "application/octet-stream"));
  const badge = element("span", { className: "kind" }, /\.(\w{1,4})$/.exec(file.name)?.[1] ?? "file");
  const onerror = (event) => event.target.replaceWith(badge);
  const preview = kind === "image" ? element("img", { src: url, alt: "", onerror })
    : kind === "audio" ? element("audio", { src: url, controls: true, onerror }) : badge;
  const name = element("a", { href: url, download: file.name, title: `Save ${file.name}` }, file.name);
  const options = $("file-options").content.firstElementChild.cloneNode(true), fields = [...options.querySelectorAll("input")];
  for (const field of fields) field.ariaLabel = `${field.parentElement.textContent.trim()} of ${file.name}`;
  const about = element("div", {}, name, element("small", {}, sizeInWords(file.size)), ["audio", "video"].includes(kind) ? null : options);
  const remove = element("button", { type: "button", className: "quiet", ariaLabel: `Remove ${file.name}` }, "×");
  const item = $("files").appendChild(element("li", {}, preview, about, remove));
  remove.onclick = () => {
    undoably(() => item.remove());
    $("picker").focus();
  };
  attached.set(item, { file, fields, needsSaving: !isOnDisk || file.name !== given.name });
}

function attachAll(files, isOnDisk) {
  for (const file of files) attach(file, isOnDisk);
  onEdit();
}

$("picker").onchange = ({ target }) => {
  attachAll([...target.files]);
  target.value = "";
};
document.onpaste = (event) => {
  const { files, types } = event.clipboardData;
  if (!files.length || (types.includes("text/plain") && event.target.matches("textarea, input"))) return;
  event.preventDefault();
  attachAll(files, false);
};
document.ondragover = document.ondragleave = document.ondrop = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.toggle("dragging", event.type === "dragover");
  if (event.type === "drop") attachAll(event.dataTransfer.files);
};
