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
    for (const source of sources.filter(PageView.canShow)) {
      const [left, top, right, bottom] = source.box.map((edge) => 100 * edge), box = element("span", { className: "box" });
      Object.assign(box.style, { left: `${left}%`, top: `${top}%`, width: `${right - left}%`, height: `${bottom - top}%` });
      this.#boxes.set(source, this.#pageOf(source).frame.appendChild(box));
    }
  }

  static canShow = (source) => Boolean(source.box) && !source.attachment;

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

/** Draws the text of a reply from /v1/extract, and gives the number of its review flags. */
function showRecord(text, fileCount, pictureOf) {
  const { sources, review, notices, confidence } = JSON.parse(text);
  const everySource = Object.values(sources).flat(), view = new PageView(everySource, pictureOf);
  const flag = (reason) => element("p", { className: "flag" }, reason);
  const sourceLine = (source) => {
    const words = [element("q", {}, source.text), " ", placeOf(source, fileCount > 1)], show = () => view.show(source);
    if (!PageView.canShow(source)) return element("p", { className: "source" }, ...words);
    return element("button", { type: "button", className: "source", onfocus: show, onclick: show }, ...words);
  };
  const unplaced = new Map(Object.entries(review));  // flags on the whole record, on a list, or on a missing value
  const rows = leavesOf(text).filter(({ path }) => path[0] === "data").map((leaf) => {
    const path = leaf.path.slice(1), pointer = pointerOf(path), row = fieldRow({ ...leaf, path }, confidence);
    row.append(...(sources[pointer] ?? []).map(sourceLine));
    if (unplaced.delete(pointer)) row.append(flag(review[pointer]));
    return row;
  });
  const flags = [...unplaced].map(([pointer, reason]) => flag(pointer ? `${pointer}: ${reason}` : reason));
  showNotices(notices);
  $("result").append(element("div", { className: "record" }, card(["Record"], "Confidence", ...flags, ...rows), view.figure));
  $("raw").textContent = layout(parseExactly(text));
  const first = everySource.find(PageView.canShow);
  if (first) view.show(first);
  return Object.keys(review).length;
}
