import { can, get, list, post } from "../lib/api.js";
import { h, prose } from "../lib/dom.js";
import { count, decimal, moment, NONE, percent, plain, words } from "../lib/format.js";
import { go, link, path } from "../lib/visit.js";
import { chart } from "../ui/chart.js";
import { ask } from "../ui/dialogs.js";
import { buildForm } from "../ui/form.js";
import { live } from "../ui/live.js";
import { addButton, bar, button, card, empty, facts, header, notice, padded, state, tiles } from "../ui/parts.js";
import { filePicker } from "../ui/pickers.js";
import { listing, table } from "../ui/table.js";
import { deploy } from "./endpoints.js";

const JOBS = "/v1/fine_tuning/jobs";
const SETTINGS = {
  n_epochs: "integer",
  batch_size: "integer",
  learning_rate: "number",
  seed: "integer",
  early_stopping_patience: "integer",
  early_stopping_threshold: "number",
  lora_rank: "integer",
  lora_alpha: "integer",
};
const ORDER = {
  required: ["model", "training_file"],
  properties: {
    model: {},
    method: { nullable: true },
    training_file: {
      description:
        'JSONL with at least 32 lines like `{"prompt": "…", "completion": "…"}`. A fifth is held out for validation.',
    },
    suffix: { type: "string", nullable: true, description: "Goes into the new model's name." },
    cluster: { type: "string", nullable: true, description: "Its time is billed, and it counts against your limit." },
    ...Object.fromEntries(Object.entries(SETTINGS).map(([name, type]) => [name, { type, nullable: true }])),
  },
};

const unfinished = (job) => ["queued", "running"].includes(job.status);

export async function tuningPage(query) {
  const columns = [
    ["Job", ({ id }) => h("a.mono", { href: link(path`/tuning/${id}`) }, id)],
    ["State", (job) => state(job.status)],
    ["Base model", (job) => job.model],
    ["Method", (job) => words(job.method.type), "unbroken"],
    ["Result", (job) => job.fine_tuned_model],
    ["Created", (job) => moment(job.created_at), "unbroken"],
  ];
  const whenEmpty = empty(
    "tuning",
    "No jobs yet",
    "A job learns from a file of prompts and completions, and makes a model that only you can call.",
  );
  const jobs = await listing(JOBS, {
    columns,
    whenEmpty,
    everyMs: ({ data }) => (data.some(unfinished) ? 2000 : 15_000),
  });
  if (query.create) createJob(query.create);
  return [
    header("Fine-tuning", {
      about: "Teach a base model your task, with LoRA or T-Few.",
      actions: addButton("Create job", () => createJob()),
    }),
    jobs,
  ];
}

/** A user's key sees only the base models that stand behind its endpoints. */
export async function tunableModels() {
  if (!can("manager"))
    return [
      ...new Set((await list("/v1/models")).filter((each) => each.kind === "chat").map((each) => each.model)),
    ].map((name) => ({ name }));
  return (await list("/admin/models")).filter(
    (model) => model.kind === "chat" && model.fine_tuning && model.architecture,
  );
}

async function createJob(chosen) {
  const own = can("manager") && !can("operator");
  const [models, picker, clusters] = await Promise.all([
    tunableModels(),
    filePicker("fine-tune", { chosen }),
    own ? list("/admin/clusters") : null,
  ]);
  const methods = ({ model }) => models.find(({ name }) => name === model)?.fine_tuning?.methods ?? ["lora", "t-few"];
  const fitting = ({ model }) =>
    clusters.filter((each) => each.type === "fine_tuning" && each.model === model).map(({ name }) => name);
  const setting = (name) => ({
    advanced: true,
    placeholder: "Automatic",
    when: ({ method }) => method !== "t-few" || !name.startsWith("lora"),
  });
  const touches = {
    ...Object.fromEntries(Object.keys(SETTINGS).map((name) => [name, setting(name)])),
    n_epochs: { ...setting("n_epochs"), label: "Epochs" },
    model: {
      label: "Base model",
      options: () => models.map(({ name }) => name),
      hint: !models.length && "No model here can be tuned. Ask the operator to add one.",
    },
    method: { options: (values) => methods(values).map((name) => [name, words(name)]), none: "The model's default" },
    training_file: { label: "Examples", control: () => picker },
    suffix: { placeholder: "custom" },
    cluster: { options: clusters && fitting, none: "Automatic", placeholder: "Automatic" },
  };
  const form = buildForm(ORDER, { touches });
  const submit = () => {
    const { model, training_file, suffix, cluster, seed, method, ...hyperparameters } = form.given();
    return post(JOBS, {
      model,
      training_file,
      suffix,
      cluster,
      seed,
      hyperparameters,
      method: method && { type: method },
    });
  };
  return ask("Create job", { form, action: "Start tuning", submit, then: ({ id }) => go(path`/tuning/${id}`) });
}

