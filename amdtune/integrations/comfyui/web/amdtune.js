// The setting, the line of progress, and the text of the Report node.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const POLL_MS = 1500;
const PATIENCE_MS = 60000; // calls that stay for so long wait for memory, which is no progress
const DONE_MS = 5000;

const reports = new Set();

async function refreshReports() {
  if (!reports.size) return;
  const response = await api.fetchApi("/amdtune/report");
  if (!response.ok) return;
  const text = await response.text();
  for (const element of reports) element.textContent = text;
}

function showProgress() {
  const line = document.createElement("div");
  line.id = "amdtune-progress";
  line.role = "status";
  line.hidden = true;
  line.style.cssText =
    "position:fixed;bottom:12px;left:50%;transform:translateX(-50%);z-index:1000;padding:6px 14px;border-radius:8px;" +
    "font:13px sans-serif;pointer-events:none;color:var(--input-text);background:var(--comfy-input-bg);" +
    "border:1px solid var(--border-color)";
  document.body.append(line);

  let shown = 0;
  let hideAt = 0;
  async function poll() {
    const { left } = await (await api.fetchApi("/amdtune/progress")).json();
    if (left !== shown) {
      shown = left;
      hideAt = Date.now() + (left ? PATIENCE_MS : DONE_MS);
      line.textContent = left ? `amdtune: ${left} left to tune` : "amdtune: tuned";
      await refreshReports();
    }
  }
  async function keepPolling() {
    if (!document.hidden) await poll().catch(() => {}); // the server may be restarting
    line.hidden = Date.now() > hideAt;
    setTimeout(keepPolling, POLL_MS);
  }
  keepPolling();
}

app.registerExtension({
  name: "amdtune",
  settings: [
    {
      id: "amdtune.TuneEveryWorkflow",
      category: ["amdtune", "Tuning", "Tune every workflow"],
      name: "Tune every workflow",
      tooltip: "Tunes each model, VAE, text encoder and upscale model from the next prompt on, with no node added.",
      type: "boolean",
      defaultValue: false,
    },
  ],
  setup() {
    showProgress();
    api.addEventListener("execution_success", refreshReports);
  },
  nodeCreated(node) {
    if (node.comfyClass !== "AmdtuneReport") return;
    const element = document.createElement("pre");
    element.className = "amdtune-report";
    element.style.cssText =
      "margin:0;padding:6px;box-sizing:border-box;overflow:auto;font:11px monospace;user-select:text;" +
      "color:var(--input-text);background:var(--comfy-input-bg)";
    const widget = node.addDOMWidget("report", "amdtune-report", element, { serialize: false });
    widget.serialize = false; // or the report would be saved in the workflow, and in each image
    node.setSize([880, 360]);
    reports.add(element);
    const onRemoved = node.onRemoved;
    node.onRemoved = function () {
      reports.delete(element);
      return onRemoved?.apply(this, arguments);
    };
    refreshReports();
  },
});
