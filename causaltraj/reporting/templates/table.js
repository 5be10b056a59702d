// The table of all states. Only one page of rows is ever in the document.
(() => {
  const PAGE = 25;
  const element = (id) => document.getElementById(id);
  const rows = JSON.parse(element("rows").textContent);
  const headers = [...element("all").tHead.rows[0].cells];
  const words = new Map(rows.map((row) => [row, `${row[1]}\n${row[2]}\n${row[9]}`.toLowerCase()]));
  let matching = rows;
  let start = 0;

  function text(value) {
    if (value === null) return "–";
    if (typeof value === "string" || Number.isInteger(value)) return String(value);
    if (Math.abs(value) >= 100) return value.toFixed(0);
    return Math.abs(value) < 0.001 ? value.toExponential(1) : value.toPrecision(3);
  }

  function draw() {
    const body = element("all").tBodies[0];
    const page = matching.slice(start, start + PAGE);
    body.replaceChildren();
    for (const row of page) {
      const line = body.insertRow();
      row.forEach((value, column) => {
        const cell = line.insertCell();
        cell.textContent = cell.title = text(value);
        cell.className = headers[column].className;
      });
    }
    const total = matching.length.toLocaleString("en");
    element("count").textContent = page.length ? `${start + 1}–${start + page.length} of ${total}` : "No match";
    element("previous").disabled = start === 0;
    element("next").disabled = start + PAGE >= matching.length;
  }

  function search() {
    const wanted = element("search").value.toLowerCase();
    matching = rows.filter((row) => words.get(row).includes(wanted));
    start = 0;
    draw();
  }

  function sortBy(column) {
    const sign = headers[column].getAttribute("aria-sort") === "ascending" ? -1 : 1;
    for (const header of headers) header.removeAttribute("aria-sort");
    headers[column].setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    rows.sort((left, right) => {
      const [a, b] = [left[column], right[column]];
      if (a === null || b === null) return (a === null) - (b === null);
      return sign * ((a > b) - (a < b));
    });
    search();
  }

  headers.forEach((header, column) => header.addEventListener("click", () => sortBy(column)));
  element("search").addEventListener("input", search);
  element("previous").addEventListener("click", () => { start -= PAGE; draw(); });
  element("next").addEventListener("click", () => { start += PAGE; draw(); });
  draw();
})();
