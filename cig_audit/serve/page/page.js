"use strict";

const byId = (id) => document.getElementById(id);
const make = (tag, properties) => Object.assign(document.createElement(tag), properties);

let guarantee = null;
let latestSearch = 0;

async function ask(path, options = {}) {
  const token = byId("token").value.trim();
  const response = await fetch(path, { ...options, headers: token ? { Authorization: `Bearer ${token}` } : {} });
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

async function showGuarantee() {
  guarantee = await (await ask("guarantee")).json();
  const { audit, sigma, samples } = guarantee;
  byId("statement").textContent = guarantee.statement;
  byId("audit").textContent =
    `From the run ${audit.run}, of ${audit.started.slice(0, 10)}: ${audit.retriever}, on ` +
    `${audit.gallery_size.toLocaleString("en")} items. ${samples} copies vote, under noise of σ = ${sigma}.`;
  for (const [id, sentences] of [["conditions", guarantee.conditions], ["not-covered", guarantee.not_covered]]) {
    byId(id).replaceChildren(...sentences.map((textContent) => make("li", { textContent })));
  }
  byId("guarantee").hidden = false;
}

function card({ id, votes }) {
  const item = make("li");
  const image = make("img", { alt: "", hidden: true });
  const count = `${votes} of ${guarantee.samples} votes`;
  item.append(
    image,
    make("strong", { textContent: id }),
    make("meter", { max: guarantee.samples, value: votes, ariaLabel: count }),
    make("span", { textContent: count }),
  );
  ask(`thumbnail?${new URLSearchParams({ id })}`)
    .then(async (response) => showBlob(image, await response.blob()))
    .catch(() => image.remove()); // an index may come without its pictures
  return item;
}

async function search() {
  const [file] = byId("image").files;
  const thisSearch = ++latestSearch;
  byId("results").replaceChildren();
  try {
    await showGuarantee();
    if (!file) throw new Error("Choose a photo first.");
    setStatus("Searching…");
    const body = new FormData();
    body.append("image", file);
    body.append("text", byId("text").value);
    body.append("exclude", byId("exclude").value.trim());
    const start = performance.now();
    const { results } = await (await ask("search", { method: "POST", body })).json();
    if (thisSearch !== latestSearch) return;
    byId("results").replaceChildren(...results.map(card));
    setStatus(`Answered in ${Math.round(performance.now() - start)} ms. Each search draws fresh noise.`);
  } catch (error) {
    if (thisSearch === latestSearch) setStatus(error.message, true);
  }
}

function showChosen() {
  const [file] = byId("image").files;
  byId("chosen").textContent = file ? file.name : "Drop a photo here, or choose one";
  byId("preview").hidden = true;
  if (file) showBlob(byId("preview"), file);
}

byId("search").addEventListener("submit", (event) => {
  event.preventDefault();
  search();
});
byId("image").addEventListener("change", showChosen);
document.addEventListener("dragover", (event) => event.preventDefault());
document.addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  byId("image").files = event.dataTransfer.files;
  showChosen();
  byId("text").focus();
});
showGuarantee().catch((error) => setStatus(error.message, true));
