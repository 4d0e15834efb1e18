// Keeps the page fresh, shows times in the viewer's zone, and sends actions.

const REST_MS = 1500;
const PATIENCE_MS = 20000;

const main = document.querySelector("main");
const connection = document.querySelector("#connection");
const outcome = document.querySelector("#outcome");
const dialog = document.querySelector("dialog");

// Times

const absolute = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "long" });
const relative = new Intl.RelativeTimeFormat("en", { numeric: "auto", style: "narrow" });
const UNITS = [["day", 86400], ["hour", 3600], ["minute", 60]];

function howFarOff(date) {
  const seconds = (date - Date.now()) / 1000;
  const [unit, size] = UNITS.find(([, size]) => Math.abs(seconds) >= 2 * size) ?? ["second", 1];
  return relative.format(Math.round(seconds / size), unit);
}

function localise(root) {
  for (const time of root.querySelectorAll("time")) {
    const date = new Date(time.dateTime);
    time.title = absolute.format(date);
    time.textContent = "relative" in time.dataset ? howFarOff(date) : time.title;
  }
  for (const input of root.querySelectorAll("[data-time]:not([data-time=''])")) {
    const date = new Date(input.dataset.time);
    const shifted = new Date(date - date.getTimezoneOffset() * 60000);
    input.defaultValue = shifted.toISOString().slice(0, 19);
  }
}

// Changing the page in place, so that scrolling, focus, folds and typed text stay.

const keyOf = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(node);
}

const isInUse = (node) => node.contains(document.activeElement) || isSelected(node);

function update(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data && !isSelected(old)) old.data = fresh.data;
    return;
  }
  if (old.localName === "details") fresh.toggleAttribute("open", old.open);
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  updateChildren(old, [...fresh.childNodes]);
}

function updateChildren(parent, wanted) {
  const unused = Map.groupBy(parent.childNodes, keyOf);
  const children = wanted.map((fresh) => {
    const old = unused.get(keyOf(fresh))?.shift();
    if (old) update(old, fresh);
    return old ?? fresh;
  });
  for (const old of [...unused.values()].flat()) {
    if (!isSelected(old)) old.remove();
  }
  // A node loses its focus and selection when it is moved, so the others go around it.
  let next = null;
  for (const child of children.reverse()) {
    const isInPlace = child.parentNode === parent && (child.nextSibling === next || isInUse(child));
    if (!isInPlace) parent.insertBefore(child, next);
    next = child;
  }
}

// Refreshing

let timer;
let latestRequest = 0;
let preview = {};

async function refresh() {
  clearTimeout(timer);
  const request = ++latestRequest;
  const began = performance.now();
  const url = new URL(location);
  for (const [name, value] of Object.entries(preview)) url.searchParams.set(name, value);
  let response, page;
  try {
    response = await fetch(url, { signal: AbortSignal.timeout(PATIENCE_MS) });
    page = new DOMParser().parseFromString(await response.text(), "text/html");
  } catch {
    page = null;
  }
  if (request !== latestRequest) return;
  show(response, page);
  // A slow server is asked less often.
  const rest = "partial" in main.dataset ? 300 : REST_MS;
  if (!document.hidden) timer = setTimeout(refresh, rest + 3 * (performance.now() - began));
}

function show(response, page) {
  const fresh = page?.querySelector("body[data-action] main");
  const isDown = !fresh || response.status >= 500 || response.status === 403;
  connection.hidden = !isDown;
  if (isDown) {
    const problem = page?.querySelector("#problem")?.textContent ?? "the connection is lost";
    const text = `This page is out of date: ${problem}. Trying again…`;
    if (connection.textContent !== text) connection.textContent = text;
  } else {
    localise(fresh);
    update(main, fresh);
    document.title = page.title;
  }
}

function refreshSoon() {
  latestRequest++; // An answer that is on its way is for what was typed before.
  clearTimeout(timer);
  timer = setTimeout(refresh, 200);
}

// Acting

function fieldsOf(form) {
  const valueOf = (input) =>
    input.type === "datetime-local" && input.value ? new Date(input.value).toISOString() : input.value;
  return Object.fromEntries([...form.querySelectorAll("[name]")].map((each) => [each.name, valueOf(each)]));
}

function isConfirmed(question, label) {
  dialog.querySelector("#question").textContent = question;
  dialog.querySelector(".danger").textContent = label;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true });
  });
}

let outcomeTimer;

async function act({ command, target }, fields) {
  let said;
  try {
    const response = await fetch(document.body.dataset.action, {
      method: "POST",
      headers: { "Content-Type": "application/json", "X-Tasc-Action": "1" },
      body: JSON.stringify({ command, target, fields }),
    });
    said = await response.json();
  } catch {
    said = {};
  }
  outcome.textContent = said.text ?? "no answer came; look whether it was done before you try again";
  outcome.className = `sentence ${said.ok ? "good" : "bad"}`;
  outcome.hidden = false;
  clearTimeout(outcomeTimer);
  outcomeTimer = setTimeout(() => (outcome.hidden = true), said.ok ? 5000 : 15000);
  refreshSoon();
  return said.ok;
}

main.addEventListener("click", async (event) => {
  const button = event.target.closest("button[data-command]");
  if (!button) return;
  const action = { ...button.dataset }; // A refresh may change the button while the dialog is open.
  if (!action.question || (await isConfirmed(action.question, button.textContent))) {
    await act(action, JSON.parse(action.fields ?? "{}"));
  }
});

main.addEventListener("submit", async (event) => {
  event.preventDefault();
  const form = event.target;
  const fields = fieldsOf(form);
  const question = "That end has passed. Stop the task, and discard its state?";
  if (!form.dataset.command) return;
  if (new Date(fields.end) < Date.now() && !(await isConfirmed(question, "Stop"))) return;
  if (await act(form.dataset, fields)) {
    preview = {};
    form.reset(); // From now on its fields follow the server's again.
  }
});

main.addEventListener("input", ({ target: { form } }) => {
  if ("filter" in form.dataset) {
    const given = Object.entries(fieldsOf(form)).filter(([, value]) => value);
    history.replaceState(null, "", `${form.action}?${new URLSearchParams(given)}`.replace(/\?$/, ""));
  } else if ("preview" in form.dataset) {
    preview = { preview: "1", ...fieldsOf(form) };
  }
  refreshSoon();
});

document.addEventListener("keydown", (event) => {
  const search = main.querySelector("[type=search]");
  if (event.key === "/" && search && !event.target.matches("input")) {
    event.preventDefault();
    search.focus();
  }
});

document.addEventListener("visibilitychange", () => document.hidden || refresh());

localise(main);
timer = setTimeout(refresh, "partial" in main.dataset ? 300 : REST_MS);
