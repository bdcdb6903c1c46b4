"use strict";

const PATIENCE = 5; // seconds, after which the page says that it is still waiting

const byId = (id) => document.getElementById(id);
const make = (tag, properties, ...children) => {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
};
const counted = (count, one, many) => `${count} ${count === 1 ? one : many}`;

// The request is held here, and not in the form's fields, which a browser fills in again after Back.
let query = { photo: null, excluded: [], example: null };
let running = new AbortController();
let examplesOf = null; // the audit and gallery whose examples are shown

async function ask(path, options = {}) {
  const token = byId("token").value.trim();
  if (/[^ -~]/.test(token)) throw new Error("That token is wrong.");
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch(() => {
    throw new Error("The server cannot be reached. Is it still running?");
  });
  if (response.status === 401) {
    byId("token-field").hidden = false;
    throw new Error(token ? "That token is wrong." : "This service needs a token.");
  }
  if (!response.ok) {
    const answer = await response.json().catch(() => ({}));
    throw new Error(`Not answered: ${answer.detail ?? response.statusText}.`);
  }
  return response;
}

function setStatus(text, failed = false) {
  byId("status").textContent = text;
  byId("status").classList.toggle("failed", failed);
  if (failed) byId("status").scrollIntoView({ block: "nearest" });
}

function showBlob(image, blob) {
  image.onload = image.onerror = (event) => {
    URL.revokeObjectURL(image.src);
    image.hidden = event.type === "error";
  };
  image.src = URL.createObjectURL(blob);
}

// Ends the running search. Its results are about another request, but fade in place: nothing may move under a finger.
function startAfresh() {
  running.abort();
  running = new AbortController();
  byId("answer").inert = true;
  setStatus("");
  return running.signal;
}

function removeAnswer() {
  byId("answer").hidden = true;
  byId("results").replaceChildren();
}

// Runs `work`, and says so if the server is slow or fails.
async function attempt(work) {
  const signal = startAfresh();
  let seconds = 0;
  const timer = setInterval(() => {
    seconds += 1;
    if (seconds >= PATIENCE && !signal.aborted) setStatus(`No answer after ${seconds} s. Still waiting…`, true);
  }, 1000);
  try {
    await work(signal);
  } catch (error) {
    if (signal.aborted) return;
    removeAnswer();
    setStatus(error.message, true);
  } finally {
    clearInterval(timer);
  }
}

async function showGuarantee(signal) {
  const guarantee = await (await ask("guarantee", { signal })).json();
  const { audit } = guarantee;
  byId("statement").textContent = guarantee.statement;
  byId("proof").textContent = guarantee.request_proof;
  byId("audit").textContent = `From the run ${audit.run}, of ${audit.started.slice(0, 10)}: ${audit.retriever}.`;
  byId("stale").textContent = guarantee.statement;
  byId("stale").hidden = audit.state !== "stale";
  for (const [id, sentences] of [["conditions", guarantee.conditions], ["not-covered", guarantee.not_covered]]) {
    byId(id).replaceChildren(...sentences.map((textContent) => make("li", { textContent })));
  }
  byId("guarantee").hidden = false;
  const state = `${audit.started} ${guarantee.identity} ${guarantee.gallery.digest}`;
  if (state !== examplesOf) showExamples(state).catch(() => {}); // the next search tries again
}

function inSteps(steps) {
  return counted(Math.floor(100 * steps) / 100, "step", "steps");
}

function auditInWords({ steps }) {
  if (steps === null) return byId("stale").hidden ? "No certificate in steps" : "Its audit is stale";
  return steps < 1 ? "Not certified" : `Certified at ${inSteps(steps)}`;
}

async function showExamples(state) {
  const examples = await (await ask("examples")).json();
  examplesOf = state;
  const button = (example) =>
    make(
      "button",
      { onclick: () => tryExample(example) },
      make("img", { src: example.thumbnail, alt: "" }),
      make(
        "span",
        {},
        make("b", { textContent: example.texts.join(" | ") || example.id }),
        make("span", { className: "role", textContent: `Target: ${example.targets.join(", ")}` }),
        make("span", { className: "role", textContent: auditInWords(example) }),
      ),
    );
  byId("examples").replaceChildren(...examples.map((example) => make("li", {}, button(example))));
  byId("audited").hidden = !examples.length;
}

function tryExample(example) {
  attempt(async (signal) => {
    setStatus("Searching…");
    const picture = await (await ask(`example?${new URLSearchParams({ id: example.id })}`, { signal })).blob();
    byId("text").value = example.texts.join(" | ");
    choose(new File([picture], example.id), example);
    search();
  });
}

// A copy is taken at once, since a browser refuses to send a file that has changed on disk since it was chosen.
function chooseFile(file) {
  const copy = file.arrayBuffer().then((bytes) => new Blob([bytes]));
  copy.catch(() => {}); // a search says so
  choose(file, null, copy);
}

