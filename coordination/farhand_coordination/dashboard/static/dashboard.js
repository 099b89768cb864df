// Polls the coordinator and draws what it says. Everything from the cluster becomes a text node,
// and nothing is ever parsed as markup.

const RETRY_SECONDS = 1;
const PATIENCE_SECONDS = 5;
const FIRST_TASKS = 16;
const TONES = { alive: "good", busy: "warn", stopping: "warn" }; // every other state is bad
const EVENTS = {
  lost: ["bad", () => "Died or stopped answering."],
  failed: ["bad", (message) => `Reported an error: ${message}`],
  left: ["bad", () => "Stopped when asked to, by a signal such as SIGTERM or by farhand drain."],
  replaced: ["bad", () => "Died or went silent, and a new process took its place at once."],
  restarted: ["good", () => "A new process has taken the task."],
  returned: ["good", () => "The process that was lost answers again."],
  recovered: ["good", (client) => `The work of ${client} was rebuilt there.`],
  moved: ["warn", (client) => `The work of ${client} has moved to another worker.`],
};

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

function some(tasks, shown, total = tasks.length) {
  const first = tasks.toSorted((a, b) => a.localeCompare(b, "en", { numeric: true })).slice(0, shown);
  return first.map(short).join(", ") + (total > first.length ? ` and ${total - first.length} more` : "");
}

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
const times = (count) => span("dim", count > 1 ? ` ×${count.toLocaleString()}` : "");

// A path may wrap after any slash.
const path = (text) => html("code", "", ...text.split(/(?<=[/\\])/).flatMap((part) => [part, html("wbr")]));

function ago(time, now) {
  const element = span("", `${duration(now - time)} ago`);
  element.title = new Date(Date.now() - 1000 * (now - time)).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  return element;
}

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
  function cell(item, [heading, content, style]) {
    const element = html("td", style, content(item) ?? "");
    element.dataset.heading = heading;
    element.normalize(); // so that an empty one is :empty
    return element;
  }
  const row = (item) => html("tr", rowClass(item), ...columns.map((column) => cell(item, column)));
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

// A script that has left is only finished, but a worker that has left is missing.
const isDone = (task) => task.state === "left" && !task.address;
const tone = (task) => TONES[task.state] ?? (isDone(task) ? "dim" : "bad");
let showsAll = false;

function drawTotals({ tasks, sessions }) {
  const show = (id, figure, ...rest) => update(byId(id), [figure, ...rest.map((text) => span("dim", text))]);
  const expected = tasks.filter((task) => !isDone(task));
  const up = expected.filter((task) => tone(task) !== "bad");
  const spilled = sum(tasks, (task) => task.spilled);
  const devices = tasks.flatMap((task) => task.devices ?? []);
  const down = expected.length - up.length;
  const limit = ` of ${size(sum(devices, (d) => d.limit))} `;
  show("total-tasks", span(down ? "bad" : "", up.length), ` of ${expected.length}`);
  show("total-memory", span("", size(sum(devices, (d) => d.used))), limit, spilled ? `+ ${size(spilled)} on disk` : "");
  show("total-tensors", span("", sum(tasks, (task) => task.tensors).toLocaleString()));
  show("total-clients", span("", sessions.length));
  document.title = down ? `(${down} down) Farhand` : "Farhand";
}