export function jobPage(_, id) {
  const load = async () => {
    const [job, events] = [await get(`${JOBS}${path`/${id}`}`), []];
    // A job that resumes takes back its latest events, so they are read from the start each time.
    for (let page = { has_more: true }; page.has_more; events.push(...page.data)) {
      page = await get(`${JOBS}${path`/${id}/events`}`, { order: "asc", limit: 1000, after: events.at(-1)?.id });
    }
    return { job, events };
  };
  return live(load, drawJob, ({ job }) => (unfinished(job) ? 1500 : null));
}

function drawJob({ job, events }) {
  const points = (field) =>
    events
      .filter(({ type, data }) => type === "metrics" && data[field] != null)
      .map(({ data }) => [data.step, data[field]]);
  const latest = (field) => points(field).at(-1)?.[1];
  const step = events.findLast(({ data }) => data.step)?.data.step ?? 0;
  const curves = (title, field, options) => {
    const series = [
      { name: "Training", points: points(`train_${field}`) },
      { name: "Validation", points: points(`valid_${field}`), dots: true },
    ];
    const waiting = empty(
      "usage",
      "No steps yet",
      unfinished(job) ? "The curves grow as the job runs." : "The job ended before its first.",
    );
    return card(title, step ? padded(chart(title, series, { x: (x) => `Step ${count(x)}`, ...options })) : waiting);
  };
  const cancel = () =>
    ask("Cancel this job?", {
      about: "It will make no model.",
      action: "Cancel the job",
      danger: true,
      submit: () => post(`${JOBS}${path`/${job.id}/cancel`}`),
    });
  const next = can("manager") ? "An endpoint makes it callable." : "A manager can give it an endpoint.";
  const serve = () => deploy({ name: job.fine_tuned_model, base_model: job.model });
  const settings = Object.entries(job.hyperparameters).filter(([, value]) => value !== null);
  const told = [
    ["Time", (event) => moment(event.created_at, { timeStyle: "medium" }), "unbroken"],
    ["Event", (event) => prose(event.message)],
  ];
  return [
    header(`${words(job.method.type)} on ${job.model}`, {
      about: job.id,
      back: ["Fine-tuning", "/tuning"],
      status: state(job.status),
      actions: unfinished(job) && button("Cancel job", cancel, { kind: "danger" }),
    }),
    job.error && notice(job.error.message, "bad"),
    job.fine_tuned_model &&
      notice(
        `\`${job.fine_tuned_model}\` is ready. ${next}`,
        "good",
        can("manager") && button("Deploy", serve, { kind: "primary" }),
      ),
    tiles(
      [
        "Steps",
        `${count(step)} of ${count(job.total_steps)}`,
        h("div.meter", bar("Steps done", step, job.total_steps)),
      ],
      ["Training loss", decimal(latest("train_loss"))],
      ["Validation loss", decimal(latest("valid_loss"))],
      ["Validation accuracy", percent(latest("valid_mean_token_accuracy")), "Of the replies' tokens"],
    ),
    h(
      "div.halves",
      curves("Loss", "loss", { y: decimal }),
      curves("Token accuracy", "mean_token_accuracy", { y: percent, tick: percent, ceiling: 1 }),
    ),
    card(
      "Details",
      padded(
        facts(
          ["Base model", job.model],
          ["Method", words(job.method.type)],
          ["Cluster", job.cluster || NONE],
          ...settings.map(([name, value]) => [words(name.replace("n_epochs", "epochs")), plain(value)]),
          ["Seed", job.seed],
          ["Tokens trained on", count(job.trained_tokens)],
          ["Created", moment(job.created_at)],
          ["Finished", moment(job.finished_at)],
        ),
      ),
    ),
    card(
      "Events",
      table(
        events.filter(({ type }) => type === "message").reverse(),
        told,
        empty("audit", "No events yet", "The job is waiting for its cluster."),
      ),
    ),
  ];
}
