"use strict";
// The report's script: it filters the grid of tasks, and shows one rollout's details in a drawer.
// A rollout's text reaches the page only through `append`, which never reads a string as markup.

const drawer = document.getElementById("drawer");
const rows = [...document.querySelectorAll("#grid tbody tr")];
const LABELS = {prompt: "Prompt", message: "Agent", thought: "Thinking", tool_call: "Tool", tool_result: "Result", notice: "Notice"};
let currentTab = "Conversation";

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  for (const child of children.flat()) if (child) element.append(child);
  return element;
}

function button(label, action) {
  const element = make("button", "", label);
  element.addEventListener("click", action);
  return element;
}

// A titled block, which can be folded if it has a body.
function entry(className, title, body, open = true) {
  if (!body) return make("div", `entry ${className}`, make("p", "title", title));
  const element = make("details", `entry ${className}`, make("summary", "", title), body);
  element.open = open;
  return element;
}

// Renders each item. An item with `gap` stands for that many that were left out; `otherwise` is for no items.
function list(items, render, otherwise) {
  const gap = (item) => make("p", "empty", `${item.gap} more are in the rollout's folder.`);
  if (!items.length) return otherwise ? [make("p", "empty", otherwise)] : [];
  return items.map((item) => (item.gap ? gap(item) : render(item)));
}

const code = (text) => text && make("pre", "", text);
const log = (item) => entry("", make("b", "", item.name), code(item.text));

function event(item) {
  const isTool = item.type.startsWith("tool");
  const name = item.type === "tool_call" && item.name ? item.name : LABELS[item.type];
  const about = [item.role, item.failed && "failed", item.at].filter(Boolean).join(" · ");
  const body = isTool ? code(item.text) : item.text && make("p", "text", item.text);
  const open = item.type !== "tool_result" || item.text.split("\n").length < 15;
  return entry(`${item.type} ${item.failed ? "bad" : ""}`, [make("b", "", name), about], body, open);
}

function file(item) {
  const colour = (line) => ({"+": "added", "-": "removed"})[line[0]];
  const lines = item.text.split(/^/m).map((line) => (colour(line) ? make("span", colour(line), line) : line));
  const title = [make("span", `pill ${item.change}`, item.change), make("b", "", item.name)];
  return entry("", title, item.text && make("pre", "", lines));
}

function check(item) {
  const hue = ["passed", "failed"].includes(item.status) ? item.status : "";
  return entry("", [make("span", `pill ${hue}`, item.status), make("b", "", item.name)], code(item.text));
}

function finding(item) {
  const severity = make("span", `pill ${item.severity}`, item.severity);
  return entry("", [severity, make("b", "", item.subject), `${item.defence}: ${item.action}`], code(item.text));
}

function experiment(item) {
  return entry("", [make("b", "", item.name), item.folder], make("p", "text", item.text));
}

// For each tab: the count to show beside its name (0 for none), and a function that renders its content.
function tabsOf(rollout) {
  const facts = rollout.facts.flatMap(([name, value]) => [make("dt", "", name), make("dd", "", value)]);
  return {
    Conversation: [0, () => list(rollout.events, event, "No conversation was recorded.")],
    Files: [rollout.files.length, () => list(rollout.files, file, "No change to a file was recorded.")],
    Verifier: [0, () => [...list(rollout.checks, check), ...list(rollout.verifier, log, "The verifier printed nothing.")]],
    Experiments: [rollout.experiments.length, () => list(rollout.experiments, experiment, "No experiment was made.")],
    Hardening: [rollout.findings.length, () => list(rollout.findings, finding, "No finding needs review.")],
    Details: [0, () => [make("dl", "facts", facts), ...list(rollout.logs, log)]],
  };
}

function show(rollout) {
  const tabs = tabsOf(rollout);
  const alerts = [
    ...(rollout.suspicion ? [make("p", "entry text warning", `Suspicious: ${rollout.suspicion}.`)] : []),
    ...rollout.faults.map((text) => make("div", "entry bad", code(text))),
    ...rollout.notes.map((text) => make("p", "entry text", text)),
  ];
  const buttons = Object.entries(tabs).map(([name, [count]]) => {
    const element = button(count ? `${name} (${count})` : name, () => select(name));
    element.name = name;
    return element;
  });
  const panel = make("div", "panel");
  function select(name) {
    currentTab = name;
    for (const element of buttons) element.setAttribute("aria-pressed", element.name === name);
    panel.replaceChildren(...alerts, ...tabs[name][1]());
    panel.scrollTop = 0;
  }
  const verdict = rollout.reward === null ? rollout.outcome : `${rollout.outcome} · reward ${+rollout.reward.toPrecision(4)}`;
  const title = make("h2", "", rollout.task, make("small", "", rollout.name));
  const head = make("header", "", title, make("span", `pill ${rollout.outcome}`, verdict), button("Close", () => drawer.close()));
  drawer.replaceChildren(head, make("nav", "", buttons), panel);
  select(currentTab);
  if (!drawer.open) drawer.showModal();
}

// Opens the rollout that the address names as #rollout-N, or closes the drawer if it names none.
function showFromHash(hash) {
  const data = document.getElementById(hash.replace("#rollout-", "data-"));
  if (data) show(JSON.parse(data.textContent));
  else if (drawer.open) drawer.close();
}

function filterTasks() {
  const text = document.getElementById("filter").value.trim().toLowerCase();
  const onlyProblems = document.getElementById("problems").checked;
  for (const row of rows) {
    const named = row.cells[0].textContent.toLowerCase().includes(text);
    row.hidden = !named || (onlyProblems && !row.querySelector(".red, .suspicious"));
  }
}

document.querySelector(".bar").addEventListener("input", filterTasks);
drawer.addEventListener("click", (click) => click.target === drawer && drawer.close());
drawer.addEventListener("close", () => drawer.open || history.replaceState(null, "", location.href.split("#")[0]));
addEventListener("hashchange", () => showFromHash(location.hash));
showFromHash(location.hash);
