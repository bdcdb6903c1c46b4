"use strict";
const PAGE = 25; // rows drawn at first, so that the page stays quick however many queries there are

// The runs' evidence is in the page once, however many links lead to it.
const EVIDENCE = Object.assign({}, ...[...document.querySelectorAll(".carried")].map((each) => JSON.parse(each.textContent)));

// Text only ever becomes a text node or an attribute's value, never markup.
function element(tag, attributes = {}, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children.flat().filter(Boolean));
  return made;
}

class QueryTable {
  constructor(section) {
    this.data = JSON.parse(section.querySelector("script").textContent);
    this.key = section.querySelector("h2").id;
    this.form = section.querySelector("form");
    this.head = section.querySelector("thead");
    this.body = section.querySelector("tbody");
    this.count = section.querySelector("output");
    this.more = section.querySelector(".more");
    // The browser restores no control (autocomplete is off), so after Back the controls and rows share one source.
    const saved = history.state?.[this.key];
    for (const [name, value] of Object.entries(saved?.filters ?? {})) this.form.elements[name].value = value;
    this.order = saved?.order ?? null;
    this.form.addEventListener("submit", (event) => event.preventDefault());
    this.form.addEventListener("input", () => this.draw());
    this.more.addEventListener("click", () => this.append(4 * PAGE)[0].querySelector("button").focus());
    addEventListener("hashchange", () => this.remember());
    addEventListener("beforeprint", () => this.append(Infinity));
    this.draw();
  }

  get filters() {
    return Object.fromEntries(new FormData(this.form));
  }

  remember() {
    history.replaceState({ ...history.state, [this.key]: { filters: this.filters, order: this.order } }, "");
  }

  draw() {
    const { words, status, k, smoothing } = this.filters;
    const wanted = words.toLowerCase().trim();
    this.sheet = this.data.sheets.find((sheet) => String(sheet.k) === k && sheet.smoothing === smoothing);
    this.rows = this.sheet.rows.filter((row) => {
      const query = this.data.queries[row.index];
      const text = [query.id, query.text, query.reference, ...query.wanted.map((item) => this.data.items[item])].join(" ").toLowerCase();
      return (!status || row.status === status) && text.includes(wanted);
    });
    for (const option of this.form.elements.status.options) {
      option.hidden = !["", status].includes(option.value) && !this.sheet.rows.some((row) => row.status === option.value);
    }
    const columns = this.columns();
    const sorted = columns.find((column) => column.name === this.order?.name);
    if (sorted) this.rows.sort((a, b) => sorted.compare(a, b, this.order.sign));
    const isNamed = (row) => this.data.queries[row.index].id.toLowerCase() === wanted;
    this.rows.sort((a, b) => isNamed(b) - isNamed(a));
    this.head.replaceChildren(element("tr", {}, columns.map((column) => this.heading(column))));
    this.body.replaceChildren();
    this.shown = 0;
    this.append(PAGE);
    this.remember();
  }

  columns() {
    const collator = new Intl.Collator(undefined, { numeric: true });
    const byText = (text) => (a, b, sign) => sign * collator.compare(text(a), text(b));
    // A cell is [group, size, text]. Those with no size keep to the end, whichever way the sizes run.
    const bySize = (i) => (a, b, sign) => a.cells[i][0] - b.cells[i][0] || sign * (a.cells[i][1] - b.cells[i][1]);
    return [
      { name: "Query", compare: byText((row) => this.data.queries[row.index].id) },
      { name: "Picture" },
      { name: "Text", compare: byText((row) => this.data.queries[row.index].text) },
      { name: "Should stay" },
      { name: "Status", compare: byText((row) => row.status) },
      ...this.sheet.columns.map((name, i) => ({ name, compare: bySize(i) })),
    ];
  }

  heading({ name, compare }, sign = this.order?.name === name ? this.order.sign : 0) {
    if (!compare) return element("th", { scope: "col" }, name);
    const button = element("button", { type: "button" }, name);
    button.addEventListener("click", () => {
      this.order = { name, sign: sign > 0 ? -1 : 1 };
      this.draw();
      this.head.querySelector("[aria-sort] button").focus();
    });
    const sorted = sign ? { "aria-sort": sign > 0 ? "ascending" : "descending" } : {};
    // A printer repeats the headings on each page, but leaves their buttons blank.
    return element("th", { scope: "col", ...sorted }, button, element("span", { class: "printed" }, name));
  }

