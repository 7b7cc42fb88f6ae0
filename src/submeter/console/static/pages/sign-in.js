import { get, post } from "../lib/api.js";
import { fill, h, prose } from "../lib/dom.js";
import { address } from "../lib/visit.js";
import { card, failure, linkButton, notice, padded } from "../ui/parts.js";

const REFUSALS = new Map(
  Object.entries({
    oidc_off: "This server has no identity provider. Sign in with a key.",
    oidc_unavailable: "The identity provider cannot be reached. Try again, or sign in with a key.",
    oidc_state_invalid: "It took too long, or did not begin in this browser at this address. Start again.",
    oidc_denied: "The identity provider refused. Try again; the server's log has the reason.",
    oidc_refused: "The identity provider's answer was not accepted. Try again; the server's log has the reason.",
    no_tenant: "None of your groups belongs to a tenant, or to the one that you named. Ask the operator to add one.",
    several_tenants: "Your groups belong to several tenants. Name one as the tenant, and sign in again.",
  }),
);

/** The code comes from the address, which anyone can write, so it is never shown. */
export function refusalFor(code) {
  return code && `Single sign-on failed. ${REFUSALS.get(code) ?? "Try again, or sign in with a key."}`;
}

/** The key is exchanged for a cookie at once, and is kept nowhere in the browser. */
export async function signInPage(signedIn, message) {
  const methods = await get("/auth/methods").catch(() => ({})); // The form says what is wrong once it is sent.
  const key = h("input", {
    id: "key",
    type: "password",
    required: true,
    placeholder: "sk-…",
    autocomplete: "current-password",
  });
  const trouble = h("div.stack", message ? notice(message, "bad") : null);
  const onsubmit = (event) => {
    event.preventDefault();
    post("/auth/session", { key: key.value.trim() }).then(signedIn, (error) => {
      fill(trouble, failure(error));
      key.select();
    });
  };
  const form = h(
    "form.stack",
    { onsubmit },
    h("div.field", h("label", { for: "key" }, "API key"), key),
    h("button.button.primary", "Sign in"),
  );
  return h(
    "main.sign-in",
    h("div.brand", h("img", { src: "/console/logo.svg", alt: "" }), "Submeter"),
    card(
      null,
      padded(
        h("h1", "Sign in"),
        trouble,
        methods.oidc && singleSignOn(message?.includes("several tenants")),
        form,
        h("p.note", prose("Your team's manager can make you a key. On a new server, `submeter serve` prints one.")),
      ),
    ),
  );
}

function singleSignOn(open) {
  const start = linkButton("Use single sign-on", "/auth/oidc");
  const oninput = ({ target }) => (start.href = address("/auth/oidc", { tenant: target.value.trim() }));
  const tenant = h("div.field", h("label", { for: "tenant" }, "Tenant"), h("input", { id: "tenant", oninput }));
  const choice = h("details", { open }, h("summary.note", "I belong to several tenants"), tenant);
  return [start, choice, h("div.or.note", "or")];
}
