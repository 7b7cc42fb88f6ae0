// One model's side of the playground: its conversation, and each reply as it streams.

import { ApiError, lines, open } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { count, decimal } from "../lib/format.js";
import { badge, button, empty, failure } from "./parts.js";

const ENDINGS = { length: "Cut at max tokens", content_filter: "Stopped by the keyword filter" };

export function buildLane(names, model, onremove) {
  const choice = h(
    "select",
    { "aria-label": "Endpoint" },
    names.map((name) => h("option", { selected: name === model }, name)),
  );
  const turns = h("div.turns.stack", { role: "log", tabindex: 0, "aria-label": "Conversation" });
  const leaving = new AbortController();
  const remover = button(null, () => onremove(leaving.abort()), {
    kind: "plain",
    picture: "close",
    label: "Remove this model",
  });
  let exchanges, frame;

  /** Call it before a reply grows. Measuring lays the whole reply out, so it is done once a frame, not once a token. */
  const follow = () => {
    if (frame) return;
    const top = turns.scrollTop;
    const atEnd = turns.scrollHeight - top - turns.clientHeight < 60;
    frame = requestAnimationFrame(() => {
      frame = null;
      if (atEnd && turns.scrollTop >= top) turns.scrollTop = turns.scrollHeight;
    });
  };
  const clear = () => {
    exchanges = [];
    fill(turns, empty("playground", "No messages yet", "Replies appear here, with their tokens and speed."));
  };
  /** A refused message is no part of the history. A `repeated` one takes the place of the last. */
  const turnsFor = (text, repeated) => [
    ...(repeated ? exchanges.slice(0, -1) : exchanges)
      .filter(({ reply }) => reply)
      .flatMap(({ text, reply }) => [
        { role: "user", content: text },
        { role: "assistant", content: reply },
      ]),
    { role: "user", content: text },
  ];
  const send = async (text, repeated, request, signal) => {
    const asked = request(choice.value, turnsFor(text, repeated));
    const [exchange, shown] = [{ text }, h("div.reply.stack.tight")];
    if (!exchanges.length) fill(turns);
    if (repeated) exchanges.pop();
    exchanges.push(exchange);
    turns.append(h("div.asked.verbatim", text), shown);
    turns.scrollTop = turns.scrollHeight;
    exchange.reply = await streamInto(shown, asked, AbortSignal.any([signal, leaving.signal]), follow);
  };
  clear();
  return {
    element: h("section.card.lane", h("div.card-header", choice, remover), turns),
    model: () => choice.value,
    remover,
    clear,
    turnsFor,
    send,
  };
}

/** Resolves to the reply's text, however it ends. */
async function streamInto(shown, { path, body, headers }, signal, follow) {
  const [text, thought] = [new Text(), new Text()];
  const reasoning = h("details", { hidden: true }, h("summary.note", "Reasoning"), h("div.verbatim.note", thought));
  const seen = { began: performance.now() };
  let trouble;
  fill(shown, reasoning, h("div.verbatim", text)).ariaBusy = "true";
  try {
    const response = await open("POST", path, {
      body: { ...body, stream_options: { include_usage: true } },
      headers,
      signal,
    });
    seen.headers = response.headers;
    for await (const line of lines(response)) {
      if (!line.startsWith("data: {")) continue;
      const { error, choices, usage } = JSON.parse(line.slice("data: ".length));
      if (error) throw new ApiError(error);
      const { content, reasoning_content } = choices[0]?.delta ?? {};
      if (content || reasoning_content) seen.first ??= performance.now();
      follow();
      if (reasoning_content) reasoning.hidden = false;
      text.appendData(content ?? "");
      thought.appendData(reasoning_content ?? "");
      seen.ending = choices[0]?.finish_reason ?? seen.ending;
      seen.usage = usage ?? seen.usage;
    }
  } catch (error) {
    trouble = signal.aborted ? h("div", badge("Stopped")) : failure(error);
  }
  follow();
  shown.append(trouble ?? figures(seen));
  shown.ariaBusy = null;
  return text.data;
}

function figures({ began, first, headers, usage, ending }) {
  const [cache, score] = [headers.get("x-cache"), headers.get("x-cb-match-score")];
  const seconds = (performance.now() - began) / 1000;
  const notes = [
    usage && `${count(usage.prompt_tokens)} tokens in, ${count(usage.completion_tokens)} out`,
    first && `first after ${count(Math.round(first - began))} ms`,
    usage && cache !== "HIT" && `${count(Math.round(usage.completion_tokens / seconds))} tokens/s`,
  ];
  return h(
    "div.row",
    cache === "HIT" && badge(score ? `Cache hit, score ${decimal(score)}` : "Cache hit", "good"),
    cache === "MISS" && badge("Cache miss"),
    ENDINGS[ending] && badge(ENDINGS[ending], "warn"),
    headers.has("x-model-deprecated") && badge("Deprecated model", "warn"),
    h("span.note", notes.filter(Boolean).join(" · ")),
  );
}