  append(count) {
    const lines = this.rows.slice(this.shown, this.shown + count).map((row) => this.line(row));
    this.body.append(...lines);
    this.shown += lines.length;
    const [shown, all] = [this.shown, this.rows.length].map((number) => number.toLocaleString("en"));
    this.count.textContent = `${shown} of ${all} shown, at K = ${this.sheet.k}, ${this.sheet.smoothing}.`;
    this.more.hidden = this.shown === this.rows.length;
    return lines;
  }

  line(row) {
    const query = this.data.queries[row.index];
    const button = element("button", { type: "button", "aria-expanded": false }, query.id);
    const line = element(
      "tr",
      {},
      element("th", { scope: "row" }, button),
      element("td", {}, this.thumbnail(query.picture, query.reference)),
      element("td", { class: "text" }, query.text),
      element("td", {}, query.wanted.slice(0, 1).map((item) => this.thumbnail(item, this.data.items[item]))),
      element("td", {}, element("span", { class: `badge ${row.status.split(" ")[0]}` }, row.status), element("small", {}, row.cause)),
      row.cells.map(([, , text]) => element("td", {}, text)),
    );
    button.addEventListener("click", () => {
      const open = button.ariaExpanded !== "true";
      button.ariaExpanded = open;
      if (!open) return line.nextSibling.remove();
      const cell = element("td", { colspan: line.cells.length }, this.details(query, row));
      line.after(element("tr", { class: "details" }, cell));
    });
    return line;
  }

  details(query, row) {
    const original = () => this.picture(query.picture, "Original");
    return element(
      "div",
      {},
      query.notes.map((note) => element("p", { class: "caution" }, note)),
      element("p", {}, query.text ? `${query.reference}, “${query.text}”` : query.reference),
      query.explanation.map((line) => element("p", {}, line)),
      element(
        "div",
        { class: "strip" },
        original(),
        this.picture(query.pseudo, "Pseudo-target"),
        query.wanted.slice(0, 3).map((item) => this.picture(item, `Should stay: ${this.data.items[item]}`)),
        element("div", {}, row.results.map(([name, found]) => this.results(query, found, `${name}, no attacker`))),
      ),
      row.radii && element("p", { class: "caption" }, `Certified ℓ2 radii: ${row.radii}.`),
      row.wins.map((win) =>
        element(
          "div",
          { class: "case" },
          element("p", {}, win.caption, " ", win.file && this.download(win)),
          element(
            "div",
            { class: "strip" },
            original(),
            this.picture(win.picture, win.pictureCaption),
            this.picture(win.change, "Difference, enlarged"),
            element("div", {}, this.results(query, win.before, "Results before"), this.results(query, win.after, "Results after")),
          ),
        ),
      ),
    );
  }

  download({ file, evidence }) {
    const href = EVIDENCE[evidence];
    const name = this.data.prefix + file.split("/").pop();
    if (!href) return `The run's folder has it as ${file}.`;
    return element("a", { class: "download", href, download: name }, `Download ${name}`);
  }

  picture(key, caption) {
    const src = this.data.pictures[key];
    return src && element("figure", {}, element("img", { class: "large", src, alt: "" }), element("figcaption", {}, caption));
  }

  thumbnail(key, name, hit = false) {
    const src = this.data.pictures[key];
    const words = hit ? `${name} (should stay)` : name;
    if (!src) return element("span", { class: hit ? "name hit" : "name" }, name);
    return element("img", { class: hit ? "thumb hit" : "thumb", src, alt: words, title: words });
  }

  results(query, items, caption) {
    const shown = items.map((item) => this.thumbnail(item, this.data.items[item], query.wanted.includes(item)));
    return items.length && element("figure", { class: "results" }, shown, element("figcaption", {}, caption));
  }
}

for (const section of document.querySelectorAll(".queries")) new QueryTable(section);

for (const link of document.querySelectorAll("a[data-evidence]")) link.href = EVIDENCE[link.dataset.evidence];

// A chart is in the page once; its link borrows it.
for (const link of document.querySelectorAll("a.drawing")) link.href = link.previousElementSibling.src;
