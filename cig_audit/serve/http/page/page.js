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

async function ask(path, options = {}) {
  const token = byId("token").value.trim();
  if (/[^ -~]/.test(token)) throw new Error("That token is wrong.");
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const response = await fetch(path, { ...options, headers }).catch(() => {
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
}

function showBlob(image, blob) {
  image.onload = image.onerror = (event) => {
    URL.revokeObjectURL(image.src);
    image.hidden = event.type === "error";
  };
  image.src = URL.createObjectURL(blob);
}

// Ends the running search and takes its results away, since they are about another request.
function startAfresh() {
  running.abort();
  running = new AbortController();
  byId("answer").hidden = true;
  byId("results").replaceChildren();
  setStatus("");
  return running.signal;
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
    if (!signal.aborted) setStatus(error.message, true);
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
  byId("stale").hidden = audit.state !== "stale";
  byId("roles").hidden = guarantee.keep === null;
  for (const [id, sentences] of [["conditions", guarantee.conditions], ["not-covered", guarantee.not_covered]]) {
    byId(id).replaceChildren(...sentences.map((textContent) => make("li", { textContent })));
  }
  if (byId("guarantee").hidden) showExamples();
  byId("guarantee").hidden = false;
  return guarantee;
}

async function showExamples() {
  const examples = await ask("examples").then((response) => response.json(), () => []);
  const button = (example) =>
    make(
      "button",
      { onclick: () => tryExample(example) },
      make("img", { src: example.thumbnail, alt: "" }),
      example.texts.join(" | ") || example.id,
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

function choose(photo, example = null) {
  startAfresh();
  query = { photo, excluded: example ? [...example.exclude] : [], example };
  byId("chosen").textContent = photo.name;
  byId("preview").hidden = true;
  showBlob(byId("preview"), photo);
  showExcluded();
}

function exclude(excluded) {
  query.excluded = excluded;
  showExcluded();
  byId("text").focus({ preventScroll: true }); // the button that had the focus is gone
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
  if (steps === null) return "No proof can be given here";
  if (steps === 0) return "No proof: a tiny change might remove it";
  return `Proved to stay under any change of up to ${counted(Math.floor(100 * steps) / 100, "step", "steps")}`;
}

function card({ id, votes, steps, kept, guarded }, answer, guarantee) {
  const image = make("img", { alt: "", hidden: true });
  ask(`thumbnail?${new URLSearchParams({ id })}`)
    .then(async (response) => showBlob(image, await response.blob()))
    .catch(() => image.remove()); // an index may come without its pictures
  const roles = [];
  if (kept) roles.push("Kept");
  if (guarded && guarantee.keep !== null) roles.push("Guarded");
  if (votes !== null) roles.push(`${votes} of ${answer.copies} votes`);
  return make(
    "li",
    {},
    image,
    make("strong", { textContent: id }),
    make("span", { className: "role", textContent: roles.join(" · ") }),
    make("span", { className: steps ? "proof proved" : "proof", textContent: proofInWords(steps) }),
    make("button", { textContent: "Leave this out", onclick: () => exclude([...query.excluded, id]) }),
  );
}

function showAnswer(answer, guarantee) {
  const { results } = answer;
  const proved = results.filter((result) => result.steps).length;
  byId("summary").textContent =
    `This search proved ${proved || "none"} of its ${counted(results.length, "result", "results")}. ` +
    "A step is 1 of the 255 levels of each colour in each pixel of this photo.";
  byId("notes").textContent = answer.notes.join(" ");
  byId("results").replaceChildren(...results.map((result) => card(result, answer, guarantee)));
  byId("answer").hidden = false;
}

function requestBody() {
  const { photo, excluded, example } = query;
  const text = byId("text").value;
  const body = new FormData();
  body.append("image", photo);
  for (const each of example?.texts.join(" | ") === text ? example.texts : [text]) body.append("text", each);
  for (const id of excluded) body.append("exclude", id);
  if (example?.gallery_id) body.append("gallery_id", example.gallery_id);
  body.append("certify", "true");
  return body;
}

function search() {
  attempt(async (signal) => {
    setStatus("Searching…");
    const guarantee = await showGuarantee(signal);
    if (!query.photo) throw new Error("Choose a photo first.");
    const start = performance.now();
    showAnswer(await (await ask("search", { method: "POST", body: requestBody(), signal })).json(), guarantee);
    setStatus(`Answered in ${Math.round(performance.now() - start)} ms.`);
  });
}

byId("search").addEventListener("submit", (event) => {
  event.preventDefault();
  search();
});
byId("text").addEventListener("input", () => query.photo && startAfresh());
byId("image").addEventListener("change", ({ target }) => {
  if (target.files.length) choose(target.files[0]);
  target.value = "";
});
document.addEventListener("dragover", (event) => event.preventDefault());
document.addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  choose(event.dataTransfer.files[0]);
  byId("text").focus();
});
attempt(async (signal) => {
  await showGuarantee(signal);
  setStatus("");
});
