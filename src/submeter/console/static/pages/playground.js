import { list } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { link, visit } from "../lib/visit.js";
import { liveAllowance } from "../ui/allowance.js";
import { codeButton } from "../ui/dialogs.js";
import { buildForm } from "../ui/form.js";
import { buildLane } from "../ui/lane.js";
import { button, card, empty, header, linkButton, padded } from "../ui/parts.js";

const MAX_LANES = 4;
const ABOUT = "Send one message to several models, and watch them answer.";
const optional = (type, more) => ({ type, nullable: true, ...more });
const SETTINGS = {
  properties: {
    system: optional("string", { maxLength: Infinity }),
    max_tokens: optional("integer"),
    temperature: optional("number"),
    cache: optional("string", { enum: ["standard", "semantic", "none"] }),
    top_p: optional("number"),
    top_k: optional("integer"),
    presence_penalty: optional("number"),
    frequency_penalty: optional("number"),
    seed: optional("integer"),
    stop: optional("array", { items: { type: "string" } }),
  },
};
const TOUCHES = {
  system: { label: "System prompt" },
  max_tokens: { placeholder: "The endpoint's default" },
  temperature: { placeholder: "1" },
  cache: { none: "The endpoint's default" },
  ...Object.fromEntries(
    ["top_p", "top_k", "presence_penalty", "frequency_penalty", "seed", "stop"].map((name) => [
      name,
      { advanced: true },
    ]),
  ),
};

export async function playgroundPage(query) {
  const [endpoints, allowance] = await Promise.all([list("/v1/models"), liveAllowance()]);
  const names = endpoints.filter(({ kind }) => kind === "chat").map(({ id }) => id);
  if (!names.length) {
    const none = empty(
      "playground",
      "No chat endpoint yet",
      "The playground needs a shared one, or one of your own.",
      linkButton("See the catalogue", link("/catalogue")),
    );
    return [header("Playground", { about: ABOUT }), card(null, none)];
  }
  const settings = buildForm(SETTINGS, { touches: TOUCHES });
  const message = h("textarea", {
    rows: 2,
    "aria-label": "Message",
    placeholder: "Write a message. Enter sends it, and Shift+Enter starts a line.",
  });
  const shown = h("div.lanes");
  let [lanes, running, last] = [[], null, null];

  const request = (model, turns) => {
    const { system, cache, ...rest } = settings.read();
    const messages = [...(system ? [{ role: "system", content: system }] : []), ...turns];
    const given = Object.fromEntries(Object.entries(rest).filter(([, value]) => value !== null));
    return {
      path: "/v1/chat/completions",
      body: { model, messages, ...given, stream: true },
      headers: cache ? { "X-cb-cache": cache } : {},
    };
  };
  const settle = () => {
    [send.hidden, stop.hidden, again.disabled, add.disabled] = [
      Boolean(running),
      !running,
      Boolean(running) || !last,
      lanes.length >= MAX_LANES,
    ];
    for (const lane of lanes) lane.remover.hidden = lanes.length === 1;
  };
  const run = async (text, repeated) => {
    [running, last] = [new AbortController(), text];
    const signal = AbortSignal.any([running.signal, visit.signal]);
    message.focus();
    settle();
    await Promise.all(lanes.map((lane) => lane.send(text, repeated, request, signal)));
    running = null;
    settle();
    allowance.refresh();
  };
  const addLane = (model) => {
    const lane = buildLane(names, model, () => {
      lanes = lanes.filter((each) => each !== lane);
      lane.element.remove();
      settle();
      message.focus();
    });
    lanes.push(lane);
    shown.append(lane.element);
    settle();
  };
  const onsubmit = (event) => {
    event.preventDefault();
    if (running || !message.value.trim()) return;
    run(message.value, false);
    message.value = "";
  };
  const clear = () => {
    running?.abort();
    last = null;
    for (const lane of lanes) lane.clear();
    settle();
  };
  message.addEventListener(
    "keydown",
    (event) => event.key === "Enter" && !event.shiftKey && !event.isComposing && onsubmit(event),
  );

  const send = h("button.button.primary", "Send");
  const stop = button("Stop", () => running.abort(), { kind: "danger" });
  const again = button("Send again", () => run(last, true));
  const add = button(
    "Add a model",
    () => addLane(names.find((name) => lanes.every((lane) => lane.model() !== name)) ?? names[0]),
    { picture: "add" },
  );
  const asCode = () =>
    request(
      lanes[0].model(),
      message.value.trim() || !last ? lanes[0].turnsFor(message.value || "Hello") : lanes[0].turnsFor(last, true),
    );
  const wanted = (query.models ?? "").split(",").filter((name) => names.includes(name));
  (wanted.length ? wanted : names.slice(0, 1)).slice(0, MAX_LANES).forEach(addLane);

  const composer = h(
    "form.card.composer.stack.tight",
    { onsubmit },
    message,
    h("div.row.spread", h("div.row", button("Clear", clear), again), send, stop),
  );
  return [
    header("Playground", { about: ABOUT, actions: [add, codeButton(asCode)] }),
    h(
      "div.with-side",
      h("div.stack", shown, composer),
      h("div.stack", allowance, card("Settings", padded(settings.element))),
    ),
  ];
}