function choose(photo, example, content = photo) {
  startAfresh();
  removeAnswer();
  query = { photo, content, excluded: example ? [...example.exclude] : [], example };
  byId("chosen").textContent = photo.name;
  byId("preview").hidden = true;
  showBlob(byId("preview"), photo);
  showExcluded();
}

function exclude(excluded) {
  query.excluded = excluded;
  showExcluded();
  document.querySelector("button.main").focus({ preventScroll: true }); // the button that had the focus is gone
  search();
}

function showExcluded() {
  const chip = (id) =>
    make("button", {
      type: "button",
      textContent: `Left out: ${id} ✕`,
      title: "Take it back in",
      onclick: () => exclude(query.excluded.filter((other) => other !== id)),
    });
  byId("excluded").replaceChildren(...query.excluded.map((id) => make("li", {}, chip(id))));
}

function proofInWords(steps) {
  if (steps === null) return "No certificate can be given here";
  if (steps < 1) return "Not certified: one step might remove it";
  return `Certified: stays under any change of up to ${inSteps(steps)}`;
}

function card({ id, votes, steps, kept, plain }, answer, targets) {
  const image = make("img", { alt: "", hidden: true });
  ask(`thumbnail?${new URLSearchParams({ id })}`)
    .then(async (response) => showBlob(image, await response.blob()))
    .catch(() => image.remove()); // an index may come without its pictures
  const roles = [];
  if (targets.includes(id)) roles.push("The target");
  if (kept) roles.push("Kept from your search");
  else if (plain !== null) roles.push(plain ? "Your search gave it too" : "Added by the guard");
  if (votes !== null) roles.push(`${votes} of ${answer.copies} votes`);
  return make(
    "li",
    { className: targets.includes(id) ? "target" : "" },
    image,
    make("strong", { textContent: id }),
    make("span", { className: "role", textContent: roles.join(" · ") }),
    make("span", { className: steps >= 1 ? "proof proved" : "proof", textContent: proofInWords(steps) }),
    make("button", { textContent: "Leave this out", onclick: () => exclude([...query.excluded, id]) }),
  );
}

// The example that was chosen, unless its text has been changed.
function askedExample() {
  return query.example?.texts.join(" | ") === byId("text").value ? query.example : null;
}

function showAnswer(answer) {
  const { results } = answer;
  const targets = askedExample()?.targets ?? [];
  const certified = results.filter((result) => result.steps >= 1).length;
  const found = results.some((result) => targets.includes(result.id));
  const notes = [...answer.notes];
  if (answer.audit === "stale") notes.push("The audit is stale. Only this request's own certificates hold.");
  byId("summary").textContent = `Certified at one step or more: ${certified} of ${counted(results.length, "result", "results")}`;
  byId("target").textContent = targets.length ? `The target, ${targets.join(" or ")}, is ${found ? "" : "not "}among them.` : "";
  byId("notes").textContent = notes.join(" ");
  byId("results").replaceChildren(...results.map((result) => card(result, answer, targets)));
  Object.assign(byId("answer"), { hidden: false, inert: false });
  const { top } = byId("results").getBoundingClientRect();
  if (top < 0 || top > innerHeight - 200) byId("status").scrollIntoView();
}

async function requestBody() {
  const { photo, content, excluded, example } = query;
  const body = new FormData();
  try {
    body.append("image", await content, photo.name);
  } catch {
    throw new Error(`${photo.name} cannot be read. Choose it again.`);
  }
  for (const each of askedExample()?.texts ?? [byId("text").value]) body.append("text", each);
  for (const id of excluded) body.append("exclude", id);
  if (example?.gallery_id) body.append("gallery_id", example.gallery_id);
  body.append("certify", "true");
  return body;
}

function search() {
  attempt(async (signal) => {
    setStatus("Searching…");
    await showGuarantee(signal);
    if (!query.photo) throw new Error("Choose a photo first.");
    const start = performance.now();
    showAnswer(await (await ask("search", { method: "POST", body: await requestBody(), signal })).json());
    setStatus(`Answered in ${Math.round(performance.now() - start)} ms.`);
  });
}

byId("search").addEventListener("submit", (event) => {
  event.preventDefault();
  search();
});
byId("text").addEventListener("input", () => query.photo && startAfresh());
byId("image").addEventListener("change", ({ target }) => {
  if (target.files.length) chooseFile(target.files[0]);
  target.value = "";
});
document.addEventListener("dragover", (event) => event.preventDefault());
document.addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  chooseFile(event.dataTransfer.files[0]);
  byId("text").focus();
});
// The second half of a double click lands on whatever button has taken the first one's place.
document.addEventListener("click", (event) => event.detail > 1 && event.stopPropagation(), { capture: true });
// After Back too, when the page may come out of the browser's memory as it was left.
addEventListener("pageshow", () => attempt(showGuarantee));
