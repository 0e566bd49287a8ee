const tables = document.getElementById("tables");
const words = new Intl.Collator("en", { numeric: true });

function compare(one, other) {
  const [a, b] = [one.dataset.v, other.dataset.v];
  return a && b ? a - b : words.compare(one.textContent, other.textContent);
}

for (const head of tables.querySelectorAll("th")) {
  const button = document.createElement("button");
  button.append(...head.childNodes);
  head.append(button);
  head.addEventListener("click", () => {
    const sign = head.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    for (const each of head.parentNode.cells) each.removeAttribute("aria-sort");
    head.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const body = head.closest("table").tBodies[0];
    const cells = Array.from(body.rows, (row) => row.cells[head.cellIndex]);
    cells.sort((a, b) => !a.textContent - !b.textContent || sign * compare(a, b));
    body.replaceChildren(...cells.map((cell) => cell.parentNode));
  });
}

// A row stays visible if each word of the filter is the start of a word in the row, or in its
// table's heading. So "4M" does not match "64M".
const spaced = (text) => ` ${text.toLowerCase().replace(/[^\p{L}\p{N}.]+/gu, " ")}`;
const filter = Object.assign(document.createElement("input"), { type: "search" });
filter.placeholder = filter.ariaLabel = "Filter rows, as: ring 4M";
filter.addEventListener("input", () => {
  const wanted = spaced(filter.value).split(/(?= )/).filter((word) => word.trim());
  for (const article of tables.querySelectorAll("article")) {
    const heading = article.querySelector("h3")?.textContent ?? "";
    const rows = Array.from(article.querySelectorAll("tbody tr"));
    for (const row of rows) {
      const text = spaced([heading, ...Array.from(row.cells, (cell) => cell.textContent)].join(" "));
      row.hidden = !wanted.every((word) => text.includes(word));
    }
    article.hidden = rows.length > 0 && rows.every((row) => row.hidden);
  }
});
tables.querySelector("h2").after(filter);
