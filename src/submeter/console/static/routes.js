// Every page: its path, the least role that may see it, and what draws it. `one` draws `/PATH/NAME`.

import { auditPage } from "./pages/audit.js";
import { batchesPage, batchPage } from "./pages/batches.js";
import { billsPage } from "./pages/bills.js";
import { cataloguePage } from "./pages/catalogue.js";
import { clusterPage, clustersPage } from "./pages/clusters.js";
import { configPage } from "./pages/config.js";
import { customModelsPage } from "./pages/custom-models.js";
import { embeddingsPage } from "./pages/embeddings.js";
import { endpointPage, endpointsPage } from "./pages/endpoints.js";
import { filesPage } from "./pages/files.js";
import { keysPage } from "./pages/keys.js";
import { limitsPage } from "./pages/limits.js";
import { machinesPage } from "./pages/machines.js";
import { modelPage, modelsPage } from "./pages/models.js";
import { overviewPage } from "./pages/overview.js";
import { playgroundPage } from "./pages/playground.js";
import { pricesPage } from "./pages/prices.js";
import { promptPage } from "./pages/prompt.js";
import { referencePage } from "./pages/reference.js";
import { tenantPage, tenantsPage } from "./pages/tenants.js";
import { jobPage, tuningPage } from "./pages/tuning.js";
import { usagePage } from "./pages/usage.js";

const route = (path, title, role, all, one) => ({ path, title, role, all, one });

export const SECTIONS = {
  "": [route("overview", "Overview", "user", overviewPage)],
  Operate: [
    route("tenants", "Tenants", "operator", tenantsPage, tenantPage),
    route("models", "Base models", "operator", modelsPage, modelPage),
    route("prices", "Prices", "operator", pricesPage),
    route("machines", "Machines", "operator", machinesPage),
    route("config", "Configuration", "operator", configPage),
  ],
  Explore: [
    route("catalogue", "Catalogue", "user", cataloguePage),
    route("playground", "Playground", "user", playgroundPage),
    route("prompt", "PROMPT", "user", promptPage),
    route("embeddings", "Embeddings", "user", embeddingsPage),
    route("api", "API reference", "user", referencePage),
  ],
  Build: [
    route("files", "Files", "user", filesPage),
    route("batches", "Batches", "user", batchesPage, batchPage),
    route("tuning", "Fine-tuning", "user", tuningPage, jobPage),
    route("custom-models", "Custom models", "user", customModelsPage),
  ],
  Deploy: [
    route("clusters", "Clusters", "manager", clustersPage, clusterPage),
    route("endpoints", "Endpoints", "manager", endpointsPage, endpointPage),
    route("limits", "Limits", "manager", limitsPage),
  ],
  Account: [
    route("keys", "Keys", "manager", keysPage),
    route("usage", "Usage", "manager", usagePage),
    route("bills", "Bills", "manager", billsPage),
    route("audit", "Audit log", "manager", auditPage),
  ],
};
