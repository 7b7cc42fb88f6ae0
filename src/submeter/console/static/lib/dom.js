// The only way that elements are made. A string is always text, so nothing that users write can become markup.

const PROPERTIES = new Set(["value", "checked"]);
const FOCUSABLE = "a[href], button, input, select, textarea, summary, [tabindex]";

/** `h("a.button", {href}, "Text")`. The attributes are optional. Children that are null or false are left out. */
export function h(selector, ...rest) {
  return build((tag) => document.createElement(tag), selector, rest);
}

export function svg(selector, ...rest) {
  return build((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag), selector, rest);
}

function build(create, selector, rest) {
  const [tag, ...classes] = selector.split(".");
  const element = create(tag);
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  element.classList.add(...classes);
  fill(element, rest);
  for (const [name, value] of Object.entries(attributes)) {
    if (value == null || value === false) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (PROPERTIES.has(name)) element[name] = value;
    else element.setAttribute(name, value === true ? "" : value);
  }
  return element;
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

/** Like `fill`, but the keyboard's focus goes to the new control that has the old one's name. */
export function redraw(element, ...children) {
  const nameOf = (control) => control.getAttribute("aria-label") ?? control.textContent;
  const focused = element.contains(document.activeElement) ? nameOf(document.activeElement) : null;
  fill(element, children);
  if (focused === null) return;
  const twin = [...element.querySelectorAll(FOCUSABLE)].find((each) => nameOf(each) === focused && !each.disabled);
  (twin ?? document.querySelector("h1"))?.focus({ preventScroll: true });
}

/** The API's messages put names between backticks. */
export function prose(text) {
  return text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? h("code", part) : part));
}

let made = 0;

export function newId() {
  return `id-${++made}`;
}

export function save(name, blob) {
  const href = URL.createObjectURL(blob);
  h("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}

/** Saves rows as a file of JSON lines. */
export function saveLines(name, rows) {
  save(name, new Blob(rows.map((row) => `${JSON.stringify(row)}\n`)));
}
