// Undo and redo for what replaces the user's work at a stroke: an example, or the removal of a file.

const TEXTS = ["message", "schema", "tools", "system"];
const drafts = { undo: [], redo: [] };

const currentDraft = () => ({
  texts: TEXTS.map((id) => $(id).value), items: [...$("files").children], editor: EDITORS.find((id) => !$(id).hidden),
});
let untouched = [];  // the texts as the last such change left them

function afterChange() {
  for (const id of ["undo", "redo"]) $(id).hidden = !drafts[id].length;
  untouched = currentDraft().texts;
  onEdit();
}

function undoably(change) {
  drafts.undo.push(currentDraft());
  drafts.redo = [];
  change();
  afterChange();
}

function restoreDraft(from, to) {
  const { texts, items, editor } = drafts[from].pop(), hadFocus = document.activeElement === $(from);
  drafts[to].push(currentDraft());
  TEXTS.forEach((id, index) => { $(id).value = texts[index]; });
  $("files").replaceChildren(...items);
  selectTab(editor);
  afterChange();
  if (hadFocus && $(from).hidden) $(to).focus();
}

$("undo").onclick = () => restoreDraft("undo", "redo");
$("redo").onclick = () => restoreDraft("redo", "undo");
document.addEventListener("keydown", (event) => {
  const button = $(event.shiftKey ? "redo" : "undo"), { target } = event;
  if (event.key?.toLowerCase() !== "z" || !(event.ctrlKey || event.metaKey) || button.hidden) return;
  // A field that was typed in since has the browser's own undo.
  if (target.matches("input:not([type=file]), textarea") && target.value !== untouched[TEXTS.indexOf(target.id)]) return;
  event.preventDefault();
  button.click();
});
