// The table of all states. Only one page of rows is ever in the document.
(() => {
  const PAGE = 25;
  const [RANK, KEY, ACTION, VERDICT, WORDS, EVIDENCE, PICTURE] = [0, 1, 2, 3, 10, 11, 12];
  const TONES = { "clear gain": "gain", "clear loss": "loss" };
  const element = (id) => document.getElementById(id);
  const { rows, cells } = JSON.parse(element("rows").textContent);
  const headers = [...element("all").tHead.rows[0].cells];
  const plain = (text) => text.toLowerCase().replace(/\s+/g, " ").trim();
  const searched = new Map(rows.map((row) => [row, [row[KEY], row[WORDS], row[ACTION], row[VERDICT]].map(plain)]));
  const collator = new Intl.Collator("en", { numeric: true });
  let matching = rows;
  let start = 0;

  function text(value) {
    if (value === null) return "–";
    if (typeof value === "string" || Number.isInteger(value)) return String(value);
    if (Math.abs(value) >= 100) return value.toFixed(0);
    return Math.abs(value) < 0.001 ? value.toExponential(1) : value.toPrecision(3);
  }

  function sketch([layout, x, y, direction]) {
    const lines = layout.split("/");
    const svg = element("blank-sketch").content.firstChild.cloneNode();
    const add = (tag, attributes, sign = "") => {
      const shape = svg.appendChild(document.createElementNS(svg.namespaceURI, tag));
      for (const [name, value] of Object.entries(attributes)) shape.setAttribute(name, value);
      shape.textContent = sign;
    };
    svg.setAttribute("viewBox", `0 0 ${10 * lines[0].length} ${10 * lines.length}`);
    lines.forEach((line, row) => [...line].forEach((symbol, column) => {
      const [fill, sign, ink] = cells[symbol] ?? cells.O;
      add("rect", { x: 10 * column, y: 10 * row, width: 10, height: 10, fill, stroke: "#c3c9d0", "stroke-width": 0.3 });
      if (sign) add("text", { x: 10 * column + 5, y: 10 * row + 7.5, "font-size": 7, "text-anchor": "middle", fill: ink }, sign);
    }));
    const place = { fill: "#0072b2", transform: `translate(${10 * x + 5} ${10 * y + 5}) rotate(${90 * direction})` };
    if (direction < 0) add("circle", { r: 3.2, ...place });
    else add("path", { d: "M3.5 0L-3 3.2V-3.2z", ...place });
    return svg;
  }

  function open(row) {
    const picture = row[PICTURE];
    element("state-title").textContent = `#${row[RANK]} ${row[WORDS] || row[KEY]}`;
    element("state-action").textContent = row[ACTION] && `The policy's action: ${row[ACTION]}.`;
    element("state-evidence").textContent = `${row[EVIDENCE]} Verdict: ${row[VERDICT]}.`;
    element("state-key").textContent = row[KEY];
    const image = () => Object.assign(new Image(), { src: picture, alt: "A picture of this situation" });
    element("state-picture").replaceChildren(...(picture ? [Array.isArray(picture) ? sketch(picture) : image()] : []));
    element("state").showModal();
  }

  function draw() {
    const body = element("all").tBodies[0];
    const page = matching.slice(start, start + PAGE);
    body.replaceChildren();
    for (const row of page) {
      const line = Object.assign(body.insertRow(), { tabIndex: 0, className: TONES[row[VERDICT]] ?? "unsure" });
      headers.forEach((header, column) => {
        Object.assign(line.insertCell(), { textContent: text(row[column]), className: header.className });
      });
      if (row[WORDS]) {
        line.cells[KEY].replaceChildren(`${row[WORDS]} `, Object.assign(document.createElement("code"), { textContent: row[KEY] }));
      }
      line.addEventListener("click", () => String(getSelection()) || open(row));
      line.addEventListener("keydown", (event) => event.key === "Enter" && (event.preventDefault(), open(row)));
    }
    const total = matching.length.toLocaleString("en");
    element("count").textContent = page.length ? `${start + 1}–${start + page.length} of ${total}` : "No match";
    element("previous").disabled = start === 0;
    element("next").disabled = start + PAGE >= matching.length;
  }

  // 0 is an exact match, 1 the rank, 2 a part of the text, and 3 no match.
  function fit(row, wanted, rank, rest) {
    const [key, words, ...others] = searched.get(row);
    if (wanted === key || wanted === `state ${key}` || (words && wanted === words)) return 0;
    // What is copied from a card or a row starts with its rank, and may go on past the name.
    if (rank === row[RANK] && (!rest || rest.includes(key) || (words && (rest.includes(words) || words.includes(rest))))) return 1;
    if (rest === key) return 1;
    const has = (part) => [key, words, ...others].some((own) => own.includes(part));
    return has(wanted) || (rest && has(rest)) ? 2 : 3;
  }

  function search() {
    const wanted = plain(element("search").value);
    const [, rank, rest = ""] = wanted.match(/^#? ?(\d+)[.:]?(?: (?:state )?(.*))?$/) ?? [];
    const shown = element("clear").checked ? rows.filter((row) => row[VERDICT] in TONES) : rows;
    const groups = [[], [], [], []];
    for (const row of shown) groups[wanted ? fit(row, wanted, Number(rank), rest) : 0].push(row);
    matching = groups.slice(0, 3).flat();
    start = 0;
    draw();
  }

  function order(a, b) {
    const gap = a === "" || b === "" ? NaN : a - b;
    if (!Number.isNaN(gap)) return gap;
    return Number.isNaN(+a) - Number.isNaN(+b) || collator.compare(a, b);
  }

  function sortBy(column) {
    const sign = headers[column].getAttribute("aria-sort") === "ascending" ? -1 : 1;
    for (const header of headers) header.removeAttribute("aria-sort");
    headers[column].setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    rows.sort((left, right) => {
      const [a, b] = [left[column], right[column]];
      return a === null || b === null ? (a === null) - (b === null) : sign * order(a, b);
    });
    search();
  }

  headers.forEach((header, column) => header.addEventListener("click", () => sortBy(column)));
  element("search").addEventListener("input", search);
  element("clear").addEventListener("change", search);
  element("state").addEventListener("click", (event) => event.target === element("state") && element("state").close());
  element("previous").addEventListener("click", () => { start -= PAGE; draw(); });
  element("next").addEventListener("click", () => { start += PAGE; draw(); });
  draw();
})();
