// What surrounds every page: the menu, who is signed in, and the theme.

import { can, open, session } from "./lib/api.js";
import { h } from "./lib/dom.js";
import { link } from "./lib/visit.js";
import { SECTIONS } from "./routes.js";
import { icon } from "./ui/icons.js";
import { badge, button, linkButton } from "./ui/parts.js";

/** With none chosen, the system's. */
export function applyTheme() {
  document.documentElement.dataset.theme = localStorage.theme ?? "";
}

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  if ((localStorage.theme ?? system) !== system) localStorage.removeItem("theme");
  else localStorage.theme = system === "dark" ? "light" : "dark";
  applyTheme();
}

export function buildShell(signedOut) {
  const main = h("main.stack");
  const links = new Map();
  const entry = ({ path, title }) => links.set(path, h("a", { href: link(`/${path}`) }, icon(path), title)).get(path);
  const sections = Object.entries(SECTIONS).map(([title, routes]) => {
    const allowed = routes.filter(({ role, path }) => can(role) || path === "api");
    return allowed.length > 0 && h("div", title ? h("div.menu-title", title) : null, allowed.map(entry));
  });
  const showMenu = (shown) => (opener.ariaExpanded = String(shown));
  const opener = button(null, () => showMenu(opener.ariaExpanded !== "true"), {
    kind: "plain.opener",
    picture: "menu",
    label: "Menu",
  });
  const signOut = async () => {
    await open("DELETE", "/auth/session");
    signedOut();
  };
  const top = h(
    "header.top",
    button("Skip to the page", () => main.querySelector("h1")?.focus(), { kind: "skip" }),
    opener,
    h("a.brand", { href: link("/") }, h("img", { src: "/console/logo.svg", alt: "" }), "Submeter"),
    session &&
      h(
        "div.who",
        !can("operator") && h("b", session.tenant),
        session.name !== "operator" && h("span.muted", session.name),
        badge(session.role),
      ),
    button(null, switchTheme, { kind: "plain", picture: "theme", label: "Switch between light and dark" }),
    session ? button("Sign out", signOut) : linkButton("Sign in", link("/")),
  );
  const onkeydown = ({ key }) => {
    if (key !== "Escape" || opener.ariaExpanded !== "true") return;
    showMenu(false);
    opener.focus();
  };
  const menu = h("nav.menu", { "aria-label": "Main", onclick: () => showMenu(false) }, sections);
  return {
    main,
    element: h("div.shell", { onkeydown }, top, menu, main, h("div.toasts", { role: "status" })),
    arrive(section) {
      showMenu(false);
      for (const [path, each] of links) each.ariaCurrent = path === section ? "page" : null;
      links.get(section)?.scrollIntoView({ block: "nearest" });
    },
  };
}
