// Keeps the page fresh, shows times in the viewer's zone, and sends actions.
//
// What a template can write:
//   <button data-command data-target [data-fields="JSON"]>  An action. A <form> can be one too.
//     data-question="Stop it?"                              It is sent once that is confirmed.
//     data-ticked                                           It is for the page's ticked rows.
//     data-matching                                         Its fields are the page's filters.
//   <input type="checkbox" data-tick="VALUE">               Ticks its row, which has a data-key.
//   <input type="checkbox" data-tick-all>                   Ticks all the rows of its table.
//
// An action is POST /action {command, target, fields}, and its answer is {ok, text}.
// `fields.ticked` has the ticked values, one to a line.
// An answer with a `token` is a preview: nothing was done, and its text says what would be. Once
// that is confirmed, the same action is sent with `fields.token`. It may get a new preview.

const REST_MS = 1500;
const LATE_MS = 4000;
const PATIENCE_MS = 20000;
const ACTION_PATIENCE_MS = 60000;
const DOUBLE_CLICK_MS = 500;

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

function withLocalTimes(text) {
  return text.replace(/(?<= )\d{4}-\d\d-\d\dT[\d:]{8}\+00:00/g, (iso) => absolute.format(new Date(iso)));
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

// Ticking rows

const ticksIn = (root) => [...root.querySelectorAll("[data-tick]")];
const tickedValues = () => ticksIn(main).filter((box) => box.checked).map((box) => box.dataset.tick);

function showTicks() {
  // Else a reload may put a tick back by its position, on another row.
  for (const box of ticksIn(main)) box.autocomplete = "off";
  for (const all of main.querySelectorAll("[data-tick-all]")) {
    const boxes = ticksIn(all.closest("table"));
    const count = boxes.filter((box) => box.checked).length;
    all.checked = count > 0 && count === boxes.length;
    all.indeterminate = count > 0 && count < boxes.length;
  }
  for (const button of main.querySelectorAll("[data-ticked]")) button.disabled = !tickedValues().length;
}

function tickAll(root, isTicked) {
  for (const box of ticksIn(root)) box.checked = isTicked;
  showTicks();
}

// Changing the page in place, so that scrolling, focus, folds, ticks and typed text stay.

const OPEN_TRACEBACK = "details[open]:has(pre):not(:has(details))";
const HELD = `${OPEN_TRACEBACK}, [data-tick]:checked`;

const keyOf = (node) => `${node.nodeName} ${node.dataset?.key ?? node.dataset?.tick ?? node.id}`;

function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(node);
}

const isInUse = (node) => node.contains(document.activeElement) || isSelected(node);

// A row that is being read or is ticked stays, even when newer ones push it off its list.
const isHeld = (node) => isSelected(node) || node.matches?.(OPEN_TRACEBACK) || node.querySelector?.(HELD);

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
  const gone = new Set([...unused.values()].flat());
  let place = children.length;
  for (const old of [...parent.childNodes].reverse()) {
    if (!gone.has(old)) {
      if (old.nodeType === Node.ELEMENT_NODE) place = children.indexOf(old);
    } else if (isHeld(old)) {
      old.toggleAttribute?.("data-gone", true);
      children.splice(place, 0, old);
    } else {
      old.remove();
    }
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
let outdatedRequest = 0; // Neither its answer nor an earlier one is of use.
let preview = {};

// A redirect is not followed: it leads to a login page, which may be on another site.
async function ask(url, patience, options = {}) {
  try {
    const signal = AbortSignal.timeout(patience);
    const response = await fetch(url, { ...options, signal, redirect: "manual", cache: "no-store" });
    const needsSignIn = response.type === "opaqueredirect" || [401, 403].includes(response.status);
    return { status: response.status, text: await response.text(), needsSignIn };
  } catch {
    return null;
  }
}

function setTimer(work, delay) {
  clearTimeout(timer);
  timer = setTimeout(work, delay);
}

const restMs = () => ("partial" in main.dataset ? 300 : REST_MS);

async function refresh() {
  if (document.hidden) return;
  const request = ++latestRequest;
  const began = performance.now();
  const url = new URL(location);
  for (const [name, value] of Object.entries(preview)) url.searchParams.set(name, value);
  // A late request may be lost or only slow. So another is sent, and the first to be answered counts.
  setTimer(() => {
    warn("the server does not answer");
    refresh();
  }, LATE_MS);
  const answer = await ask(url, PATIENCE_MS);
  if (request <= outdatedRequest || (!answer && request < latestRequest)) return;
  outdatedRequest = request;
  setTimer(refresh, restMs() + Math.min(3 * (performance.now() - began), REST_MS)); // Spares a slow server.
  if (answer) show(answer);
  else warn("the connection is lost");
}

function show({ status, text, needsSignIn }) {
  const page = new DOMParser().parseFromString(text, "text/html");
  const fresh = page.querySelector("body[data-action] main");
  const showsAnError = main.querySelector("#problem") !== null;
  if (fresh && (status === 200 || status === 404 || showsAnError)) {
    connection.hidden = true;
    localise(fresh);
    update(main, fresh);
    showTicks();
    document.title = page.title;
  } else if (needsSignIn || status === 200) {
    // Some proxies answer with their login page in place of ours.
    warn("your sign-in has expired", true);
  } else {
    warn(fresh?.querySelector("#problem")?.textContent ?? `the server answers with status ${status}`);
  }
}

function warn(problem, needsSignIn = false) {
  const line = connection.querySelector("span");
  const text = `This page is out of date: ${problem}.${needsSignIn ? "" : " Trying again…"}`;
  if (line.textContent !== text) line.textContent = text; // A screen reader says each change.
  connection.querySelector("a").hidden = !needsSignIn;
  connection.hidden = false;
}

function refreshSoon() {
  outdatedRequest = latestRequest; // An answer that is on its way is for what was typed before.
  setTimer(refresh, 200);
}

// Acting

function fieldsOf(form) {
  const valueOf = (input) =>
    input.type === "datetime-local" && input.value ? new Date(input.value).toISOString() : input.value;
  return Object.fromEntries([...form.querySelectorAll("[name]")].map((each) => [each.name, valueOf(each)]));
}

function isConfirmed(question, label) {
  const yes = dialog.querySelector(".danger");
  dialog.querySelector("#question").textContent = withLocalTimes(question);
  yes.textContent = label;
  yes.disabled = true; // It may open under a finger that is about to tap again.
  setTimeout(() => (yes.disabled = false), DOUBLE_CLICK_MS);
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true });
  });
}

