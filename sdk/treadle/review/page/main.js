// Opens and saves records, and gives the keys their meanings.

import { $, button, element, fill, request } from "./common.js";
import { fieldsOf, fullLabelOf } from "./fields.js";
import { focusField, showFields, stepField } from "./form.js";
import { Queue, STATE_NAMES } from "./queue.js";
import { setFields, showDocument, showSource, stepPage, stepZoom, turnPage } from "./viewer.js";

const MAX_FLAG_LINKS = 12;
let job, queue;
let opened = null; // { entry, record, root, lastField }; null while the next record loads
let isSaving = false;

const showProblem = (message) => ($("problem").textContent = message);

async function open(entry, { keepFocus = false } = {}) {
  if (!entry) return;
  opened = null;
  queue.select(entry);
  try {
    const record = await request(`records/${entry.index}`);
    if (queue.current !== entry || opened) return;
    opened = { entry, record, root: entry.draft ?? fieldsOf(record, job.shape) };
  } catch (error) {
    if (queue.current !== entry) return;
    for (const id of ["fields", "messages", "viewer", "state"]) fill($(id), []);
    $("name").textContent = entry.name;
    return void showProblem(error.message);
  }
  showDocument(entry.index, opened.root, queue.nextToReview?.index);
  $("form").scrollTop = 0;
  if (!keepFocus) window.scrollTo(0, 0); // in a narrow window the list is below the record
  showRecord(keepFocus);
}

function showRecord(keepFocus) {
  const { entry, record, root } = opened, fields = [...root.walk()], flagged = fields.filter((field) => field.reason && field.parent);
  const links = flagged.slice(0, MAX_FLAG_LINKS).map((field) => button(fullLabelOf(field), field.reason, () => focusField(field), "link"));
  $("name").textContent = entry.name;
  fill($("messages"), [
    record.error && element("p", { className: "error" }, record.error),
    record.error && element("p", { className: "notice" }, "Run treadle extract again to retry this file, or type its record here."),
    record.label !== null && element("p", { className: "notice" }, `${job.labels} has other values than the results. They are shown here; save to put them in the results.`),
    ...record.notices.map((notice) => element("p", { className: "notice" }, notice)),
    flagged.length > 1 && element("p", { className: "flags" }, `${flagged.length} to check:`, ...links),
  ]);
  showFields(root);
  showProblem(entry.problem ?? "");
  const first = flagged[0] ?? fields.find((field) => !field.isGroup) ?? root;
  showSource(opened.lastField = first, false);
  if (!keepFocus) focusQuietly(first);
  if (root.reason || record.error) $("form").scrollTop = 0;
  showState();
}

/** Puts the cursor in a field without starting its recording. */
function focusQuietly(field) {
  opened.isQuiet = true;
  focusField(field);
  opened.isQuiet = false;
}

/** A failed file has no record to accept until one is typed. */
const canSave = () => opened && (opened.record.data !== null || !opened.root.isEmpty);

/** Enter stops at each flagged value, so that one that is out of sight is not accepted with the rest. */
const unvisitedFlag = () => opened && [...opened.root.walk()].find((field) => field.reason && field.parent && !field.isVisited);

function showState() {
  const { entry, record } = opened;
  $("save").lastChild.textContent = unvisitedFlag() ? "Ctrl Enter" : "Enter";
  Object.assign($("state"), { className: `badge ${entry.draft ? "unsaved" : entry.state}`, textContent: entry.draft ? "Unsaved" : STATE_NAMES[entry.state] });
  $("save").firstChild.textContent = entry.draft || record.label !== null || record.error ? "Save" : "Accept";
  $("save").disabled = !canSave();
  $("discard").hidden = !entry.draft;
}

async function save({ goOn }) {
  if (!canSave() || isSaving) return;
  const saving = opened, { entry, root } = saving, fields = [...root.walk()], faulty = fields.find((field) => field.problem);
  if (faulty) return refuse(faulty, faulty.problem);
  const body = JSON.stringify(root.value ?? null);
  isSaving = true;
  $("status").textContent = "Saving…";
  try {
    Object.assign(entry, await request(`records/${entry.index}`, { method: "PUT", body, headers: { "Content-Type": "application/json" } }));
  } catch (error) {
    Object.assign(entry, { draft: root, problem: `Not saved: ${error.message}` });
    $("status").textContent = `${entry.name} was not saved`;
    queue.draw();
    if (opened?.entry !== entry) return;
    showState();
    const named = fields.findLast((field) => field.parent && error.message.startsWith(`${field.pointer}: `));
    return named ? refuse(named, error.message.slice(named.pointer.length + 2)) : showProblem(entry.problem);
  } finally {
    isSaving = false;
  }
  // What was typed while the request was under way is still a draft.
  const isCurrent = JSON.stringify(root.value ?? null) === body;
  Object.assign(entry, { draft: isCurrent ? null : root, problem: null });
  const next = queue.nextToReview;
  $("status").textContent = next || !isCurrent ? `Saved ${entry.name}` : `Saved. Nothing is left to review${$("search").value ? " in this search" : ""}.`;
  queue.draw();
  if (opened !== saving || !isCurrent) return;
  if (goOn) return open(next ?? entry);
  // The fields stay, with the cursor and the sources of rows that moved.
  const { lastField } = saving;
  Object.assign(saving.record, { data: body, label: null, error: null, review: {} });
  for (const field of fields) Object.assign(field, { saved: field.value, reason: "" });
  setFields(root);
  showRecord(true);
  focusQuietly(lastField);
}

