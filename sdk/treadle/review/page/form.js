// The record's controls. They raise "field-focus" and "field-edit" on the document, with the field as `detail`.

import { $, button, element, fill } from "./common.js";
import { fullLabelOf, labelOf, parse, textOf } from "./fields.js";

const MAX_COLUMNS = 3; // of a list that is drawn as a table
const TYPE_NAMES = { string: "text", number: "number", boolean: "true or false" };
const PLACEHOLDERS = { date: "YYYY-MM-DD", time: "HH:MM:SS", "date-time": "YYYY-MM-DDTHH:MM:SS" };
const announce = (type, field) => document.dispatchEvent(new CustomEvent(type, { detail: field }));
const shown = (value) => (value === true ? "Yes" : value === false ? "No" : textOf(value));

export function showFields(root) {
  fill($("fields"), [draw(root)]);
}

/** Puts the cursor in a field, or in the first one of a group. */
export function focusField(field) {
  const control = field.view.querySelector(".control") ?? field.view.querySelector(".add, button:not(.clear)");
  control?.focus({ preventScroll: true });
  field.isVisited = true;
  control?.select?.();
  (field.isGroup ? control : field.view)?.scrollIntoView({ block: "nearest" });
}

/** Moves the cursor to the next or previous value. */
export function stepField(control, by) {
  const controls = [...$("fields").querySelectorAll(".control")], next = controls[controls.indexOf(control) + by];
  if (next) focusField(next.field);
}

function draw(field) {
  field.view = field.isGroup ? drawGroup(field) : drawValue(field);
  field.view.classList.toggle("flagged", Boolean(field.reason));
  return field.view;
}

/** Draws a field again after a change of its structure. The button that was pressed is gone, so the cursor moves. */
function redraw(field, focused = field) {
  field.view.replaceWith(draw(field));
  focusField(focused);
  announce("field-edit", field);
}

const reasonOf = (field) => field.reason && element("p", { className: "reason" }, field.reason);

/** Removes a row, or empties a field that may be empty. */
function removeButton(field) {
  const { parent } = field;
  if (field.isRow) {
    return button("×", `Remove ${fullLabelOf(field)}`, () => {
      const { position } = field;
      parent.children.splice(position, 1);
      redraw(parent, parent.children[position] ?? parent.children.at(-1) ?? parent);
    }, "quiet remove");
  }
  if (!parent || !field.mayBeEmpty || (field.type === "array" && field.value == null)) return null;
  const clear = button("×", `Set ${fullLabelOf(field)} to no value`, () => {
    field.set(field.emptyValue);
    redraw(field);
  }, "quiet clear");
  clear.tabIndex = field.isGroup ? 0 : -1; // erasing a value does the same, so Tab goes straight to the next field
  return clear;
}

/** Whether a row is a few plain values, under the same names as every other row. */
function fitsTable({ type, shape, children }) {
  const isUniform = type === "object" && !shape.values && children.length === shape.properties?.length;
  return isUniform && children.length <= MAX_COLUMNS && !children.some((cell) => cell.isGroup);
}

function drawGroup(field) {
  const title = element("h3", { title: field.shape.description ?? "" }, element("span", {}, labelOf(field)), removeButton(field));
  const isTable = field.type === "array" && field.children.every(fitsTable);
  return element(
    "div", { className: `group ${field.isRow ? "row" : ""} ${isTable ? "table" : ""}`, role: "group", ariaLabel: field.parent ? labelOf(field) : "Fields" },
    field.parent && title,
    reasonOf(field),
    fill(element("div", { className: "members" }), field.children.map(draw)),
    field.type === "array" ? rowAdder(field) : field.shape.values && keyAdder(field),
  );
}

function rowAdder(list) {
  return button("+ Add a row", `Add a row to ${fullLabelOf(list)}`, () => redraw(list, list.add()), "quiet add");
}

function keyAdder(object) {
  const name = element("input", { placeholder: "Name of a new field", ariaLabel: "Name of a new field", required: true });
  const onsubmit = (event) => {
    event.preventDefault();
    redraw(object, object.children.find((child) => child.key === name.value) ?? object.add(name.value));
  };
  return element("form", { onsubmit }, name, element("button", { className: "quiet add" }, "+ Add"));
}

function drawValue(field) {
  const quotes = field.sources.map((source) => source.text).join(" … ");
  const isPlainAmount = field.type === "number" && /^-?\d+\.\d+$/.test(quotes) && Number(quotes) === Number(field.text);
  if (isPlainAmount && field.text && !field.isChanged) field.text = quotes; // 10.40 as it is printed, and not 10.4
  const note = element("p", { className: "note" }), view = element("div", { className: `field ${field.shape.choices ? "" : field.shape.types[0]}` });
  const refresh = () => {
    const isNew = field.saved === undefined;
    note.textContent = field.problem || (field.isChanged && !isNew ? `was ${shown(field.saved) || "empty"}` : "");
    view.classList.toggle("changed", field.isChanged && !(isNew && field.isEmpty));
    view.classList.toggle("empty", field.given == null);
    control.ariaInvalid = Boolean(field.problem);
  };
  const edited = () => {
    refresh();
    announce("field-edit", field);
  };
  const control = field.shape.choices ? choiceControl(field, edited) : textControl(field, edited);
  Object.assign(control, { field, ariaLabel: fullLabelOf(field), ariaDescription: field.reason });
  control.classList.add("control");
  control.onfocus = () => {
    field.isVisited = true;
    if (field.reason) view.scrollIntoView({ block: "nearest" });
    announce("field-focus", field);
  };
  refresh();
  view.append(...[
    element("span", { className: "label", title: field.shape.description ?? "", onclick: () => focusField(field) }, labelOf(field)),
    element("div", { className: "controls" }, control, typeControl(field), removeButton(field)),
    reasonOf(field),
    quotes && !isPlainAmount && quotes !== textOf(field.saved) && element("p", { className: "quote" }, `read from “${quotes}”`),
    note,
  ].filter(Boolean));
  return view;
}

function textControl(field, edited) {
  const placeholder = PLACEHOLDERS[field.shape.format] ?? (field.mayBeEmpty ? "no value" : "");
  const control = element("textarea", { rows: 1, value: field.text, placeholder, spellcheck: false, dir: "auto", className: field.type });
  control.oninput = () => {
    field.enter(control.value);
    edited();
  };
  return control;
}

/** For an enum or a boolean. Each option's value is JSON, so that 1 and "1" stay apart. */
function choiceControl(field, edited) {
  const current = field.given == null ? "" : JSON.stringify(field.given);
  const choices = new Set([...(field.mayBeEmpty ? [""] : []), ...field.shape.choices, current]);
  const options = [...choices].map((json) => new Option(json ? shown(parse(json)) : "no value", json, false, json === current));
  const control = fill(element("select"), options);
  control.oninput = () => {
    field.set(control.value ? parse(control.value) : field.emptyValue);
    edited();
  };
  return control;
}

/** For a field that takes several types, where what is typed cannot say which is meant. */
function typeControl(field) {
  const types = Object.keys(TYPE_NAMES).filter((type) => type === field.type || field.shape.types.includes(type));
  if (field.shape.choices || types.length < 2) return null;
  const onchange = ({ target }) => {
    field.type = target.value;
    field.enter(field.text);
    field.view.replaceWith(draw(field));
    field.view.querySelector(".type").focus();
    announce("field-edit", field);
  };
  const options = types.map((type) => new Option(TYPE_NAMES[type], type, false, type === field.type));
  return element("select", { className: "type", ariaLabel: `Type of ${fullLabelOf(field)}`, onchange }, ...options);
}