function drawTasks({ tasks, events, date }) {
  const pill = (task) => span(`pill ${tone(task)}`, task.preempted ? `${task.state}, preempted` : task.state);
  const latest = (task, kinds) => events.find((event) => kinds.includes(event.kind) && event.tasks.includes(task.task));
  const restart = (task) => tone(task) !== "bad" && latest(task, ["replaced", "restarted", "returned"]);
  function state(task) {
    const event = restart(task) || latest(task, [task.state]);
    const verb = !restart(task) ? "" : event.kind === "returned" ? "back " : "restarted ";
    return span("", pill(task), event ? span(verb ? "warn" : "dim", ` ${verb}`, ago(event.time, date)) : "");
  }
  function memory(task) {
    if (task.devices) return html("div", "", ...task.devices.map((device) => gauge(device, task.devices.length > 1)));
    const reason = task.state === "left" && task.address ? "stopped when asked to" : task.reason;
    return reason && html("div", "prose bad", reason.replace(`${task.task} `, ""));
  }
  const rate = (key) => ({ rates }) => rates && `${size(rates[key])}/s`;
  const columns = [
    ["Task", (task) => code(short(task.task))],
    ["State", state],
    ["Address", (task) => task.address, "dim"],
    ["Memory", memory, "line"],
    ["On disk", ({ spilled }) => (spilled ? size(spilled) : ""), "right"],
    ["Tensors", (task) => task.tensors?.toLocaleString(), "right"],
    ["In", rate("received"), "right"],
    ["Out", rate("sent"), "right"],
    ["To workers", rate("to_peers"), "right"],
    ["Ops/s", ({ rates }) => rates && count(rates.ops), "right"],
    ["Lately", ({ recent }) => recent && sparkline(recent), "extra"],
  ];
  // In a long list, what is wrong must be in sight. Scripts, which have no address, come last.
  const isFull = ({ devices, spilled }) => spilled || devices?.some(({ used, limit }) => used > 0.9 * limit);
  const isOdd = (task) => tasks.length > FIRST_TASKS && (tone(task) === "warn" || restart(task) || isFull(task));
  const rank = (task) => (tone(task) === "bad" ? 0 : isOdd(task) ? 1 : task.address ? 2 : 3);
  const sorted = tasks.toSorted((a, b) => rank(a) - rank(b)).slice(0, showsAll ? Infinity : FIRST_TASKS);
  table("tasks", sorted, "No task has joined yet.", columns, (task) => (rank(task) ? "" : "down"));
  byId("more").hidden = tasks.length <= FIRST_TASKS;
  byId("more").textContent = showsAll ? `Show only ${FIRST_TASKS}` : `Show all ${tasks.length}`;
}

function drawTrouble({ events, errors, now, date }) {
  table("events", events, "None so far.", [
    ["When", (event) => ago(event.time, date)],
    ["Event", ({ kind, count }) => span("", span(EVENTS[kind][0], kind), times(count))],
    ["Tasks", (event) => some(event.tasks, 4), "prose"],
    ["What happened", ({ kind, detail }) => EVENTS[kind][1](detail), "prose wide"],
  ]);

  const origin = ({ line, client }) => span("", html("div", "", path(line)), html("div", "dim", client));
  table("errors", errors, "None so far.", [
    ["When", (error) => ago(error.time, now)],
    ["Error", (error) => span("", span("bad", error.kind), times(error.count))],
    ["Op", (error) => code(error.op)],
    ["Tasks", (error) => some(error.tasks, 2), "prose"],
    ["Message", (error) => error.message, "prose wide"],
    ["Called at", origin, "prose line"],
  ]);
}

function drawHoldings({ sessions, tensors, published, counting }) {
  const note = ({ attached, recovering }) => (recovering ? " (recovering)" : attached ? "" : " (disconnected)");
  table("sessions", sessions, "No client is connected.", [
    ["Client", (session) => span("", session.client, span("warn", note(session))), "prose line"],
    ["Workers", (session) => session.tasks.length, "right"],
    ["Tensors", (session) => session.tensors.toLocaleString(), "right"],
    ["Size", (session) => (counting && !session.bytes ? "…" : size(session.bytes)), "right"],
    ["Queued", (session) => session.queued, "right"],
    ["Age", (session) => duration(session.age), "right"],
  ]);

  function kind({ dtype, shape, whole, tiles, variable, view }) {
    const isCut = whole && String(whole) !== String(shape);
    const count = tiles < 2 || isCut ? "" : `${tiles} ${whole ? "copies of" : "tiles like"} `;
    return span(
      "",
      span("dim", `${view ? "kept by a view, " : ""}${count}`),
      code(`${dtype}[${(whole ?? shape).join(",\u00a0")}]`),
      span("dim", `${variable ? " variable" : ""}${isCut ? ` in ${tiles}\u00a0tiles` : ""}`),
    );
  }
  const place = ({ tasks }) => (tasks.length > 1 ? `${tasks.length} workers` : short(tasks[0]));
  table("tensors", tensors, counting ? "Counting…" : "The workers hold no tensors.", [
    ["Size", (tensor) => size(tensor.bytes)],
    ["Tensor", kind, "prose"],
    ["On", place, "named"],
    ["Held by", (tensor) => (tensor.name ? `shared as ${tensor.name}` : tensor.client), "prose dim"],
  ]);

  table("published", published, counting ? "Counting…" : "Nothing is published.", [
    ["Size", (data) => size(data.bytes)],
    ["Name", (data) => data.name, "prose"],
    ["On", place, "named"],
    ["By", (data) => data.client, "prose dim"],
    ["Age", (data) => duration(data.age), "right"],
  ]);
}

function drawTraffic({ traffic }) {
  table("traffic", traffic, "None so far.", [
    ["From and to", ({ source, target }) => code(`${short(source)} → ${short(target)}`), "prose line"],
    ["Now", (pair) => `${size(pair.rate)}/s`, "right"],
    ["So far", (pair) => size(pair.bytes), "right"],
  ]);
}