function advance() {
  const flagged = unvisitedFlag();
  if (!flagged) return save({ goOn: true });
  focusField(flagged);
  showState();
}

function refuse(field, message) {
  showProblem(`Not saved. ${fullLabelOf(field)}: ${message}`);
  focusQuietly(field);
}

document.addEventListener("field-focus", ({ detail: field }) => {
  if (!opened) return;
  showSource(opened.lastField = field, !opened.isQuiet);
  showState();
});
document.addEventListener("source-press", ({ detail: field }) => focusField(field));
document.addEventListener("field-edit", ({ detail: field }) => {
  if (!opened) return;
  const { entry, record, root } = opened, hadDraft = entry.draft;
  entry.draft = root.isChanged || record.label !== null || [...root.walk()].some((other) => other.problem) ? root : null;
  showProblem(entry.problem = "");
  if (field.isGroup) setFields(root);
  if (hadDraft !== entry.draft) queue.draw();
  showState();
});

$("save").onclick = ({ detail: clicks }) => clicks > 1 || save({ goOn: true }); // a double click must not accept the next record
$("previous").onclick = () => open(queue.neighbour(-1));
$("next").onclick = () => open(queue.neighbour(1));
$("discard").onclick = () => open(Object.assign(queue.current, { draft: null, problem: null }));
window.onbeforeunload = (event) => {
  if (isSaving || queue?.entries.some((entry) => entry.draft)) event.preventDefault();
};

/** What a key does where the cursor is, or nothing if it is the browser's. */
function actionOf({ key, target, ctrlKey, metaKey, shiftKey, altKey, repeat }) {
  if (key === "Enter" && repeat) return () => {}; // a key that is held must not accept records unseen
  const arrow = { ArrowDown: 1, ArrowUp: -1 }[key];
  if (ctrlKey || metaKey) return { Enter: () => save({ goOn: true }), s: () => save({ goOn: false }) }[key];
  if (altKey || $("keys").matches(":popover-open")) return null;
  if (key === "PageDown" || key === "PageUp") return () => open(queue.neighbour(key === "PageDown" ? 1 : -1));
  if (target === $("search")) return key === "Enter" && (() => open(queue.listed[0]));
  if (key === "Escape") return () => (target === $("viewer") && opened ? focusQuietly(opened.lastField) : $("viewer").focus());
  if (target === $("queue")) return key === "Enter" ? () => open(queue.current) : arrow && (() => open(queue.neighbour(arrow), { keepFocus: true }));
  if (key === "Enter") return !shiftKey && target.matches(".control, #viewer, body") && advance;
  if (target.matches("textarea")) {
    // In a text of several lines, the arrows first move through it.
    const { value, selectionStart, selectionEnd, clientHeight } = target, isOneLine = clientHeight < 40 && !value.includes("\n");
    const isAtEdge = isOneLine || (arrow > 0 ? selectionEnd === value.length : selectionStart === 0);
    return arrow && !shiftKey && isAtEdge && (() => stepField(target, arrow));
  }
  if (target.matches("input, select")) return null;
  const zoom = { "+": 1, "=": 1, "-": -1, 0: 0 }[key];
  return zoom === undefined ? { n: () => stepPage(1), p: () => stepPage(-1), t: turnPage }[key.toLowerCase()] : () => stepZoom(zoom);
}

document.addEventListener("keydown", (event) => {
  const action = queue && !event.isComposing && actionOf(event);
  if (!action) return;
  event.preventDefault();
  action();
});

try {
  if (!JSON.rawJSON) throw new Error("This browser is too old to keep long numbers exact. Use a newer one.");
  job = await request("job");
  document.title = `${job.results} – Treadle review`;
  $("status").textContent = `Corrections go to ${job.labels} and ${job.results}`;
  queue = new Queue(job.entries, job.folder, open);
  open(queue.entries[0]);
} catch (error) {
  showProblem(error.message);
}
