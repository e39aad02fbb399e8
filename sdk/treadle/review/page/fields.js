// A record as a tree of fields that can be edited. Each keeps its sources and its flag when rows move.

/** Numbers stay as they were written, since JavaScript's own would round the long ones. */
export const parse = (text) => JSON.parse(text, (key, value, { source }) => (typeof value === "number" ? JSON.rawJSON(source) : value));

const ANY_SHAPE = { types: ["string", "number", "boolean", "null"] };
const member = (parent, key) => (parent != null && Object.hasOwn(parent, key) ? parent[key] : undefined);
const step = (key) => `/${String(key).replaceAll("~", "~0").replaceAll("/", "~1")}`;
const typeOf = (value) => (JSON.isRawJSON(value) ? "number" : Array.isArray(value) ? "array" : typeof value);

export const textOf = (value) => (value == null ? "" : typeof value === "string" ? value : JSON.stringify(value));

/** A value, an object or a list. `undefined` stands for a key that is left out. */
export class Field {
  sources = [];
  reason = "";
  children = [];
  isVisited = false; // whether the cursor has been in it
  problem = ""; // why `text` is not a value of its type

  /** `saved` is the value in the results, and `value` the one to show. */
  constructor(parent, key, shape, value, saved) {
    Object.assign(this, { parent, key, shape: shape ?? ANY_SHAPE, saved });
    this.type = value == null ? this.shape.types.find((type) => type !== "null") ?? "string" : typeOf(value);
    this.set(value);
  }

  set(value) {
    Object.assign(this, { given: value, problem: "", text: this.isGroup ? "" : textOf(value) });
    const child = (key, shape) => new Field(this, key, shape, member(value, key), member(this.saved, key));
    if (this.type === "array") this.children = (value ?? []).map((_, index) => child(index, this.shape.item));
    if (this.type === "object") {
      const named = new Map(this.shape.properties), keys = new Set([...named.keys(), ...Object.keys(value ?? {})]);
      this.children = [...keys].map((key) => child(key, named.get(key) ?? this.shape.values));
    }
  }

  get isGroup() { return this.type === "object" || this.type === "array"; }
  get isRow() { return this.parent?.type === "array"; }
  get isOptional() { return this.parent?.type === "object" && !this.parent.shape.required?.includes(this.key); }
  get mayBeEmpty() { return this.shape.types.includes("null") || this.isOptional; }
  get isEmpty() { return this.isGroup ? this.children.every((child) => child.isEmpty && !child.isRow) : !this.text; }
  get isChanged() { return Boolean(this.problem) || JSON.stringify(this.value) !== JSON.stringify(this.saved); }
  get position() { return this.isRow ? this.parent.children.indexOf(this) : this.key; }
  get pointer() { return this.parent ? this.parent.pointer + step(this.position) : ""; }

  /** What stands for no value: null where that is allowed, or else no key. */
  get emptyValue() {
    if (this.saved === undefined && this.isOptional) return undefined;
    return this.shape.types.includes("null") ? null : undefined;
  }

  get value() {
    if (!this.isGroup) return this.given;
    if (this.given == null && this.mayBeEmpty && this.isEmpty) return this.given;
    if (this.type === "array") return this.children.map((child) => child.value ?? null);
    return Object.fromEntries(this.children.map((child) => [child.key, child.value]));
  }

  /** Takes what the user typed. A number's separators are never guessed. */
  enter(text) {
    const number = /^(?:\+|(-))?(?=\.?\d)0*(\d*)(\.\d+)?(e[-+]?\d+)?$/i.exec(text.trim());
    Object.assign(this, { text, problem: "" });
    if (!text && this.mayBeEmpty) this.given = this.emptyValue;
    else if (this.type === "string") this.given = text;
    else if (this.type === "boolean" && /^(true|false)$/.test(text)) this.given = text === "true";
    else if (this.type === "boolean") this.problem = "Write true or false";
    else if (number) this.given = JSON.rawJSON(`${number[1] ?? ""}${number[2] || 0}${number[3] ?? ""}${number[4] ?? ""}`);
    else this.problem = "Write a number such as 1234.56, with no other signs";
  }

  /** Adds a row to a list, or a key to an object whose keys are free. */
  add(key) {
    const shape = (this.type === "array" ? this.shape.item : this.shape.values) ?? this.children.at(-1)?.shape;
    const child = new Field(this, key, shape, undefined, undefined);
    for (const field of child.walk()) {
      if (!field.isOptional && field.shape.types.includes("null")) field.given = null;
    }
    this.children.push(child);
    return child;
  }

  * walk() {
    yield this;
    for (const child of this.children) yield* child.walk();
  }
}

/** The fields of a record that the server sent. A flag with no field of its own goes to the whole record. */
export function fieldsOf(record, shape) {
  const saved = record.data === null ? undefined : parse(record.data);
  const root = new Field(null, "", shape, record.label === null ? saved : parse(record.label), saved);
  const byPointer = new Map([...root.walk()].map((field) => [field.pointer, field]));
  for (const [pointer, field] of byPointer) field.sources = record.sources[pointer] ?? [];
  for (const [pointer, reason] of Object.entries(record.review)) {
    const field = byPointer.get(pointer) ?? root;
    field.reason = [field.reason, byPointer.has(pointer) ? reason : `${pointer}: ${reason}`].filter(Boolean).join("; ");
  }
  return root;
}

/** Such as "Unit price" for `unit_price`, or "Row 2". */
export function labelOf(field) {
  if (field.isRow) return `Row ${field.position + 1}`;
  const words = field.key.replaceAll("_", " ").trim() || field.key || "value";
  return words[0].toUpperCase() + words.slice(1);
}

export const fullLabelOf = (field) => (field.parent?.parent ? `${fullLabelOf(field.parent)}, ` : "") + labelOf(field);
