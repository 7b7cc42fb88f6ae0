// A call to the API, written as a shell command and as a Python program.

const KEY = "SUBMETER_KEY";
const METHODS = { "/v1/chat/completions": "chat.completions.create", "/v1/embeddings": "embeddings.create" };
const EXTENSIONS = ["truncate", "top_k"]; // The SDK has no argument for these.
const PRINT_STREAM = `for chunk in reply:
    if chunk.choices:
        print(chunk.choices[0].delta.content or "", end="", flush=True)`;

/** Nothing is special between single quotes but the quote itself. */
function quoted(text) {
  return `'${text.replaceAll("'", `'\\''`)}'`;
}

export function curl({ path, body, headers = {} }) {
  const sent = Object.entries({ "Content-Type": "application/json", ...headers });
  return [
    `curl ${body.stream ? "-N " : ""}${quoted(location.origin + path)}`,
    `-H "Authorization: Bearer $${KEY}"`,
    ...sent.map(([name, value]) => `-H ${quoted(`${name}: ${value}`)}`),
    `-d ${quoted(JSON.stringify(body, null, 2))}`,
  ].join(" \\\n  ");
}

/** Every escape in a JSON string means the same in Python. */
function literal(value, indent = "    ") {
  if (value === null) return "None";
  if (typeof value === "boolean") return value ? "True" : "False";
  if (typeof value !== "object") return JSON.stringify(value);
  if (Array.isArray(value)) return `[\n${value.map((each) => `${indent}    ${literal(each)},\n`).join("")}${indent}]`;
  return `{${Object.entries(value)
    .map(([name, each]) => `${literal(name)}: ${literal(each)}`)
    .join(", ")}}`;
}

export function python({ path, body, headers = {} }) {
  const start = `import os

from openai import OpenAI

client = OpenAI(
    base_url=${literal(`${location.origin}/v1`)},
    api_key=os.environ["${KEY}"],
)
`;
  if (!METHODS[path]) {
    return `${start}print(client.post(${literal(path.replace("/v1", ""))}, body=${literal(body)}, cast_to=object))`;
  }
  const fields = Object.entries(body);
  const extras = {
    extra_body: fields.filter(([name]) => EXTENSIONS.includes(name)),
    extra_headers: Object.entries(headers),
  };
  const given = [
    ...fields.filter(([name]) => !EXTENSIONS.includes(name)),
    ...Object.entries(extras).flatMap(([name, pairs]) => (pairs.length ? [[name, Object.fromEntries(pairs)]] : [])),
  ];
  const shown = body.stream
    ? PRINT_STREAM
    : `print(reply.${body.messages ? "choices[0].message.content" : "data[0].embedding"})`;
  return `${start}reply = client.${METHODS[path]}(
${given.map(([name, value]) => `    ${name}=${literal(value)},\n`).join("")})
${shown}`;
}

export const ABOUT_KEY = `Set \`${KEY}\` to one of your keys first.`;
