// Polls the coordinator and draws what it says. Everything from the cluster becomes a text node,
// and nothing is ever parsed as markup.

const RETRY_SECONDS = 1;
const PATIENCE_SECONDS = 5;
const TONES = { alive: "good", busy: "warn", left: "dim" }; // every other state is bad

const byId = (id) => document.getElementById(id);
const sum = (items, pick) => items.reduce((total, item) => total + (pick(item) ?? 0), 0);

// Words and numbers

function scaled(value, step, units) {
  let power = 0;
  for (; value >= step && power < units.length - 1; power++) value /= step;
  return `${Number(value.toFixed(power && value < 100 ? 1 : 0))}${units[power]}`;
}

const count = (value) => scaled(value, 1000, ["", "k", "M", "G"]);
const size = (bytes) => scaled(bytes, 1024, [" B", " KiB", " MiB", " GiB", " TiB"]);
const duration = (seconds) => scaled(Math.max(0, seconds), 60, [" s", " min", " h"]);
const short = (task) => task.replace(/^\/job:([^/]+)\/replica:0\/task:(\d+)$/, "$1:$2");

// Elements

function html(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const span = (className, ...children) => html("span", className, ...children);
const code = (text) => html("code", "", text);

// Makes `target` hold `wanted`. What hasn't changed stays, so that selected text stays selected.
function update(target, wanted) {
  wanted.forEach((node, index) => {
    const old = target.childNodes[index];
    if (!old) target.append(node);
    else if (old.isEqualNode(node)) return;
    else if (old.cloneNode().isEqualNode(node.cloneNode())) update(old, [...node.childNodes]);
    else old.replaceWith(node);
  });
  while (target.childNodes.length > wanted.length) target.lastChild.remove();
}

// Each column is a heading, a function that gives an item's cell, and perhaps a class.
function table(id, items, whenEmpty, columns, rowClass = () => "") {
  const row = (item) =>
    html("tr", rowClass(item), ...columns.map(([, cell, style]) => html("td", style, cell(item) ?? "")));
  const headings = html("tr", "", ...columns.map(([heading, , style]) => html("th", style, heading)));
  const rows = items.length ? items.map(row) : [html("tr", "", html("td", "empty", whenEmpty))];
  update(byId(id), [html("thead", "", ...(items.length ? [headings] : [])), html("tbody", "", ...rows)]);
}

function gauge({ name, used, limit }, isNamed) {
  const share = used / limit;
  const fill = span(share > 0.9 ? "bad" : share > 0.75 ? "warn" : "first");
  fill.style.width = `${(100 * share).toFixed(1)}%`;
  const rest = span("dim", ` of ${size(limit)}${isNamed ? ` on ${name}` : ""}`);
  return html("div", "gauge", span("bar", fill), span("", size(used), rest));
}

// Plots

function sparkline(values) {
  const top = Math.max(1, ...values);
  const points = values.map((value, index) => [100 - ((values.length - 1 - index) * 100) / 60, 18 - (18 * value) / top]);
  return svg("svg", { class: "spark first" }, svg("polyline", { points: points.join(" ") }));
}

// Returns the first round number from `value` on. Bytes are round in units of 1024.
function roundUp(value, step) {
  const unit = step ** Math.floor(Math.log(value) / Math.log(step));
  return unit * [1, 2, 4, 10, 20, 40, 100, 200, 400, step].find((factor) => factor * unit >= value);
}

function plot(id, { history, now }, series, format, step) {
  const { width, height } = byId(id).getBoundingClientRect();
  const [left, right, top, bottom] = [56, width - 2, 8, height - 20];
  const known = history.length ? now - history[0].time : 0;
  const seconds = [60, 120].find((window) => window >= known) ?? 300;
  const shown = history.filter(({ time }) => time >= now - seconds);
  const peak = roundUp(Math.max(10, ...shown.flatMap((sample) => series.map(({ key }) => sample[key]))), step);
  const x = (age) => right - ((right - left) * age) / seconds;
  const y = (value) => bottom - ((bottom - top) * value) / peak;

  const parts = [0, peak / 2, peak].flatMap((value) => [
    svg("line", { x1: left, x2: right, y1: y(value), y2: y(value) }),
    svg("text", { x: left - 8, y: y(value) + 4, "text-anchor": "end" }, format(value)),
  ]);
  for (const [age, anchor] of [[seconds, "start"], [seconds / 2, "middle"], [0, "end"]]) {
    const label = age ? `${duration(age)} ago` : "now";
    parts.push(svg("text", { x: x(age), y: height - 3, "text-anchor": anchor }, label));
  }
  for (const { key, tone } of shown.length ? series : []) {
    const line = shown.map((sample) => [x(now - sample.time), y(sample[key])]);
    const area = [[line[0][0], bottom], ...line, [line.at(-1)[0], bottom]];
    parts.push(svg("polygon", { class: tone, points: area.join(" ") }));
    parts.push(svg("polyline", { class: tone, points: line.join(" ") }));
  }
  update(byId(id), parts);
  const latest = history.at(-1) ?? {};
  const legend = series.map(({ key, tone, label }) => span(tone, `${format(latest[key] ?? 0)}/s ${label}`));
  update(byId(`${id}-legend`), legend);
}

// The page

const tone = (task) => TONES[task.state] ?? "bad";

function drawTotals({ tasks, sessions }) {
  const show = (id, figure, rest = "", style = "") => update(byId(id), [span(style, figure), span("dim", rest)]);
  const expected = tasks.filter((task) => task.state !== "left");
  const up = expected.filter((task) => tone(task) !== "bad");
  const devices = tasks.flatMap((task) => task.devices ?? []);
  const down = expected.length - up.length;
  show("total-tasks", up.length, ` of ${expected.length}`, down ? "bad" : "");
  show("total-memory", size(sum(devices, (d) => d.used)), ` of ${size(sum(devices, (d) => d.limit))}`);
  show("total-tensors", sum(tasks, (task) => task.tensors).toLocaleString());
  show("total-clients", sessions.length);
  document.title = down ? `(${down} down) Farhand` : "Farhand";
}

function drawTasks({ tasks }) {
  const state = (task) => span(`pill ${tone(task)}`, task.preempted ? `${task.state}, preempted` : task.state);
  const memory = ({ task, devices, reason }) =>
    devices
      ? html("div", "", ...devices.map((device) => gauge(device, devices.length > 1)))
      : html("div", "prose bad", reason.replace(`${task} `, ""));
  const columns = [
    ["Task", (task) => code(task.task)],
    ["State", state],
    ["Address", (task) => task.address],
    ["Memory", memory],
    ["Tensors", (task) => task.tensors?.toLocaleString(), "right"],
    ["In", ({ rates }) => rates && `${size(rates.received)}/s`, "right"],
    ["Out", ({ rates }) => rates && `${size(rates.sent)}/s`, "right"],
    ["Ops/s", ({ rates }) => rates && count(rates.ops), "right"],
    ["Lately", ({ recent }) => recent && sparkline(recent)],
  ];
  // In a long list, what is wrong must be in sight. Scripts, which have no address, come last.
  const rank = (task) => (tone(task) === "bad" ? 0 : task.address ? 1 : 2);
  const sorted = tasks.toSorted((a, b) => rank(a) - rank(b));
  table("tasks", sorted, "No task has joined yet.", columns, (task) => (rank(task) ? "" : "down"));
}

function drawLists({ sessions, tensors, barriers, errors, now }) {
  const client = (session) => span("", session.client, span("warn", session.attached ? "" : " (disconnected)"));
  table("sessions", sessions, "No client is connected.", [
    ["Client", client, "prose"],
    ["Workers", (session) => session.tasks.length, "right"],
    ["Tensors", (session) => session.tensors.toLocaleString(), "right"],
    ["Size", (session) => size(session.bytes), "right"],
    ["Queued", (session) => session.queued, "right"],
    ["Age", (session) => duration(session.age), "right"],
  ]);

  const kind = ({ dtype, shape, variable }) =>
    span("", code(`${dtype}[${shape.join(", ")}]`), span("dim", variable ? " variable" : ""));
  table("tensors", tensors, "The workers hold no tensors.", [
    ["Size", (tensor) => size(tensor.bytes), "right"],
    ["Tensor", kind],
    ["Task", (tensor) => short(tensor.task)],
    ["Held by", (tensor) => (tensor.name ? `shared as ${tensor.name}` : tensor.client), "prose dim"],
  ]);

  const awaited = ({ awaited, missing }) =>
    awaited.map(short).join(", ") + (missing > awaited.length ? ` and ${missing - awaited.length} more` : "");
  table("barriers", barriers, "Nobody is waiting.", [
    ["At", (barrier) => barrier.description, "prose"],
    ["Arrived", ({ arrived, missing }) => `${arrived} of ${arrived + missing}`, "right"],
    ["Waiting for", awaited, "prose"],
    ["For", (barrier) => duration(barrier.age), "right"],
  ]);

  const heading = (error) => span("", span("bad", error.kind), span("dim", error.count > 1 ? ` ×${error.count}` : ""));
  table("errors", errors, "None so far.", [
    ["When", (error) => `${duration(now - error.time)} ago`],
    ["Task", (error) => short(error.task)],
    ["Error", heading],
    ["Op", (error) => code(error.op ?? "")],
    ["Message", (error) => error.message, "prose"],
    ["Client", (error) => error.client, "prose dim"],
  ]);
}

function draw(state) {
  drawTotals(state);
  plot("ops", state, [{ key: "ops", tone: "first", label: "" }], count, 1000);
  const directions = [
    { key: "received", tone: "first", label: "into workers" },
    { key: "sent", tone: "second", label: "out" },
  ];
  plot("bytes", state, directions, size, 1024);
  drawTasks(state);
  drawLists(state);
}

// Talking to the coordinator

const main = document.querySelector("main");
let timer;

function showConnection(style, text) {
  update(byId("connection"), text ? [span(`pill ${style}`, text)] : []);
  main.classList.toggle("stale", style !== "good");
}

function askForToken(wasRefused) {
  sessionStorage.removeItem("key");
  showConnection("dim", "");
  main.hidden = true;
  // Anyone on the network could have changed a page that came from another machine in clear.
  byId(isSecureContext ? "login" : "link-only").hidden = false;
  byId("refusal").textContent = wasRefused ? "That token or link is not this cluster's." : "";
  byId("token").focus();
}

async function poll() {
  const key = sessionStorage.getItem("key");
  if (key && !/^[!-~]+$/.test(key)) return askForToken(true); // no header could carry it
  let state;
  try {
    const response = await fetch("state", {
      headers: key ? { Authorization: `Bearer ${key}` } : {},
      signal: AbortSignal.timeout(1000 * PATIENCE_SECONDS),
    });
    if (response.status === 401) return askForToken(Boolean(key));
    state = await response.json();
  } catch {
    showConnection("bad", "The coordinator doesn't answer");
  }
  clearTimeout(timer);
  timer = setTimeout(poll, 1000 * (state?.poll ?? RETRY_SECONDS));
  if (state) {
    main.hidden = false;
    byId("login").hidden = byId("link-only").hidden = true;
    if (state.leading) showConnection("good", "Live");
    else if (state.obstacle) showConnection("bad", state.obstacle);
    else showConnection("warn", "On standby: another coordinator leads");
    draw(state);
  }
}

// A browser sends no fragment to any server. Once read, it leaves the address bar too.
function start() {
  if (location.hash.startsWith("#key=")) {
    sessionStorage.setItem("key", location.hash.slice("#key=".length));
    history.replaceState(null, "", location.pathname);
  }
  poll();
}

// The token never leaves the page: even localhost may be a port that is forwarded in clear.
async function viewKey(token) {
  const bytes = (text) => new TextEncoder().encode(text);
  const hmac = { name: "HMAC", hash: "SHA-256" };
  const secret = await crypto.subtle.importKey("raw", bytes(token), hmac, false, ["sign"]);
  const digest = new Uint8Array(await crypto.subtle.sign(hmac, secret, bytes("view")));
  return Array.from(digest, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

byId("login").addEventListener("submit", async (event) => {
  event.preventDefault();
  const token = byId("token").value.trim();
  byId("token").value = "";
  if (!token) return;
  sessionStorage.setItem("key", await viewKey(token));
  poll();
});
addEventListener("hashchange", start);
start();
