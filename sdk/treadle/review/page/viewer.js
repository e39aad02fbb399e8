// The document, a page at a time, with the places of the record's values. Pressing one raises "source-press".

import { $, element, fill, request } from "./common.js";
import { fullLabelOf } from "./fields.js";
import { markedText } from "./marks.js";

const ZOOMS = [0.35, 0.5, 0.7, 1, 1.4, 2, 3, 4];
const viewer = $("viewer");
let shown = null; // { index, root, upcoming, pages, position }
let selected = null, zoom = 1, isFindingTurns = false;

const currentPage = () => shown?.pages[shown.position];
const pageAddress = (index, position) => `records/${index}/pages/${position}`;
const showMessage = (text, className) => fill(viewer, [element("p", { className }, text)]);

/** `upcoming` is the record that is likely to be next, whose document the server then opens ahead of time. */
export async function showDocument(index, root, upcoming) {
  const opening = shown = { index, root, upcoming, pages: [], position: 0 };
  selected = null;
  $("pager").hidden = $("turn").hidden = $("finding").hidden = true;
  $("viewer-notice").textContent = "";
  showMessage("Opening…", "hint");
  try {
    opening.pages = await request(`records/${index}/pages`);
  } catch (error) {
    if (shown === opening) showMessage(error.message, "error");
    return;
  }
  if (shown !== opening) return;
  fill($("pages"), shown.pages.map((page) => new Option(page.name)));
  $("pager").hidden = shown.pages.length < 2 && !currentPage().attachment && !currentPage().section;
  showPage(Math.max(positionOf(selected), 0));
}

/** Turns to a field's source and lights it. A recording plays from there if `play` is set. */
export function showSource(field, play) {
  selected = field;
  if (!currentPage()) return;
  const position = positionOf(field);
  if (position >= 0 && !field.sources.some((source) => isOn(source, currentPage()))) showPage(position);
  else light();
  const player = viewer.querySelector(".player");
  if (play && player && startOf(field) != null) player.play().catch(() => {}); // a pause or a new record interrupts it
}

const startOf = (field) => field?.sources.find((source) => source.start != null)?.start;
const isOn = (source, page) => (source.attachment ?? null) === page.attachment && (source.page ?? page.number) === page.number;
const positionOf = (field) => shown.pages.findIndex((page) => field?.sources.some((source) => isOn(source, page)));

export function showPage(position) {
  if (!shown?.pages[position]) return;
  shown.position = $("pages").selectedIndex = position;
  viewer.scrollTo(0, 0);
  const page = currentPage(), address = pageAddress(shown.index, position);
  $("turn").hidden = page.kind !== "picture";
  showNotices();
  const draw = { picture: drawPicture, text: drawText, audio: drawRecording, video: drawRecording }[page.kind];
  fill(viewer, [draw(page, address)]);
  light();
  findTurns();
}

function showNotices() {
  const { notice, turns } = currentPage();
  $("viewer-notice").textContent = notice ?? "";
  $("finding").hidden = turns !== null || Boolean(notice);
}

export const stepPage = (by) => showPage(shown?.position + by);

/** Draws the places again, after rows were removed or edits discarded. */
export function setFields(root) {
  shown.root = root;
  if (["picture", "text"].includes(currentPage()?.kind)) showPage(shown.position);
}

function sourcesOn(page) {
  const fields = [...shown.root?.walk() ?? []];
  return fields.flatMap((field) => field.sources.filter((source) => isOn(source, page)).map((source) => ({ field, source })));
}

function drawText(page, address) {
  const pictures = page.sizes.map(([width, height], index) => element(
    "img", { loading: "lazy", src: `${address}/pictures/${index}`, alt: `Picture ${index + 1}`, width, height },
  ));
  return fill(element("pre", { className: "sheet" }), [...markedText(page.text, sourcesOn(page)), ...pictures]);
}

function drawPicture(page, address) {
  // Boxes are on the upright page. Where its `turns` are not known, whichever way the user turns it counts as upright.
  const turns = page.userTurns ?? page.turns ?? 0, boxTurns = (turns - (page.turns ?? turns) + 4) % 4;
  const [width, height] = turns % 2 ? page.sizes[0].toReversed() : page.sizes[0];
  const picture = element("img", { src: `${address}/pictures/0?turns=${turns}`, alt: page.name, width, height, draggable: false });
  picture.onerror = () => request(picture.src).catch((error) => picture.isConnected && showMessage(error.message, "error"));
  const boxed = sourcesOn(page).filter(({ source }) => source.box);
  const boxes = [...Map.groupBy(boxed, ({ source }) => String(source.box)).values()].map((alike) => {
    let [left, top, right, bottom] = alike[0].source.box;
    for (let turn = 0; turn < boxTurns; turn++) [left, top, right, bottom] = [top, 1 - right, bottom, 1 - left];
    const fields = alike.map(({ field }) => field), area = (right - left) * (bottom - top);
    const box = element("mark", { fields, area, title: fields.map(fullLabelOf).join("\n") });
    for (const [edge, share] of Object.entries({ left, top, width: right - left, height: bottom - top })) box.style[edge] = `${100 * share}%`;
    return box;
  });
  // A small box lies over a large one, so that both can be pressed.
  return fill(element("div", { className: "sheet picture" }), [picture, ...boxes.sort((a, b) => b.area - a.area)]);
}

