// Marks the sources in a page that has text and no boxes. A source has no offset, so its text is searched for.

import { element } from "./common.js";

const MAX_MATCHES = 200; // of one source

/** Where a source's text stands. It is on one line and has no bars between cells, unlike the page's. */
function matchesOf(source, text) {
  const pattern = source.text.trim().split(/\s+/).map((word) => word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")).join("[\\s|]+");
  const whole = [], partial = [];
  for (const { 0: found, index: start } of pattern ? text.matchAll(new RegExp(pattern, "g")) : []) {
    const end = start + found.length;
    const isPart = /([\p{L}\p{N}]|\d[.,])$/u.test(text.slice(Math.max(start - 2, 0), start)) || /^([\p{L}\p{N}]|[.,]\d)/u.test(text.slice(end, end + 2));
    const list = isPart ? partial : whole;
    if (list.length < MAX_MATCHES) list.push({ start, end });
  }
  return whole.length ? whole : partial;
}

/** Text that stands in several places is marked in all of them, unless its row's other values settle the line. */
function spansOf(sources, text) {
  const found = sources.map(({ field, source }) => ({ field, matches: matchesOf(source, text) }));
  const rowLines = new Map();
  for (const { field, matches } of found) {
    if (field.parent?.isRow && matches.length === 1 && !rowLines.has(field.parent)) {
      const { start, end } = matches[0], lineEnd = text.indexOf("\n", end);
      rowLines.set(field.parent, [text.lastIndexOf("\n", start), lineEnd < 0 ? text.length : lineEnd]);
    }
  }
  return found.flatMap(({ field, matches }) => {
    const [from, to] = rowLines.get(field.parent) ?? [];
    const onLine = matches.filter(({ start }) => from < start && start < to);
    return (onLine.length ? onLine : matches).map((match) => ({ ...match, field }));
  });
}

/** The text as strings and `mark` elements. Each mark has the `fields` that were read from it. */
export function markedText(text, sources) {
  const spans = spansOf(sources, text), starting = Map.groupBy(spans, (span) => span.start);
  const cuts = [...new Set([0, text.length, ...spans.flatMap(({ start, end }) => [start, end])])].sort((a, b) => a - b);
  let open = [];
  return cuts.slice(0, -1).map((cut, index) => {
    open = open.filter((span) => span.end > cut).concat(starting.get(cut) ?? []);
    const piece = text.slice(cut, cuts[index + 1]);
    return open.length ? element("mark", { fields: open.map((span) => span.field) }, piece) : piece;
  });
}
