// Elements and requests. What a document or a record says is only ever a text node.

export const $ = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

/** Puts any number of children in place of the old ones. Spreading them would overflow the stack. */
export function fill(parent, children) {
  parent.replaceChildren();
  for (const child of children) if (child) parent.append(child);
  return parent;
}

export function button(text, label, onclick, className = "quiet") {
  return element("button", { type: "button", className, title: label, ariaLabel: label, onclick }, text);
}

/** The JSON at a path. A failure throws an error whose message is for the user. */
export async function request(path, options) {
  const response = await fetch(path, options).catch(() => {
    throw new Error("treadle review does not answer. Is it still running?");
  });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}