async function send(action) {
  const answer = await ask(document.body.dataset.action, ACTION_PATIENCE_MS, {
    method: "POST",
    headers: { "Content-Type": "application/json", "X-Tasc-Action": "1" },
    body: JSON.stringify(action),
  });
  let said;
  try {
    said = JSON.parse(answer.text);
  } catch {
    // No answer came, or one that is not the dashboard's.
  }
  const isOurs = typeof said?.ok === "boolean";
  if (isOurs && (answer.status === 403 || !answer.needsSignIn)) return said;
  if (answer?.needsSignIn || answer?.status === 200) return { text: "your sign-in has expired, so nothing was done" };
  return { text: "no answer came; look whether it was done before you try again" };
}

let outcomeTimer;

async function act({ command, target }, fields, label) {
  let said = await send({ command, target, fields });
  while ("token" in said) {
    if (!(await isConfirmed(said.text, label))) return false;
    said = await send({ command, target, fields: { ...fields, token: said.token } });
  }
  outcome.textContent = withLocalTimes(said.text);
  outcome.className = `sentence ${said.ok ? "good" : "bad"}`;
  outcome.hidden = false;
  clearTimeout(outcomeTimer);
  outcomeTimer = setTimeout(() => (outcome.hidden = true), said.ok ? 5000 : 15000);
  refreshSoon();
  return said.ok;
}

async function press(button) {
  // A refresh may change the button and the rows while the dialog is open.
  const action = { ...button.dataset };
  const label = button.textContent;
  const filters = "matching" in action && main.querySelector("[data-filter]");
  const fields = filters ? fieldsOf(filters) : JSON.parse(action.fields ?? "{}");
  if ("ticked" in action) fields.ticked = tickedValues().join("\n");
  if (action.question && !(await isConfirmed(action.question, label))) return;
  const isDone = await act(action, fields, label);
  if (isDone && "ticked" in action) tickAll(main, false);
}

async function submit(form, label) {
  const fields = fieldsOf(form);
  const question = "That end has passed, so the task stops. Its state is discarded, in a store after 7 days.";
  if (new Date(fields.end) < Date.now() && !(await isConfirmed(question, "Stop"))) return;
  if (await act({ ...form.dataset }, fields, label)) {
    preview = {};
    form.reset(); // From now on its fields follow the server's again.
  }
}

// No button acts during an action or just after it, when another may have come to stand in its place.
async function alone(work) {
  const { classList } = document.body;
  if (classList.contains("acting")) return;
  classList.add("acting");
  try {
    await work();
  } finally {
    setTimeout(() => classList.remove("acting"), DOUBLE_CLICK_MS);
  }
}

document.addEventListener("click", (event) => {
  const button = event.target.closest("button");
  if (button && event.detail > 1) event.preventDefault(); // A double click, however slow.
  else if (button?.dataset.command) alone(() => press(button));
});

main.addEventListener("submit", (event) => {
  event.preventDefault();
  if (event.target.dataset.command) alone(() => submit(event.target, event.submitter?.textContent ?? "Go on"));
});

main.addEventListener("input", ({ target }) => {
  const { form } = target;
  if ("tickAll" in target.dataset) {
    tickAll(target.closest("table"), target.checked);
  } else if ("tick" in target.dataset) {
    showTicks();
  } else if (form?.matches("[data-filter]")) {
    const given = Object.entries(fieldsOf(form)).filter(([, value]) => value);
    history.replaceState(null, "", `${form.action}?${new URLSearchParams(given)}`.replace(/\?$/, ""));
    // Else rows that do not match would be held.
    tickAll(main, false);
    for (const each of main.querySelectorAll(OPEN_TRACEBACK)) each.open = false;
    refreshSoon();
  } else if (form?.matches("[data-preview]")) {
    preview = { preview: "1", ...fieldsOf(form) };
    refreshSoon();
  }
});

document.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && event.repeat) event.preventDefault(); // A key that is held acts once.
  const search = main.querySelector("[type=search]");
  if (event.key === "/" && search && !event.target.matches("input:not([type=checkbox])")) {
    event.preventDefault();
    search.focus();
  }
});

document.addEventListener("visibilitychange", refresh);

localise(main);
showTicks();
setTimer(refresh, restMs());