function drawBarriers({ barriers }) {
  table("barriers", barriers, "Nobody is waiting.", [
    ["At", (barrier) => barrier.description, "prose line"],
    ["Arrived", ({ arrived, missing }) => `${arrived} of ${arrived + missing}`, "right"],
    ["Waiting for", ({ awaited, missing }) => some(awaited, Infinity, missing), "prose named"],
    ["For", (barrier) => duration(barrier.age), "right"],
  ]);
}

function draw(state) {
  drawTotals(state);
  plot("ops", state, [{ key: "ops", tone: "first", label: "" }], count, 1000);
  const directions = [
    { key: "received", tone: "first", label: "in" },
    { key: "sent", tone: "second", label: "out" },
    { key: "to_peers", tone: "third", label: "among workers" },
  ];
  plot("bytes", state, directions, size, 1024);
  drawTasks(state);
  drawTrouble(state);
  drawHoldings(state);
  drawTraffic(state);
  drawBarriers(state);
}

// Talking to the coordinator

const main = document.querySelector("main");
let timer, answered;

function showConnection(style, text) {
  update(byId("connection"), text ? [span(`pill ${style}`, text)] : []);
  main.classList.toggle("stale", style !== "good");
}

function askForKey(wasRefused) {
  sessionStorage.removeItem("key");
  showConnection("dim", "");
  main.hidden = byId("standby").hidden = true;
  // Anyone on the network could have changed a page that came from another machine in clear.
  byId(isSecureContext ? "login" : "link-only").hidden = false;
  byId("refusal").textContent = wasRefused ? "That is not this cluster's." : "";
  byId("token").focus();
}

function show(state) {
  answered = new Date();
  byId("login").hidden = byId("link-only").hidden = true;
  byId("standby").hidden = state.leading;
  main.hidden = !state.leading;
  if (state.leading) {
    showConnection("good", "Live");
    return draw(state);
  }
  showConnection(state.obstacle ? "bad" : "warn", state.obstacle ? "Can't lead" : "On standby");
  const leader = state.leader ? `The leader is on ${state.leader}, and its page has the cluster.` : "A leader is being elected.";
  byId("standby").textContent = state.obstacle || `${leader} This page fills if its coordinator takes over.`;
  document.title = "(standby) Farhand";
}

async function poll() {
  const key = sessionStorage.getItem("key");
  if (key && !/^[!-~]+$/.test(key)) return askForKey(true); // no header could carry it
  let state;
  try {
    const response = await fetch("state", {
      headers: key ? { Authorization: `Bearer ${key}` } : {},
      signal: AbortSignal.timeout(1000 * PATIENCE_SECONDS),
    });
    if (response.status === 401) return askForKey(Boolean(key));
    state = await response.json();
  } catch {
    const since = answered ? `. This is as of ${answered.toLocaleTimeString()}` : "";
    showConnection("bad", `The coordinator doesn't answer${since}`);
    document.title = "(no answer) Farhand";
  }
  clearTimeout(timer);
  timer = setTimeout(poll, 1000 * (state?.poll ?? RETRY_SECONDS));
  if (state) show(state);
}

// A browser sends no fragment to any server. Once read, it leaves the address bar too.
function start() {
  if (location.hash.startsWith("#key=")) {
    sessionStorage.setItem("key", location.hash.slice("#key=".length));
    history.replaceState(null, "", location.pathname);
  }
  poll();
}

// The token never leaves the page: even localhost may be a port that is forwarded in clear. A key
// looks just like a token, so it is treated as one, and the server knows the result of that too.
async function viewKey(token) {
  const bytes = (text) => new TextEncoder().encode(text);
  const hmac = { name: "HMAC", hash: "SHA-256" };
  const secret = await crypto.subtle.importKey("raw", bytes(token), hmac, false, ["sign"]);
  const digest = new Uint8Array(await crypto.subtle.sign(hmac, secret, bytes("view")));
  return Array.from(digest, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

byId("login").addEventListener("submit", async (event) => {
  event.preventDefault();
  const text = byId("token").value.trim();
  byId("token").value = "";
  if (!text) return;
  sessionStorage.setItem("key", text.match(/#key=(\w+)/)?.[1] ?? (await viewKey(text)));
  poll();
});
byId("more").addEventListener("click", () => {
  showsAll = !showsAll;
  poll();
});
// A hidden tab's timers run about once a minute.
addEventListener("visibilitychange", () => document.hidden || main.hidden || poll());
addEventListener("hashchange", start);
start();
