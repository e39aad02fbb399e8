// Making and finding elements. Text from a user, a file or a model is only ever a text node.

const $ = (id) => document.getElementById(id);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter((child) => child != null));
  return made;
}

const tabOf = (id) => document.querySelector(`[aria-controls=${id}]`);

function selectTab(id) {
  for (const tab of tabOf(id).parentElement.querySelectorAll("[role=tab]")) {
    const chosen = tab === tabOf(id);
    Object.assign(tab, { ariaSelected: String(chosen), tabIndex: chosen ? 0 : -1 });
    $(tab.getAttribute("aria-controls")).hidden = !chosen;
  }
}

for (const tab of document.querySelectorAll("[role=tab]")) {
  tab.onclick = () => selectTab(tab.getAttribute("aria-controls"));
  tab.onkeydown = ({ key }) => {
    const next = { ArrowLeft: tab.previousElementSibling, ArrowRight: tab.nextElementSibling }[key];
    if (next?.role !== "tab") return;
    next.click();
    next.focus();
  };
}
