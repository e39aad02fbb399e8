// An extracted record: each value with its sources and review flag, beside the page that it was found on.

function placeOf({ file, attachment, section, page, start, end }, withFile) {
  const time = start == null ? null : `${clock(start)} – ${clock(end)}`;
  return [withFile && file, attachment, section ?? (page && `page ${page}`), time].filter(Boolean).join(", ");
}

/** One page at a time, with the box of each source on it. `pictureOf` fetches a source's page as a URL. */
class PageView {
  figure = element("figure", { hidden: true });
  #pages = new Map();
  #boxes = new Map();
  #chosen;

  constructor(sources, pictureOf) {
    this.pictureOf = pictureOf;
    for (const source of sources.filter(({ box }) => box)) {
      const [left, top, right, bottom] = source.box.map((edge) => 100 * edge), box = element("span", { className: "box" });
      Object.assign(box.style, { left: `${left}%`, top: `${top}%`, width: `${right - left}%`, height: `${bottom - top}%` });
      this.#boxes.set(source, this.#pageOf(source).frame.appendChild(box));
    }
  }

  #pageOf(source) {
    const caption = placeOf(source, true);
    if (!this.#pages.has(caption)) {
      const onclick = () => this.figure.classList.toggle("large");
      this.#pages.set(caption, { caption, frame: element("button", { type: "button", title: "Enlarge or shrink", onclick }) });
    }
    return this.#pages.get(caption);
  }

  async show(source) {
    const page = this.#pageOf(this.#chosen = source);
    page.problem ??= this.pictureOf(source).then(
      (src) => page.frame.prepend(element("img", { src, alt: page.caption })),
      (error) => `${page.caption} cannot be shown: ${error.message}`,
    );
    const problem = await page.problem;
    if (this.#chosen !== source) return;
    for (const [other, box] of this.#boxes) box.classList.toggle("chosen", other === source);
    this.figure.replaceChildren(problem ? "" : page.frame, element("figcaption", {}, problem ?? page.caption));
    this.figure.hidden = false;
  }
}

/** Draws one line of /v1/extract, whose `data` has the given leaves. Gives a function that shows its first box. */
function showRecord(line, leaves, withFiles, pictureOf) {
  const { sources, review, confidence } = line;
  const everySource = Object.values(sources).flat(), view = new PageView(everySource, pictureOf);
  const flag = (reason) => element("p", { className: "flag" }, reworded(reason));
  const sourceLine = (source) => {
    const words = [element("q", {}, source.text), " ", placeOf(source, withFiles)], show = () => view.show(source);
    if (!source.box) return element("p", { className: "source" }, ...words);
    return element("button", { type: "button", className: "source", onfocus: show, onclick: show }, ...words);
  };
  const unplaced = new Map(Object.entries(review));  // flags on the whole record, on a list, or on a missing value
  const rows = (line.error ? [] : leaves).map((leaf) => {
    const pointer = pointerOf(leaf.path), row = fieldRow(leaf, confidence);
    row.append(...(sources[pointer] ?? []).map(sourceLine));
    if (unplaced.delete(pointer)) row.append(flag(review[pointer]));
    return row;
  });
  const flags = [...unplaced].map(([pointer, reason]) => flag(pointer ? `${pointer}: ${reason}` : reason));
  const title = ["Record", line.attachment, line.pages && `page ${line.pages}`].filter(Boolean).join(", ");
  const table = card([title], line.error ? "Failed" : "Confidence", ...flags, ...rows);
  $("result").append(element("div", { className: "record" }, table, view.figure));
  const first = everySource.find(({ box }) => box);
  return () => first && view.show(first);
}

/** Draws the text of a reply from /v1/extract, and gives its lines. Values come from the text, to keep all their digits. */
function showRecords(text, withFiles, pictureOf) {
  const reply = JSON.parse(text), lines = reply.records ?? [reply], leaves = lines.map(() => []);
  for (const leaf of leavesOf(text)) {
    const [index, key, ...path] = reply.records ? leaf.path.slice(1) : [0, ...leaf.path];
    if (key === "data") leaves[index].push({ ...leaf, path });
  }
  showNotices(new Set(lines.flatMap(({ notices }) => notices)));
  const [showFirstBox] = lines.map((line, index) => showRecord(line, leaves[index], withFiles, pictureOf));
  showFirstBox();  // the others wait for a click, as each picture is a request
  $("raw").textContent = layout(parseExactly(text));
  return lines;
}
