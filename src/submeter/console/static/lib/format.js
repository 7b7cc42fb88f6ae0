// Values as people read them. Numbers are written as in the API's messages, and times in the browser's own way.

export const NONE = "–";

const number = (options) => {
  const format = new Intl.NumberFormat("en-US", options);
  return (value) => (value == null ? NONE : format.format(value));
};
const cents = number({ minimumFractionDigits: 2, maximumFractionDigits: 2 });
const fraction = number({ maximumSignificantDigits: 3 });

export const count = number({ maximumFractionDigits: 1 });
export const compact = number({ notation: "compact", maximumSignificantDigits: 3 });
export const percent = number({ style: "percent", maximumFractionDigits: 1 });
export const decimal = number({ maximumFractionDigits: 4 });
export const exact = number({ maximumFractionDigits: 20 });
export const price = number({ minimumFractionDigits: 2, maximumFractionDigits: 10 });

/** To two places, unless that would hide it. */
export function amount(value) {
  return value > 0 && value < 0.1 ? price(fraction(value)) : cents(value);
}

export function bytes(size) {
  const power = Math.min(Math.floor(Math.log2(size || 1) / 10), 3);
  return `${count(size / 1024 ** power)} ${["B", "KB", "MB", "GB"][power]}`;
}

/** Takes Unix seconds or ISO text, since the API has both. */
export function moment(when, options = { dateStyle: "medium", timeStyle: "short" }) {
  return when ? new Date(typeof when === "number" ? when * 1000 : when).toLocaleString(undefined, options) : NONE;
}

export function some(quantity, noun, plural = `${noun}s`) {
  return `${count(quantity)} ${quantity === 1 ? noun : plural}`;
}

const ENDINGS = [
  [/ per s$/, "/s"],
  [/ s$/, " (seconds)"],
  [/ ([gm]b)$/, (_, unit) => ` (${unit.toUpperCase()})`],
  [/\b(cpu|gpu|url|api|ttl|kv|id)(?=s?\b)/g, (word) => word.toUpperCase()],
  [/^lora\b/, "LoRA"],
  [/^t-few$/, "T-Few"],
  [/^async$/, "accept batches"],
  [/^fine tuning/, "fine-tuning"],
];

/** A field's or a state's name, as a label. */
export function words(name) {
  const text = ENDINGS.reduce((text, [from, to]) => text.replace(from, to), name.replaceAll("_", " "));
  return text.charAt(0).toUpperCase() + text.slice(1);
}

/** Any value of a record, on one line. */
export function plain(value) {
  if (value == null) return NONE;
  if (typeof value === "boolean") return value ? "Yes" : "No";
  if (typeof value === "number") return exact(value);
  if (Array.isArray(value)) return value.map(plain).join(", ") || NONE;
  if (typeof value !== "object") return value;
  const given = Object.entries(value).filter(([, inner]) => inner != null);
  return given.map(([name, inner]) => `${name}: ${plain(inner)}`).join(" · ") || NONE;
}

export function sum(rows, field) {
  return rows.reduce((total, row) => total + row[field], 0);
}