function drawRecording(page, address) {
  // The browser takes the second source for a format that it cannot play.
  const sources = ["recording", "sound"].map((name) => element("source", { src: `${address}/${name}` }));
  sources[1].onerror = () => sources[1].isConnected && showMessage("The browser cannot play this recording.", "error");
  const clock = (seconds) => `${Math.floor(seconds / 60)}:${String(Math.floor(seconds % 60)).padStart(2, "0")}`;
  const quotes = sourcesOn(page).filter(({ source }) => source.start != null).sort((a, b) => a.source.start - b.source.start).map(
    ({ field, source }) => element("p", {}, element("time", {}, clock(source.start)), element("mark", { fields: [field] }, source.text)),
  );
  const player = element(page.kind, { className: "player", controls: true }, ...sources);
  return fill(element("div", { className: "recording" }), [player, ...quotes]);
}

function light() {
  for (const mark of viewer.querySelectorAll("mark")) {
    mark.classList.toggle("lit", mark.fields.includes(selected));
    mark.classList.toggle("flagged", mark.fields.some((field) => field.reason));
  }
  const player = viewer.querySelector(".player"), lit = viewer.querySelector(".lit");
  if (player && startOf(selected) != null) player.currentTime = startOf(selected);
  if (!lit) return;
  // Not by scrollIntoView, which in a narrow window would also move the field out of sight.
  const box = lit.getBoundingClientRect(), frame = viewer.getBoundingClientRect();
  const offset = (from, to, size) => (box[from] < frame[from] || box[to] > frame[to] - 20 ? box[from] - frame[from] - Math.max(frame[size] - box[size], 0) / 2 : 0);
  viewer.scrollBy(offset("left", "right", "width"), offset("top", "bottom", "height"));
}

/** Asks which way is up in the scan that is shown, and then in the next record's. Each takes a moment, so one at a time. */
async function findTurns() {
  if (isFindingTurns) return;
  isFindingTurns = true;
  const page = currentPage(), { upcoming } = shown;
  try {
    if (page.turns === null && !page.notice) {
      page.turns = await request(`${pageAddress(shown.index, shown.position)}/turns`);
      if (page === currentPage()) page.turns ? showPage(shown.position) : showNotices();
    }
    if (page === currentPage() && upcoming !== undefined) await request(`${pageAddress(upcoming, 0)}/turns`).catch(() => {});
  } catch (error) {
    page.notice = `If this page is not upright, press Turn: ${error.message}`;
    if (page === currentPage()) showNotices();
  }
  isFindingTurns = false;
  if (currentPage() && page !== currentPage()) findTurns();
}

export function turnPage() {
  const page = currentPage();
  if (page?.kind !== "picture") return;
  page.userTurns = ((page.userTurns ?? page.turns ?? 0) + 3) % 4;
  showPage(shown.position);
}

/** Zooms in or out by a step, or with 0 fits the page's width. */
export function stepZoom(by) {
  const before = zoom, { scrollLeft, scrollTop, clientWidth, clientHeight } = viewer;
  zoom = by ? ZOOMS[ZOOMS.indexOf(zoom) + by] ?? zoom : 1;
  viewer.style.setProperty("--zoom", zoom);
  $("zoom-fit").textContent = `${Math.round(100 * zoom)}%`;
  const centred = (scroll, size) => (scroll + size / 2) * (zoom / before) - size / 2;
  viewer.scrollTo(centred(scrollLeft, clientWidth), centred(scrollTop, clientHeight));
  if (!viewer.querySelector(".player")) light();
}

viewer.onclick = ({ target: { fields } }) => {
  // Pressing again goes to the next field that was read from the same place.
  const detail = fields?.[(fields.indexOf(selected) + 1) % fields.length];
  if (detail) document.dispatchEvent(new CustomEvent("source-press", { detail }));
};
$("pages").onchange = () => showPage($("pages").selectedIndex);
$("previous-page").onclick = () => stepPage(-1);
$("next-page").onclick = () => stepPage(1);
$("turn").onclick = turnPage;
for (const [id, by] of [["zoom-in", 1], ["zoom-out", -1], ["zoom-fit", 0]]) $(id).onclick = () => stepZoom(by);
