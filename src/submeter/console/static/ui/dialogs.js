// Dialogs. The browser's own element keeps the focus inside, closes on Escape, and gives the focus back.

import { fill, h, newId, prose } from "../lib/dom.js";
import { ABOUT_KEY, curl, python } from "../lib/snippets.js";
import { changed } from "./live.js";
import { button, copyable, failure, switcher } from "./parts.js";

/** `content` is given the function that closes the dialog. Resolves to what that was called with. */
function modal(title, content, kind) {
  return new Promise((resolve) => {
    const id = newId();
    const close = (result) => {
      resolve(result);
      dialog.close();
    };
    const onclose = () => {
      dialog.remove();
      resolve();
    };
    const dialog = h("dialog", { class: kind, "aria-labelledby": id, onclose }, h("h2", { id }, title), content(close));
    document.body.append(dialog);
    dialog.showModal();
  });
}

export function tell(title, content, kind = "wide") {
  return modal(
    title,
    (close) => [
      h("div.dialog-body.stack", content),
      h(
        "footer",
        button("Close", () => close()),
      ),
    ],
    kind,
  );
}

/**
 * Runs `submit` and resolves to its answer, or to undefined if the user gives up. A refusal is shown in the dialog,
 * which keeps what was typed. `done` is said afterwards, and `then` runs before the page reads again.
 */
export async function ask(title, { about, form, more, action = title, danger, submit, done, then }) {
  const trouble = h("div.dialog-trouble");
  const confirm = h(`button.button.${danger ? "destroy" : "primary"}`, action);
  const send = async (event, close) => {
    event.preventDefault();
    if (confirm.ariaBusy) return;
    confirm.ariaBusy = "true";
    fill(trouble);
    try {
      close((await submit(form?.read())) ?? true);
      if (!trouble.isConnected) changed(); // The user did not wait.
    } catch (error) {
      if (trouble.isConnected) fill(trouble, failure(error));
      else toast(error.message);
      form?.blame(error.param);
    }
    confirm.ariaBusy = null;
  };
  const content = (close) =>
    h(
      "form",
      { onsubmit: (event) => send(event, close) },
      h("div.dialog-body.stack", about && h("p.muted", prose(about)), form?.element, more),
      trouble,
      h(
        "footer",
        button(danger ? "Keep it" : "Cancel", () => close()),
        confirm,
      ),
    );
  const result = await modal(title, content, form?.wide ? "wide" : null);
  if (result) {
    if (done) toast(done);
    then?.(result);
  }
  changed();
  return result;
}

export function confirmDelete(noun, name, about, submit, then) {
  return ask(`Delete the ${noun} ${name}?`, {
    about,
    action: "Delete",
    danger: true,
    submit,
    done: `Deleted ${name}.`,
    then,
  });
}

export function toast(text) {
  const shown = h("div.toast", prose(text));
  document.querySelector(".toasts")?.replaceChildren(shown);
  setTimeout(() => shown.remove(), 5000);
}

/** `request` has a `path`, a `body` and perhaps `headers`. */
export function code(request) {
  const texts = { python: python(request), curl: curl(request) };
  const shown = h("div", copyable(texts.python));
  const language = switcher("Language", { python: "Python", curl: "curl" }, "python", (name) =>
    fill(shown, copyable(texts[name])),
  );
  return [h("div.row.spread", language, h("span.note", prose(ABOUT_KEY))), shown];
}

export function codeButton(request) {
  return button("View code", () => tell("The same call as code", code(request())), { picture: "api" });
}
