"use strict";
// Only one page of rows is ever in the document, and names go in as text alone.
const PAGE = 50;

function figure(number) {
  return number === null ? "" : number === 0 ? "0" : number.toExponential(1).replace(/([+-])(\d)$/, (_, sign, digit) => `${sign}0${digit}`);
}

function duration(seconds) {
  if (seconds === null) return "";
  const [scale, unit] = seconds < 1e-3 ? [1e6, "\u00b5s"] : seconds < 1 ? [1e3, "ms"] : [1, "s"];
  return `${Number((seconds * scale).toPrecision(3))} ${unit}`;
}

function activate(check) {
  const source = check.querySelector("script");
  if (!source || !check.open) return;
  const data = JSON.parse(source.textContent);
  source.remove();
  const text = (key, row) => data.words[data[key][row]];
  const lowered = data.words.map((word) => word.toLowerCase());
  const [search, status, within, count, body] = ["input", "select", ".within", ".count", ".ops tbody"].map(
    (selector) => check.querySelector(selector),
  );
  const everything = data.name.map((_, row) => row);
  let rows = everything, first = 0, marked = -1, module = "";

  function draw() {
    const lines = rows.slice(first, first + PAGE).map((row) => {
      const line = document.createElement("tr");
      line.className = text("status", row).replace(" ", "-") + (row === marked ? " marked" : "");
      const tensor = `${text("tensor", row)} ${text("dtype", row)}${text("shape", row)}`;
      const file = text("location", row).split("/").pop();
      const figures = ["input_error", "error", "limit"].map((key) => figure(data[key][row]));
      for (const cell of [data.step[row], text("name", row), tensor, ...figures, text("status", row), duration(data.time[row]), file]) {
        line.insertCell().textContent = cell;
      }
      line.lastChild.title = text("location", row);
      return line;
    });
    body.replaceChildren(...lines);
    const total = rows.length.toLocaleString("en");
    count.textContent = rows.length ? `${first + 1}\u2013${first + lines.length} of ${total}` : "nothing matches";
    within.hidden = !module;
    within.textContent = `in ${module} \u00d7`;
  }

  function filter() {
    const terms = search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const hits = terms.map((term) => lowered.map((word) => word.includes(term)));
    const columns = ["name", "module", "location", "dtype", "tensor", "phase"].map((key) => data[key]);
    const inside = data.words.map((word) => !module || word === module || word.startsWith(module + "."));
    rows = everything.filter(
      (row) =>
        inside[data.module[row]] &&
        (!status.value || text("status", row) === status.value) &&
        hits.every((hit) => columns.some((column) => hit[column[row]])),
    );
    first = 0;
    draw();
  }

  function reveal(row) {
    search.value = status.value = module = "";
    [rows, marked, first] = [everything, row, Math.max(row - 4, 0)];
    draw();
  }

  search.addEventListener("input", filter);
  status.addEventListener("change", filter);
  check.addEventListener("click", (event) => {
    const { by, row, module: chosen } = event.target.dataset;
    if (by) {
      if (first + by * PAGE < rows.length) first = Math.max(first + by * PAGE, 0);
      draw();
    } else if (row) {
      reveal(Number(row));
      search.scrollIntoView({ block: "center" });
    } else if (chosen !== undefined || event.target === within) {
      event.preventDefault();
      module = chosen || "";
      filter();
    }
  });
  reveal(data.focus >= 0 ? data.focus : everything.findIndex((row) => text("status", row) === "failed"));
}

for (const check of document.querySelectorAll(".check")) {
  check.addEventListener("toggle", () => activate(check));
  activate(check);
}
