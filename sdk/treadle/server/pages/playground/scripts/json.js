// JSON text: reading it, finding its mistakes, and laying it out.

const JSON_WORDS = { true: "true", false: "false", null: "null" };
const PYTHON_WORDS = { true: "True", false: "False", null: "None" };

/** Source text, which `layout` writes as it is. */
class Code {
  constructor(text) { this.text = text; }
}

/** Data as source text, with whatever fits on a line kept to one. */
function layout(value, words = JSON_WORDS, indent = "", width = 72) {
  if (value instanceof Code) return value.text;
  if (value === null || typeof value === "boolean") return words[value];
  if (typeof value !== "object") return JSON.stringify(value);
  const list = Array.isArray(value), inner = indent + (words === PYTHON_WORDS ? "    " : "  ");
  const items = Object.entries(value).filter(([, item]) => item !== undefined).map(([key, item]) => {
    const label = list ? "" : `${JSON.stringify(key)}: `;
    return label + layout(item, words, inner, 72 - label.length);
  });
  const [open, close] = list ? "[]" : "{}", line = open + items.join(", ") + close;
  if (indent.length + line.length <= width && !line.includes("\n")) return line;
  return `${open}\n${items.map((item) => inner + item).join(",\n")}\n${indent}${close}`;
}

/** As JSON.parse, but a number is `Code`, so that a long one keeps its digits. */
const parseExactly = (text) => JSON.parse(
  text, (_, value, context) => (typeof value === "number" && context ? new Code(context.source) : value),
);

/** The first mistake in JSON text, as `{ offset, message }`. Browsers word theirs differently, and often give no place. */
function findMistake(text) {
  const STRING = /"(?:[^"\\\0-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"/y;
  const LITERAL = /(?:true|false|null|-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d+)?)(?![\w.])/y;
  let end = 0, next = 0;  // where the last token ends, and where the next one starts
  const take = (pattern) => {
    while (/[ \t\r\n]/.test(text.charAt(next))) next += 1;
    pattern.lastIndex = next;
    return pattern.test(text) && (end = next = pattern.lastIndex);
  };
  const fail = (offset, message) => { throw { offset, message }; };
  const expect = (what) => fail(
    next < text.length ? next : end,
    text[next] === '"' ? "this string is not closed, or has a stray backslash or tab" : `expected ${what}`,
  );
  const value = () => {
    const isObject = take(/\{/y), close = isObject ? /\}/y : /]/y;
    if (!isObject && !take(/\[/y)) return take(STRING) || take(LITERAL) || expect("a value");
    while (!take(close)) {
      if (isObject) (take(STRING) || expect("a name in double quotes")) && (take(/:/y) || fail(end, "a colon is missing"));
      value();
      if (take(close)) return;
      if (!take(/,/y)) fail(end, /[^\]}]/.test(text.charAt(next)) ? "a comma is missing" : `a ${isObject ? "}" : "]"} is missing`);
      const comma = end - 1;
      if (take(close)) fail(comma, "this comma has nothing after it");
    }
  };
  try {
    value();
    if (!take(/$/y)) fail(next, "there is text after the end");
  } catch (mistake) {
    return mistake;
  }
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
