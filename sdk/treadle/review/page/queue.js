// The list of records and the count of those reviewed. Only the entries in sight are drawn.

import { $, element, fill } from "./common.js";

const ENTRY_HEIGHT = 46; // as in style.css
export const STATE_NAMES = { flagged: "Flagged", failed: "Failed", unchecked: "To check", reviewed: "Reviewed" }; // in the list's order

export class Queue {
  current = null; // an entry

  /** Each entry has the record's `index`, `name`, `state` and `reason`, and gains a `draft` while it has unsaved edits. */
  constructor(entries, folder, open) {
    this.folder = folder; // that all the names begin with, and that the list leaves out
    // Sorted once, so that a record stays in its place when it is saved.
    const states = Object.keys(STATE_NAMES);
    this.entries = this.listed = entries.toSorted((a, b) => states.indexOf(a.state) - states.indexOf(b.state));
    $("queue").onscroll = () => this.#drawEntries();
    new ResizeObserver(() => this.#drawEntries()).observe($("queue"));
    // Not on click, which is lost if the entries are drawn again while the button is down.
    $("entries").onmousedown = (event) => {
      const entry = event.target.closest("[role=option]")?.entry;
      event.preventDefault();
      if (entry && !event.button) open(entry);
    };
    $("search").oninput = () => {
      const wanted = $("search").value.toLowerCase();
      this.listed = this.entries.filter((entry) => entry.name.toLowerCase().includes(wanted));
      this.draw();
    };
  }

  neighbour(by) {
    return this.listed[this.listed.indexOf(this.current) + by];
  }

  /** The next record that needs a person, going round to those that were skipped. */
  get nextToReview() {
    const after = this.listed.indexOf(this.current) + 1, needsReview = (entry) => entry.draft || entry.state !== "reviewed";
    const skipped = this.listed.slice(0, Math.max(after - 1, 0)).filter((entry) => entry.draft || entry.state !== "failed");
    return this.listed.slice(after).find(needsReview) ?? skipped.find(needsReview);
  }

  select(entry) {
    this.current = entry;
    this.draw();
    const list = $("queue"), top = this.listed.indexOf(entry) * ENTRY_HEIGHT;
    list.scrollTop = Math.min(Math.max(list.scrollTop, top + ENTRY_HEIGHT - list.clientHeight), top);
  }

  draw() {
    const count = (state) => this.entries.filter((entry) => entry.state === state).length;
    const others = { flagged: count("flagged"), failed: count("failed"), unsaved: this.entries.filter((entry) => entry.draft).length };
    $("counts").textContent = [
      `${count("reviewed").toLocaleString()} of ${this.entries.length.toLocaleString()} reviewed`,
      ...Object.entries(others).filter(([, number]) => number).map(([name, number]) => `${number.toLocaleString()} ${name}`),
    ].join(" · ");
    Object.assign($("progress"), { max: this.entries.length, value: count("reviewed") });
    $("previous").disabled = !this.neighbour(-1);
    $("next").disabled = !this.neighbour(1);
    $("entries").style.height = `${this.listed.length * ENTRY_HEIGHT}px`;
    this.#drawEntries();
  }

  #drawEntries() {
    const list = $("queue"), first = Math.max(Math.floor(list.scrollTop / ENTRY_HEIGHT) - 5, 0);
    const inSight = this.listed.slice(first, first + Math.ceil(list.clientHeight / ENTRY_HEIGHT) + 10);
    $("entries").style.paddingTop = `${first * ENTRY_HEIGHT}px`;
    fill($("entries"), inSight.map((entry, offset) => element(
      "div",
      {
        entry, id: `entry-${entry.index}`, role: "option", className: entry.draft ? "unsaved" : entry.state, title: entry.name,
        ariaSelected: entry === this.current, ariaPosInSet: first + offset + 1, ariaSetSize: this.listed.length,
      },
      element("b", {}, entry.name.slice(this.folder.length)),
      element("small", {}, entry.draft ? "Unsaved edits" : entry.reason || STATE_NAMES[entry.state]),
    )));
    list.setAttribute("aria-activedescendant", `entry-${this.current?.index}`);
  }
}
