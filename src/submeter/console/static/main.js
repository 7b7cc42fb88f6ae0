// Shows the page that the address names, or asks who is there.

import { can, get, session, setSession } from "./lib/api.js";
import { fill, redraw } from "./lib/dom.js";
import { beginVisit, link } from "./lib/visit.js";
import { refusalFor, signInPage } from "./pages/sign-in.js";
import { SECTIONS } from "./routes.js";
import { applyTheme, buildShell } from "./shell.js";
import { toast } from "./ui/dialogs.js";
import { button, card, empty, failure, header, linkButton } from "./ui/parts.js";

let shell, shownPlace;

function enter(who, message) {
  setSession(who);
  shell = shownPlace = null;
  return show(message);
}

function leave() {
  history.replaceState(null, "", "/");
  return enter(null);
}

async function show(message) {
  const signal = beginVisit();
  const [, place, search] = location.hash.match(/^#?\/?([^?]*)\??(.*)/s);
  const [section, name] = (place || "overview").split("/");
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  if (!session && section !== "api") {
    document.title = "Sign in · Submeter";
    shell = null;
    fill(document.body, await signInPage(enter, message));
    return document.getElementById("key").focus();
  }
  if (!shell) fill(document.body, (shell = buildShell(leave)).element);
  const { main } = shell;
  shell.arrive(section);
  main.ariaBusy = "true";
  const query = Object.fromEntries(new URLSearchParams(search));
  if (query.create) history.replaceState(null, "", link(`/${place}`)); // Coming back must not open the dialog again.
  const content = await draw(section, name, query).catch((error) => [
    header("This page cannot be shown", { actions: button("Try again", () => show()) }),
    failure(error),
  ]);
  if (signal.aborted) return;
  redraw(main, content);
  main.ariaBusy = null;
  document.title = `${main.querySelector("h1").textContent} · Submeter`;
  if (place !== shownPlace) {
    main.querySelector("h1").focus();
    scrollTo(0, 0);
  }
  shownPlace = place;
}

async function draw(section, name, query) {
  const route = Object.values(SECTIONS)
    .flat()
    .find(({ path }) => path === section);
  const page = name ? route?.one : route?.all;
  const deadEnd = (title, text) => [
    header(title),
    card(
      null,
      empty("search", text, "The menu has all that your key can do.", linkButton("Go to the overview", link("/"))),
    ),
  ];
  if (!page) return deadEnd("Page not found", "There is no page at this address");
  if (session && !can(route.role)) return deadEnd(route.title, `This page needs the role of ${route.role}`);
  return page(query, name && decodeURIComponent(name));
}

addEventListener("hashchange", () => show());
addEventListener("session-ended", () => enter(null, "Your session has ended. Sign in again."));
addEventListener("unhandledrejection", (event) => {
  // A button that reads before it opens its dialog has nowhere else to show a refusal.
  if (event.reason.name !== "AbortError") toast(event.reason.message);
  if (event.reason.name === "AbortError" || "status" in event.reason) event.preventDefault();
});

applyTheme();
const refusal = refusalFor(new URLSearchParams(location.search).get("error"));
history.replaceState(null, "", `/${location.hash}`);
get("/auth/session").then(
  (who) => enter(who).then(() => refusal && toast(refusal)),
  (error) => enter(null, error.status === 401 ? refusal : error.message),
);
